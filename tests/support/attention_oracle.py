"""Attention with images or an E4M3 cache, in float64. The rounding is torch's, and the mask is transformers'."""

from typing import NamedTuple

import numpy as np
import torch
from transformers import masking_utils as masks

from qcompile._stages import LatentStage
from support.stages import rms_norm, sigmoid, turns, whole

E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


class Layout(NamedTuple):
    """Of one sequence."""

    positions: np.ndarray  # [tokens, 3]
    images: np.ndarray  # [tokens]: which image each token is a part of, or -1
    sights: np.ndarray  # [tokens]


def lay_out(*parts):
    """Each part is a count of text tokens, or an image's rows and columns, which take positions as in Qwen."""
    positions, images, sights = [], [], []
    for number, part in enumerate(parts):
        first, entry = np.max(positions, initial=-1) + 1, len(images)
        if isinstance(part, int):
            positions += [(first + i,) * 3 for i in range(part)]
            sights += range(entry + 1, entry + 1 + part)
        else:
            positions += [(first, first + row, first + column) for row, column in np.ndindex(part)]
            sights += [len(positions)] * (len(positions) - entry)
        images += [-1 if isinstance(part, int) else number] * (len(positions) - entry)
    return Layout(*(np.array(each, np.int32) for each in (positions, images, sights)))


def codes_of(values, scale):
    scaled = torch.from_numpy(np.array(values, np.float32)) / scale
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def cached(values, scale):
    return values if scale is None else E4M3[codes_of(values, scale)].astype(np.float64) * scale


def hard_roundings():
    """Every finite E4M3 value, the ties between them, the float32 neighbours of both, and some that saturate."""
    values = np.sort(E4M3[np.isfinite(E4M3)])
    marks = np.concatenate([values, (values[1:] + values[:-1]) / 2, np.float32([464, -464, 480, -512, 1e9, -1e30])])
    return np.concatenate([marks, np.nextafter(marks, np.float32(np.inf)), np.nextafter(marks, np.float32(-np.inf))])


def visible(stage, layout):
    """As Gemma 3's model combines them."""
    mask, entries = masks.causal_mask_function, torch.arange(len(layout.images))
    if stage.mutual:
        mask = masks.or_masks(mask, masks.blockwise_overlay(torch.from_numpy(layout.images)[None]))
    if stage.window:
        mask = masks.and_masks(mask, masks.sliding_window_overlay(stage.window))
    return mask(0, 0, entries[:, None], entries[None]).numpy()


def attend(stage, source, layout=None, long_rope=False):
    source = source.astype(np.float64)
    if isinstance(stage, LatentStage):
        return _attend_latent(stage.latent, source, stage.fp8_scale)
    layout, half = layout or lay_out(len(source)), len(stage.frequencies)
    heads = source.reshape(len(source), -1, stage.head_size)
    query, key, value, gate = np.split(heads, stage.heads + stage.kv_heads * np.arange(3), axis=1)
    positions = layout.positions[:, None, [0] * half if stage.axes is None else stage.axes]
    factors = stage.gain * np.exp(1j * positions * (stage.long_frequencies if long_rope else stage.frequencies))

    def prepared(x, scaling):
        x = x if scaling is None else rms_norm(x, scaling.weight, scaling.epsilon)
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * factors
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], axis=-1)

    key_scale, value_scale = stage.fp8_scales or (None, None)
    query, key = prepared(query, stage.query_scaling), cached(prepared(key, stage.key_scaling), key_scale)
    key, value = (x.repeat(stage.heads // stage.kv_heads, axis=1) for x in (key, cached(value, value_scale)))
    scores = query.swapaxes(0, 1) @ key.transpose(1, 2, 0) * stage.scale
    odds = np.exp(stage.cap * np.tanh(scores / stage.cap) if stage.cap else scores) * visible(stage, layout)
    sinks = 0 if stage.sinks is None else np.exp(stage.sinks.astype(np.float64))[:, None, None]
    result = (odds / (odds.sum(-1, keepdims=True) + sinks) @ value.swapaxes(0, 1)).swapaxes(0, 1)
    return (result * sigmoid(gate) if stage.gated else result).reshape(len(source), -1)


def _attend_latent(latent, source, scale):
    """In the expanded form."""
    count, factors = len(source), turns(len(source), latent.frequencies, latent.gain)
    query, compressed, key = np.split(source, [-latent.rank - latent.turned, -latent.turned], axis=1)
    plain, turned = np.split(query.reshape(count, latent.heads, -1), [latent.plain], axis=2)
    turned, key = ((x[..., ::2] + 1j * x[..., 1::2]) * factors for x in (turned, key[:, None]))
    entries = cached(rms_norm(compressed, latent.norm, latent.epsilon), scale)
    key = cached(key[:, 0].real, scale) + 1j * cached(key[:, 0].imag, scale)
    keys = entries @ whole(latent.key_up).reshape(latent.heads, latent.rank, -1)
    values = entries @ whole(latent.value_up).reshape(latent.heads, -1, latent.rank).swapaxes(1, 2)
    scores = plain.swapaxes(0, 1) @ keys.swapaxes(1, 2) + (turned.swapaxes(0, 1) @ key.conj().T).real
    odds = np.tril(np.exp(scores * latent.scale))
    return (odds / odds.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(count, -1)
