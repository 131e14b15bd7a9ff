"""A vision tower's own operations. Here a tensor's rows are patches."""

import torch
from torch import Tensor

from qcompile._graph import PatchAttention, Vector
from qcompile._reference.attention import Cached
from qcompile._reference.tensors import slices, tensor


def positions(table: Vector, places: Tensor) -> Tensor:
    """`places` has each patch's row and column, and then the image's rows and columns."""
    size = places[0, 2:].tolist()
    planes = tensor(table).permute(2, 0, 1)[None]
    stretched = torch.nn.functional.interpolate(planes, size, mode="bilinear", align_corners=True)
    return stretched[0].permute(1, 2, 0)[places[:, 0], places[:, 1]]


def attend(
    attention: PatchAttention, query: Tensor, key: Tensor, value: Tensor, places: Tensor, cached: Cached
) -> Tensor:
    query, key, value = (slices(source, attention.head_size).transpose(1, 2) for source in (query, key, value))
    if attention.frequencies is not None:
        angles = (places[:, :2, None] * tensor(attention.frequencies)).flatten(1)
        query, key = _turn(query, angles), _turn(key, angles)
    weights = (cached(query) @ cached(key).transpose(2, 3) * attention.scale).softmax(-1)
    return (cached(weights) @ cached(value)).transpose(1, 2).flatten(-2)


def _turn(heads: Tensor, angles: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
