"""What an architecture builds its graph with. Weights go by their Hugging Face names."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from qcompile import _graph
from qcompile._errors import CompileError
from qcompile._graph import Affine, Graph, Operation, Value, Vector
from qcompile._json import Settings
from qcompile._matrix import Matrix, pick

ROWS, COLUMNS = 0, 1
EPSILON = 1e-6
Rows = range | NDArray[np.int64]
T = TypeVar("T")


class Weights(ABC):
    """Where weights come from. A source that makes them up needs only the first two methods."""

    norms_hold_one = False  # norms that multiply by 1 + w are stored as that sum

    @abstractmethod
    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        """The weight of a module such as model.layers.0.mlp.up_proj, under that name."""

    @abstractmethod
    def vector(self, name: str, length: int) -> Vector:
        """A tensor such as model.norm.weight."""

    def filters(self, name: str, channels: int, taps: int) -> Vector:
        """The weight of a convolution that keeps its channels apart, as [channels, taps]."""
        return self.vector(name, channels * taps).reshape(channels, taps)

    def kernel(self, module: str, rows: int, shape: tuple[int, ...]) -> Matrix:
        """The weight of a convolution over patches of this shape, channels first, with a flat row for each output."""
        return self.matrix(module, rows, math.prod(shape))

    def table(self, module: str, rows: int, columns: int) -> Vector:
        """A small embedding, whole."""
        return self.vector(f"{module}.weight", rows * columns).reshape(rows, columns)

    def cache_scales(self, module: str, letters: str) -> list[float]:
        """What an FP8 cache divides this attention module's keys ("k") and values ("v") by: all of those, or none."""
        return []

    def has_any(self, prefix: str) -> bool:
        """Whether a part of the model that the config implies was saved at all."""
        return True

    def has(self, name: str, expected: bool) -> bool:
        """Whether an optional tensor or module exists. `expected` is what the config implies."""
        return expected

    def shape(self, module: str) -> tuple[int, int] | None:
        """The size of a stored matrix."""
        return None

    def drop_copy(self, module: str, original: Matrix) -> bool:
        """Set the module's matrix aside if it equals `original`, and say whether it did."""
        return False

    def require_used(self, prefixes: tuple[str, ...]) -> None:
        """Refuse a tensor with one of these prefixes that nothing has asked for."""
        return

    def attempt(self) -> AbstractContextManager[None]:
        """If the block raises, what it asked for counts as unused again."""
        return nullcontext()


class Builder:
    def __init__(self, stated: Settings, defaults: Mapping[str, Any], weights: Weights) -> None:
        self.stated, self.defaults, self.weights = stated, defaults, weights
        self.config = Settings({**defaults, **stated.values}, stated.origin)
        self.context = self.config.integer("max_position_embeddings")
        self.epsilon = self.config.number("rms_norm_eps", EPSILON)
        self.norms_add_one = False  # the architecture's norms multiply by 1 + w
        self.logit_cap, self.long_rope = 0.0, 0
        self.operations: list[Operation] = []
        self.draft: list[Operation] = []
        self.notes: list[str] = []
        self._known: dict[Hashable, object] = {}

    def graph(self, architecture: str) -> Graph:
        """A window as long as the context hides nothing. Only now is the context known, since a rope may stretch it."""
        operations = tuple(
            replace(each, window=0) if isinstance(each, _graph.Attention) and each.window >= self.context else each
            for each in self.operations
        )
        windows = sorted({each.window for each in operations if isinstance(each, _graph.Attention)} - {0})
        if len(windows) > 1:
            raise self.config.unsupported(f"a sliding_window of several sizes, {windows[:8]},", "windows of one size")
        return Graph(architecture, operations, self.context, self.logit_cap, self.long_rope, draft=tuple(self.draft))

    def branch(self, stated: Settings | None = None, defaults: Mapping[str, Any] | None = None) -> "Builder":
        """A builder of other operations on the same weights. It has the model's sizes, unless it gets a config."""
        other = copy.copy(self)
        other.operations, other.notes = [], []
        if stated is not None:
            other.stated, other.defaults, other.epsilon, other._known = stated, defaults or {}, EPSILON, {}
            other.config = Settings({**other.defaults, **stated.values}, stated.origin)
            other.norms_add_one = self._adds_one()
        return other

    def once(self, key: Hashable, find: Callable[[], T]) -> T:
        """What the first layer to ask finds holds for every layer."""
        if key not in self._known:
            self._known[key] = find()
        return cast(T, self._known[key])

    def enabled(self, key: str) -> bool:
        """For the keys where null means none, and only an absent key takes the default."""
        return key not in self.stated.nulls and self.config.values.get(key, 0) != 0

    def require(self, key: str, *allowed: object) -> None:
        """Refuse any other value of an option."""
        if key in self.config and self.config.values[key] not in allowed:
            listed = " or ".join(map(repr, allowed))
            raise self.config.unsupported(f"{key} = {self.config.values[key]!r:.60}", f"{key} = {listed}")

    def size(self, key: str, *witnesses: tuple[str, int], unit: int = 1, default: int | None = None) -> int:
        """A size that the config states and these axes of matrices show, in multiples of `unit`.

        The tensors win when all of them contradict the config. If only some do, those have the wrong shape.
        """

        def find() -> int:
            shapes = [(self.weights.shape(module), axis) for module, axis in witnesses]
            seen = [shape[axis] // unit for shape, axis in shapes if shape and shape[axis] % unit == 0]
            if key not in self.stated:
                return seen[0] if seen else self.config.integer(key, default)
            stated = self.config.integer(key)
            if stated in seen or not seen:
                return stated
            self.notes.append(f"The config's {key} is {stated}, but the tensors have {seen[0]}, which was used.")
            return seen[0]

        return self.once(key, find)

    def biased(self, key: str, module: str) -> bool:
        """Whether the config asks for these biases and the checkpoint has them, going by the first layer's."""
        kind = module.split(".", 3)[-1]

        def find() -> bool:
            declared = self.config.flag(key)
            if declared and not self.weights.has(f"{module}.bias", True):
                self.notes.append(f"The config sets {key}, but {kind} has no stored bias, so none was used.")
                return False
            return declared

        return self.once((key, kind), find)

    def affine(self, module: str, rows: int, columns: int, bias: bool = False, tied: Matrix | None = None) -> Affine:
        """A stored bias is used whatever `bias` says. With `bias`, a missing one is an error."""
        weight, offsets = tied or self.weights.matrix(module, rows, columns), None
        if bias or self.weights.has(f"{module}.bias", False):
            offsets = self.weights.vector(f"{module}.bias", rows)
            if not bias and not offsets.any():  # AutoGPTQ gives every layer a bias of zeros
                offsets = None
        return Affine(weight, offsets)

    def norm(self, module: str, source: Value, width: int | None = None, epsilon: float | None = None) -> Value:
        weight = self.norm_weight(module, width or source.width)
        return self.emit(_graph.Norm(Value(module, source.width), source, weight, epsilon or self.epsilon))

    def norm_weight(self, module: str, width: int) -> Vector:
        weight = self.weights.vector(f"{module}.weight", width)
        return weight + np.float32(1) if self._adds_one() else weight

    def linear(self, module: str, source: Value, width: int, bias: bool = False, tied: Matrix | None = None) -> Value:
        weights = self.affine(module, width, source.width, bias, tied)
        return self.emit(_graph.Linear(Value(module, width), source, *weights))

    def linears(self, module: str, source: Value, parts: Mapping[str, Rows], bias: bool = False) -> list[Value]:
        """Cut one stored projection into several, which together hold each of its rows once."""
        whole = self.affine(module, sum(map(len, parts.values())), source.width, bias)
        return [
            self.emit(_graph.Linear(Value(name, len(rows)), source, *part(whole, name, rows)))
            for name, rows in parts.items()
        ]

    def add(self, residual: Value, update: Value) -> Value:
        return self.emit(_graph.Add(Value(f"{update.name}.add", residual.width), residual, update))

    def emit(self, operation: Operation) -> Value:
        self.operations.append(operation)
        return operation.output

    def _adds_one(self) -> bool:
        return self.norms_add_one and not (self.config.flag("norms_hold_one") or self.weights.norms_hold_one)


@contextmanager
def advising(remedy: str) -> Iterator[None]:
    """Ends the message of a CompileError with one more remedy."""
    try:
        yield
    except CompileError as error:
        raise CompileError(f"{str(error).removesuffix(f' {remedy}')} {remedy}") from None


def part(whole: Affine, name: str, rows: Rows) -> Affine:
    return Affine(pick(whole.weight, name, rows), None if whole.bias is None else whole.bias[np.asarray(rows)])


def runs(*lengths: int, repeats: int = 1) -> list[Rows]:
    """The rows of each part of a matrix that holds a run of the first, then a run of the second, and so on."""
    period, starts = sum(lengths), [sum(lengths[:index]) for index in range(len(lengths))]
    spans = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    return [span if repeats == 1 else (period * np.arange(repeats)[:, None] + span).ravel() for span in spans]
