"""Gated DeltaNet, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from qcompile._graph import DeltaRule
from qcompile._reference.attention import Cached
from qcompile._reference.tensors import rms_norm, slices, tensor


def recur(rule: DeltaRule, mixed: Tensor, gate: Tensor, beta: Tensor, decay: Tensor, cached: Cached) -> Tensor:
    tokens, taps = mixed.shape[1], tensor(rule.convolution)
    history = functional.pad(mixed, (0, 0, taps.shape[1] - 1, 0))
    mixed = functional.silu(torch.stack([history[:, i : i + tokens] * tap for i, tap in enumerate(taps.T)]).sum(0))

    width = rule.key_heads * rule.key_size
    heads = torch.arange(rule.value_heads)
    key_head = heads % rule.key_heads if rule.tiled else heads // (rule.value_heads // rule.key_heads)
    query, key = (
        cached(_unit(slices(mixed[..., start : start + width], rule.key_size)))[:, :, key_head] for start in (0, width)
    )
    value = cached(slices(mixed[..., 2 * width :], rule.value_size))
    kept, beta = torch.exp(-tensor(rule.rates) * functional.softplus(decay + tensor(rule.decay_bias))), beta.sigmoid()

    state = torch.zeros(len(mixed), rule.value_heads, rule.key_size, rule.value_size)
    results = torch.empty_like(value)
    for t in range(tokens):
        state *= kept[:, t, :, None, None]
        surprise = value[:, t, :, None] - key[:, t, :, None] @ state
        state.addcmul_(key[:, t, :, :, None], beta[:, t, :, None, None] * surprise)
        results[:, t] = (query[:, t, :, None] @ state)[:, :, 0]
    return rms_norm(results.flatten(-2) * rule.key_size**-0.5, rule.norm, rule.epsilon) * functional.silu(gate)


def _unit(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + 1e-6)
