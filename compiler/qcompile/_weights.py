"""A checkpoint's tensors, as the matrices and vectors that an architecture asks for. None goes unaccounted."""

import re
from collections import defaultdict

import numpy as np

from qcompile import _formats
from qcompile._architectures.builder import Weights
from qcompile._containers import Contents
from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import STORAGE, widen

HARMLESS = {
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)": "rope frequencies are computed from the config",
    r".*\.(k_scale|v_scale|kv_scale)": "a scale for an 8-bit cache, which is not used",
}


class StoredWeights(Weights):
    def __init__(self, contents: Contents) -> None:
        _formats.check_method(contents.quantization)
        self._contents = contents
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in contents.tensors.items():
            # A part can have dots of its own, as in weight.absmax, so a tensor is filed under three prefixes.
            for dot in list(re.finditer(r"\.", name[:1024]))[-3:]:
                self._modules[name[: dot.start()]][name[dot.end() :]] = tensor
        self._matrices: dict[str, Matrix] = {}
        self._used: set[str] = set()
        self._ignored: dict[str, str] = {}

    def has(self, name: str, expected: bool) -> bool:
        return name in self._contents.tensors or name in self._modules

    def shape(self, module: str) -> tuple[int, int] | None:
        if module not in self._modules:
            return None
        matrix = self._read(module)
        return matrix.rows, matrix.columns

    def matrix(self, module: str, rows: int, columns: int) -> Matrix:
        matrix = self._read(module)
        if (matrix.rows, matrix.columns) != (rows, columns):
            largest = max(self._modules[module].values(), key=lambda tensor: tensor.size)
            raise CompileError(
                f"{largest} is a matrix of {matrix.rows} x {matrix.columns}, but the model needs {rows} x {columns}. "
                "Check that the weights and the config come from the same model."
            )
        return matrix

    def vector(self, name: str, length: int) -> Vector:
        if (tensor := self._contents.tensors.get(name)) is None:
            raise self._missing(name)
        tensor.expect(tuple(FLOATS), (length,))
        dtype = FLOATS[tensor.dtype]
        stored = tensor.whole(STORAGE[dtype])
        tensor.require_finite(stored, dtype, "values")
        self._used.add(name)
        return widen(stored, dtype)

    def drop_copy(self, module: str, original: Matrix) -> bool:
        copy = self._read(module)
        if (copy.encoding, copy.rows, copy.columns) != (original.encoding, original.rows, original.columns):
            return False
        if not all(np.array_equal(copy.read(*span).weights(), original.read(*span).weights()) for span in copy.spans()):
            return False
        reason = f"an exact copy of {original.name}, to which it is tied"
        self._ignored |= {tensor.name: reason for part, tensor in self._modules[module].items() if part != "bias"}
        return True

    def account(self) -> dict[str, str]:
        """Why each unused tensor does not matter. Call this once the graph is built."""
        ignored, unexplained = dict(self._ignored), []
        for name, tensor in self._contents.tensors.items():
            if name in self._used:
                continue
            if reason := next((why for pattern, why in HARMLESS.items() if re.fullmatch(pattern, name)), None):
                ignored[tensor.name] = reason
            else:
                unexplained.append(tensor)
        if unexplained:
            others = f" and {len(unexplained) - 1} more" if len(unexplained) > 1 else ""
            raise CompileError(
                f"The model has no place for the tensor {unexplained[0]}{others}, and leaving weights out could "
                "change its answers. Check the config's architecture and layer count, or remove what is not needed."
            )
        return ignored

    def _read(self, name: str) -> Matrix:
        if name not in self._matrices:
            if not self._modules.get(name, {}).keys() - {"bias"}:
                raise self._missing(f"{name}.weight")
            module = _formats.Module(name, self._modules[name], self._contents.quantization)
            self._matrices[name] = _formats.read(module)
            self._used |= {f"{name}.{part}" for part in module.used}
        return self._matrices[name]

    def _missing(self, name: str) -> CompileError:
        files = self._contents.files
        where = f"{files[0].path}" + (" and the other shards" if len(files) > 1 else "")
        return CompileError(
            f"The tensor {name} is missing from {where}. "
            "Download the model again, and check that the config comes from the same model."
        )
