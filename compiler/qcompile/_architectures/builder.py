"""What an architecture builds its graph with. Weights go by their Hugging Face names."""

from abc import ABC, abstractmethod

from qcompile import _graph
from qcompile._graph import Operation, Value, Vector
from qcompile._json import Settings
from qcompile._matrix import Matrix
from qcompile_kernels.activation import Activation

ROWS, COLUMNS = 0, 1


class Weights(ABC):
    """Where weights come from. A source that makes them up needs only the first two methods."""

    @abstractmethod
    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        """The weight of a module such as model.layers.0.mlp.up_proj, under that name."""

    @abstractmethod
    def vector(self, name: str, length: int) -> Vector:
        """A tensor such as model.norm.weight."""

    def has(self, name: str, expected: bool) -> bool:
        """Whether an optional tensor or module exists. `expected` is what the config implies."""
        return expected

    def shape(self, module: str) -> tuple[int, int] | None:
        """The size of a stored matrix."""
        return None

    def drop_copy(self, module: str, original: Matrix) -> bool:
        """Set the module's matrix aside if it equals `original`, and say whether it did."""
        return False


class Builder:
    def __init__(self, config: Settings, weights: Weights, default_context: int) -> None:
        self.config = config
        self.weights = weights
        self.context = config.integer("max_position_embeddings", default_context)
        self.operations: list[Operation] = []
        self.notes: list[str] = []

    def size(self, key: str, *witnesses: tuple[str, int], unit: int = 1, default: int | None = None) -> int:
        """A size that the config states and these axes of matrices show, in multiples of `unit`.

        The tensors win when all of them contradict the config. If only some do, those have the wrong shape.
        """
        shapes = [(self.weights.shape(module), axis) for module, axis in witnesses]
        seen = [shape[axis] // unit for shape, axis in shapes if shape and shape[axis] % unit == 0]
        if key not in self.config:
            return seen[0] if seen else self.config.integer(key, default)
        stated = self.config.integer(key)
        if stated in seen or not seen:
            return stated
        self.notes.append(f"The config's {key} is {stated}, but the tensors have {seen[0]}, which was used.")
        return seen[0]

    def embed(self, table: Matrix) -> Value:
        return self._emit(_graph.Embed(Value(table.name, table.columns), table))

    def norm(self, module: str, source: Value, epsilon: float, width: int | None = None) -> Value:
        weight = self.weights.vector(f"{module}.weight", width or source.width)
        return self._emit(_graph.Norm(Value(module, source.width), source, weight, epsilon))

    def linear(self, module: str, source: Value, width: int, bias: bool = False, tied: Matrix | None = None) -> Value:
        """A stored bias is used whatever `bias` says. With `bias`, a missing one is an error."""
        weight, offsets = tied or self.weights.matrix(module, width, source.width), None
        if bias or self.weights.has(f"{module}.bias", False):
            offsets = self.weights.vector(f"{module}.bias", width)
            if not bias and not offsets.any():  # AutoGPTQ gives every layer a bias of zeros
                offsets = None
        return self._emit(_graph.Linear(Value(module, width), source, weight, offsets))

    def rope(self, source: Value, head_size: int, frequencies: Vector) -> Value:
        return self._emit(_graph.Rope(Value(f"{source.name}.rope", source.width), source, head_size, frequencies))

    def attention(self, name: str, query: Value, key: Value, value: Value, head_size: int, scale: float) -> Value:
        return self._emit(_graph.Attention(Value(name, query.width), query, key, value, head_size, scale))

    def gate(self, name: str, gate: Value, up: Value, activation: Activation) -> Value:
        return self._emit(_graph.Gate(Value(name, gate.width), gate, up, activation))

    def add(self, residual: Value, update: Value) -> Value:
        return self._emit(_graph.Add(Value(f"{update.name}.add", residual.width), residual, update))

    def _emit(self, operation: Operation) -> Value:
        self.operations.append(operation)
        return operation.output
