"""Small functions of tensors that several operations share."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from qcompile._graph import Vector
from qcompile_kernels.activation import Activation, ClampedSwiglu


def tensor(array: NDArray[np.float32]) -> Tensor:
    return torch.from_numpy(np.require(array, np.float32, ["ALIGNED", "WRITEABLE"]))


def slices(source: Tensor, width: int) -> Tensor:
    return torch.unflatten(source, -1, (-1, width))


def peak(source: Tensor) -> float:
    low, high = torch.aminmax(source)
    return float(torch.maximum(-low, high))


def rms_norm(source: Tensor, weight: Vector, epsilon: float) -> Tensor:
    parts = slices(source, len(weight))
    return (parts * torch.rsqrt(parts.square().mean(-1, keepdim=True) + epsilon) * tensor(weight)).flatten(-2)


def soft_cap(source: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(source / cap) if cap else source


def activate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if isinstance(activation, ClampedSwiglu):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.slope * gate) * (up + 1)
    return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up
