"""Ropes and attention. Latent attention is in its expanded form here, where the targets use the absorbed one."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qcompile._graph import Attention, LatentAttention, Vector
from qcompile._reference.tensors import peak, rms_norm, slices, soft_cap, tensor

Cached = Callable[[Tensor], Tensor]  # rounds each pass to its cache's type
Stored = Callable[[Tensor, float | None], Tensor]  # likewise, or to E4M3, given any scale that the checkpoint has


def rotate(source: Tensor, head_size: int, frequencies: Vector, gain: float) -> Tensor:
    half = len(frequencies)
    first, second, rest = torch.tensor_split(slices(source, head_size), [half, 2 * half], dim=-1)
    return torch.cat([*_turn(first, second, frequencies, gain), rest], dim=-1).flatten(-2)


def attend(attention: Attention, query: Tensor, key: Tensor, value: Tensor, cached: Cached, stored: Stored) -> Tensor:
    sources = cached(query), *map(stored, (key, value), attention.given_scales)
    query, key, value = (slices(source, attention.head_size).transpose(1, 2) for source in sources)
    key, value = (shared.repeat_interleave(query.shape[1] // shared.shape[1], dim=1) for shared in (key, value))
    scores = _masked(soft_cap(query @ key.transpose(2, 3) * attention.scale, attention.cap), attention.window)
    if attention.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = tensor(attention.sinks)[:, None, None].expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    return (cached(weights) @ value).transpose(1, 2).flatten(-2)


def attend_latent(
    attention: LatentAttention, query: Tensor, compressed: Tensor, cached: Cached, stored: Stored
) -> tuple[Tensor, float, float]:
    """The result, the peak of what the absorbed form would hold in 16 bits, and that of what it would cache."""
    latent = attention.latent

    def turned(source: Tensor) -> Tensor:
        pairs = _turn(source[..., 0::2], source[..., 1::2], latent.frequencies, latent.gain)
        return torch.cat(pairs, dim=-1)

    key_up, value_up = (
        cached(
            tensor(up.read(0, up.rows).weights().reshape(latent.heads, -1, up.columns)).expand(len(query), -1, -1, -1)
        )
        for up in (latent.key_up, latent.value_up)
    )
    heads = slices(query, latent.plain + latent.turned)
    plain_query, turned_query = cached(heads[..., : latent.plain]), cached(turned(heads[..., latent.plain :]))
    normed = rms_norm(compressed[..., : latent.rank], latent.norm, latent.epsilon)
    row = torch.cat([normed, turned(compressed[..., None, latent.rank :])[:, :, 0]], dim=-1)
    normed, turned_key = torch.tensor_split(stored(row, attention.cache_scale), [latent.rank], dim=-1)

    keys = torch.einsum("phrd,ptr->pthd", key_up, normed)
    values = torch.einsum("phdr,ptr->phtd", value_up, normed)
    scores = torch.einsum("pqhd,pkhd->phqk", plain_query, keys)
    scores += torch.einsum("pqhd,pkd->phqk", turned_query, turned_key)
    result = (cached(_masked(scores * latent.scale).softmax(-1)) @ values).transpose(1, 2).flatten(-2)
    absorbed = torch.einsum("hrd,thd->thr", key_up[0], plain_query[0])
    return result, max(map(peak, (absorbed, plain_query[0], turned_query[0], row[0]))), peak(row[0])


def _turn(first: Tensor, second: Tensor, frequencies: Vector, gain: float) -> tuple[Tensor, Tensor]:
    angles = torch.arange(first.shape[1], dtype=torch.float32)[:, None, None] * tensor(frequencies)
    cos, sin = gain * angles.cos(), gain * angles.sin()
    return first * cos - second * sin, second * cos + first * sin


def _masked(scores: Tensor, window: int = 0) -> Tensor:
    positions = torch.arange(scores.shape[-1])
    back = positions[:, None] - positions
    return scores.masked_fill((back < 0) | (back >= (window or len(positions))), -math.inf)
