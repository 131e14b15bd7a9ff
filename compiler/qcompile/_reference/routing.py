"""Choosing experts."""

import math

import torch
from torch import Tensor

from qcompile._graph import Routing
from qcompile._reference.tensors import tensor


def route(routing: Routing, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each pass's own choices, and its weights for those of pass 0. Both are [pass, token, chosen]."""
    scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
    merits = scores if routing.bias is None else scores + tensor(routing.bias)
    if routing.kept_groups < routing.groups:
        groups = torch.unflatten(merits, -1, (routing.groups, -1))
        ranked = _ranked(groups.topk(routing.group_best).values.sum(-1))
        merits = groups.masked_fill((ranked.argsort() >= routing.kept_groups)[..., None], -math.inf).flatten(-2)
    choices = _ranked(merits)[..., : routing.chosen]
    weights = scores.gather(-1, choices[:1].expand_as(choices))
    if routing.normalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    return choices, weights * routing.scale


def _ranked(merits: Tensor) -> Tensor:
    return merits.argsort(dim=-1, descending=True, stable=True)
