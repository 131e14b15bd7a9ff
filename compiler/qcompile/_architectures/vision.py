"""What vision towers share: patches with positions, and layers in which every patch sees every other."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qcompile._architectures.builder import ROWS, Builder, runs
from qcompile._architectures.mlp import ACTIVATIONS
from qcompile._graph import Activate, Gelu, LayerNorm, Linear, PatchAttention, Pixels, Place, Value, Vector
from qcompile._json import Settings

CHANNELS = 3


class Unimplemented(Exception):
    """The checkpoint is sound, but its images cannot be taken. The message ends a sentence that says so."""


@dataclass(frozen=True)
class Images:
    """What a checkpoint says about images, apart from its tower's own config."""

    wrapper: Settings  # the config that holds vision_config
    processor: Settings  # empty if there is none
    markers: Mapping[str, int]  # the tokenizer's added tokens, of those that the embedding has

    def marker(self, usual: str, *keys: str) -> tuple[str, int]:
        """The text and id of a token: the one that the config names, or else the one with the usual text."""
        key = next((key for key in keys if key in self.wrapper), None)
        number = self.wrapper.integer(key, least=0) if key else self.markers.get(usual)
        for text, candidate in self.markers.items():
            if candidate == number:
                return text, candidate
        raise Unimplemented(f"its tokenizer has no special token for images ({keys[0] if key else usual})")


class Layer(NamedTuple):
    """The names of a layer's modules."""

    first_norm: str
    qkv: tuple[str, ...]  # one module, or three
    output: str
    second_norm: str
    up: str
    down: str


def patches(tower: Builder, module: str, width: int, extent: tuple[int, ...]) -> Value:
    """A convolution whose stride is its size is a projection of each patch."""
    shape = (CHANNELS, *extent)
    pixels = tower.emit(Pixels(Value("pixels", math.prod(shape))))
    weight, bias = tower.weights.kernel(module, width, shape), tower.weights.vector(f"{module}.bias", width)
    return tower.emit(Linear(Value(module, width), pixels, weight, bias))


def placed(tower: Builder, module: str, source: Value, side: int) -> Value:
    table = tower.weights.table(module, side * side, source.width)
    return tower.emit(Place(Value(module, source.width), source, table.reshape(side, side, -1)))


def layer_norm(tower: Builder, module: str, source: Value) -> Value:
    weight, bias = (tower.weights.vector(f"{module}.{part}", source.width) for part in ("weight", "bias"))
    return tower.emit(LayerNorm(Value(module, source.width), source, weight, bias, tower.epsilon))


def head_size(tower: Builder, width: int, key: str) -> int:
    size, left_over = divmod(width, tower.config.integer(key))
    if left_over:
        raise tower.config.invalid(key, f"a divisor of the vision tower's width, {width}")
    return size


def layer(tower: Builder, name: str, modules: Layer, stream: Value, size: int, turns: Vector | None = None) -> Value:
    """`size` is that of a head."""
    width, normed = stream.width, layer_norm(tower, f"{name}.{modules.first_norm}", stream)
    qkv = [f"{name}.{module}" for module in modules.qkv]
    if len(qkv) == 1:
        parts = {f"{qkv[0]}.{part}": rows for part, rows in zip("qkv", runs(width, width, width), strict=True)}
        query, key, value = tower.linears(qkv[0], normed, parts, bias=True)
    else:
        query, key, value = (tower.linear(module, normed, width, bias=True) for module in qkv)
    attended = tower.emit(PatchAttention(Value(f"{name}.attention", width), query, key, value, size, size**-0.5, turns))
    stream = tower.add(stream, tower.linear(f"{name}.{modules.output}", attended, width, bias=True))

    normed = layer_norm(tower, f"{name}.{modules.second_norm}", stream)
    inner = tower.size("intermediate_size", (f"{name}.{modules.up}", ROWS))
    hidden = activated(tower, tower.linear(f"{name}.{modules.up}", normed, inner, bias=True), _activation(tower))
    return tower.add(stream, tower.linear(f"{name}.{modules.down}", hidden, width, bias=True))


def activated(tower: Builder, source: Value, kind: Gelu) -> Value:
    return tower.emit(Activate(Value(f"{source.name}.gelu", source.width), source, kind))


def _activation(tower: Builder) -> Gelu:
    if (name := tower.config.text("hidden_act")) == "gelu":
        return "gelu"
    if ACTIVATIONS.get(name) != "gelu_tanh":
        raise Unimplemented(f"its vision tower's activation, {name[:60]!r}, is not supported")
    return "gelu_tanh"
