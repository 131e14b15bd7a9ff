"""A checkpoint's tensors, as the matrices and vectors that an architecture asks for. None goes unaccounted."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from qcompile import _formats, _stacks
from qcompile._architectures import wrappers
from qcompile._architectures.builder import Weights, advising
from qcompile._architectures.decoder import HEAD, TABLE
from qcompile._architectures.wrappers import DRAFTS
from qcompile._containers import Contents, views
from qcompile._containers.tensor import FLOATS, MAX_TENSORS, Tensor
from qcompile._errors import CompileError
from qcompile._formats import _cache
from qcompile._graph import Vector
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import STORAGE, Block, widen

WITHOUT_HEAD = """To leave out the multi-token head, pass --hf-overrides '{"num_nextn_predict_layers": 0}'."""
HARMLESS = {
    r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)": "rope frequencies are computed from the config",
    **_formats.CALIBRATION,
    r"v_head\.summary\.(weight|bias)": "a value head, which only training needs",
}
OPTIONAL = {wrappers.OTHER_SENSES: wrappers.UNSEEN, wrappers.DRAFTING: DRAFTS}
SPARE = {
    rf"{wrappers.TOWER}\.(head\..*|embeddings\.position_ids)": wrappers.UNSEEN
}  # SigLIP has them; Gemma needs none
UNSCALED = "Some of the checkpoint's scales for an FP8 cache are not used"
SAMPLED_ROWS = 4
_DRAFTING_PART = re.compile(r"(model\.layers\.\d+\.)(enorm|hnorm|eh_proj)\..*")


@dataclass(frozen=True)
class Stored:
    """How the checkpoint holds a matrix."""

    format: str
    tensors: list[Tensor]

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)


class StoredWeights(Weights):
    def __init__(self, contents: Contents, quick: bool = False) -> None:
        """If `quick`, a copy is judged by its first rows."""
        self.notes = _formats.check_method(contents.quantization)
        self._contents, self._quick = contents, quick
        renamed = wrappers.usual_names(contents.tensors, contents.config.origin)
        if contents.config.flag("tie_word_embeddings"):
            renamed |= _head_as_table({name: renamed.get(name, name) for name in contents.tensors})
        named = {renamed.get(name, name): name for name in contents.tensors}
        layers = contents.config.values.get("num_hidden_layers")
        head = wrappers.head_names(named, layers) if type(layers) is int else {}
        named = {head.get(name, name): stored for name, stored in named.items()}
        # DeepSeek numbers its drafting layers after the others, and only they have these parts.
        marked = (_DRAFTING_PART.fullmatch(name) for name in named if "norm" in name or "eh_proj" in name)
        self._drafting = (*{match[1] for match in marked if match}, *[f"model.layers.{layers}."] * bool(head))
        self._tensors: dict[str, Tensor] = {}
        self._renamed: dict[str, str] = {}
        self._modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, stored in named.items():
            for usual, tensor in _stacks.usual_tensors(name, contents.tensors[stored], named):
                self._file(usual, tensor, stored)
        # MLX adds the 1 to such norms in the same step in which it moves a convolution's taps to the middle axis.
        filters = (tensor.shape for name, tensor in self._tensors.items() if name.endswith(".conv1d.weight"))
        self.norms_hold_one = any(len(shape) == 3 and shape[1] > shape[2] == 1 for shape in filters)
        self._matrices: dict[str, Matrix] = {}
        self._used: set[str] = set()
        self._ignored = dict(contents.ignored)
        self.stored: dict[str, Stored] = {}

    def has(self, name: str, expected: bool) -> bool:
        return name in self._tensors or self._has_matrix(name)

    def has_any(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._tensors)

    def shape(self, module: str) -> tuple[int, int] | None:
        if not self._has_matrix(module):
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
        return self._floats(name, (length,))

    def filters(self, name: str, channels: int, taps: int) -> Vector:
        return self._floats(name, (channels, 1, taps), (channels, taps), (channels, taps, 1)).reshape(channels, taps)

    def kernel(self, module: str, rows: int, shape: tuple[int, ...]) -> Matrix:
        columns = math.prod(shape)
        if (tensor := self._tensors.get(f"{module}.weight")) and len(tensor.shape) > 2:
            channels_last = (*shape[1:], shape[0])  # as MLX has them
            if tensor.shape[1:] == channels_last != shape:
                tensor = views.gathered((tensor,), np.moveaxis(np.arange(columns).reshape(channels_last), -1, 0))
            tensor.expect(tuple(FLOATS), (rows, *shape))
            self._modules[module]["weight"] = replace(tensor, shape=(rows, columns))
        return self.matrix(module, rows, columns)

    def table(self, module: str, rows: int, columns: int) -> Vector:
        matrix = self.matrix(module, rows, columns)
        if self.stored.pop(module).tensors[0].file.fetch:
            return np.zeros((rows, columns), np.float32)
        values = matrix.read(0, rows).weights()
        return values if matrix.order is None else values[:, np.argsort(matrix.order)]

    def cache_scales(self, module: str, letters: str) -> list[float]:
        names = {letter: _cache.find(self._tensors, module, letter, self._contents.quantization) for letter in letters}
        found = {letter: name for letter, name in names.items() if name}
        try:
            if 0 < len(found) < len(letters):
                raise _cache.Unusable(f"{module} has a scale for only one of its keys and values")
            scales = [_cache.value(self._tensors, module, letter, name) for letter, name in found.items()]
        except _cache.Unusable as reason:
            if not any(note.startswith(UNSCALED) for note in self.notes):
                self.notes.append(f"{UNSCALED}: {reason}.")
            return []
        self._used.update(found.values())
        return scales

    def drop_copy(self, module: str, original: Matrix) -> bool:
        copy = self._read(module)
        if (copy.kind, copy.rows) != (original.kind, original.rows):
            return False
        spans = [(0, min(SAMPLED_ROWS, copy.rows))] if self._quick else copy.spans()
        if not all(np.array_equal(copy.read(*span).weights(), original.read(*span).weights()) for span in spans):
            return False
        reason = f"an exact copy of {original.name}, to which it is tied"
        self._ignored |= {tensor.name: reason for part, tensor in self._modules[module].items() if part != "bias"}
        return True

    def account(self) -> dict[str, str]:
        """Why each unused tensor does not matter. Call this once the graph is built."""
        drafting = {f"{re.escape(prefix)}.*": DRAFTS for prefix in self._drafting}
        return self._ignored | self._explained(("",), HARMLESS | OPTIONAL | drafting)

    def require_used(self, prefixes: tuple[str, ...]) -> None:
        self._explained(prefixes, HARMLESS | SPARE)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        before = set(self._used), dict(self._ignored), dict(self._matrices), dict(self.stored)
        try:
            yield
        except Exception:
            self._used, self._ignored, self._matrices, self.stored = before
            raise

    def _explained(self, prefixes: tuple[str, ...], reasons: dict[str, str]) -> dict[str, str]:
        ignored, unexplained = {}, []
        harmless = [(re.compile(pattern), why) for pattern, why in reasons.items()]
        for name, tensor in self._tensors.items():
            if name in self._used or not name.startswith(prefixes):
                continue
            if reason := next((why for pattern, why in harmless if pattern.fullmatch(name)), None):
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

    def _file(self, name: str, tensor: Tensor, stored: str) -> None:
        if (other := self._tensors.setdefault(name, tensor)) is not tensor:
            raise CompileError(f"{other} and {tensor} are both the model's {name}. Remove the stale one.")
        if len(self._tensors) > MAX_TENSORS:
            raise tensor.file.damaged(f"it stacks more than {MAX_TENSORS:,} tensors")
        if stored != name:
            self._renamed[name] = stored
        # A part can have dots of its own, as in weight.absmax.
        dot = name.find(".weight.") if ".weight." in name else name.rfind(".")
        self._modules[name[:dot]][sys.intern(name[dot + 1 :])] = tensor

    def _floats(self, name: str, *shapes: tuple[int, ...]) -> Vector:
        if (tensor := self._tensors.get(name)) is None:
            raise self._missing(name)
        tensor.expect(tuple(FLOATS), tensor.shape if tensor.shape in shapes else shapes[0])
        self._used.add(name)
        if tensor.file.fetch:  # not worth a request; it differs from the others, as equal vectors are stored once
            return np.full(tensor.shape, len(self._used), np.float32)
        dtype = FLOATS[tensor.dtype]
        stored = tensor.whole(STORAGE[dtype])
        tensor.require_finite(stored, dtype, "values")
        return widen(stored, dtype)

    def _has_matrix(self, module: str) -> bool:
        parts = self._modules.get(module, ())
        return len(parts) > ("bias" in parts)

    def _read(self, name: str) -> Matrix:
        if name not in self._matrices:
            if not self._has_matrix(name):
                raise self._missing(f"{name}.weight")
            # A quantizer's settings know the module by its stored name.
            part = next(iter(self._modules[name]))
            stored = self._renamed.get(f"{name}.{part}", "")
            stored_name = stored.removesuffix(f".{part}") if stored.endswith(f".{part}") else name
            module = _formats.Module(stored_name, self._modules[name], self._contents.quantization)
            matrix = _formats.read(module)
            if name.startswith((wrappers.TOWER, wrappers.PROJECTOR, *self._drafting)):
                matrix = _advised(matrix, WITHOUT_HEAD if name.startswith(self._drafting) else wrappers.WITHOUT_TOWER)
            self._matrices[name] = matrix if matrix.name == name else replace(matrix, name=name)
            tensors = [module.tensors[part] for part in sorted(module.used)]
            dtype = max(tensors, key=lambda tensor: tensor.size).dtype
            self.stored[name] = Stored(module.method if module.method and matrix.encoding.quantized else dtype, tensors)
            self._used |= {f"{name}.{part}" for part in module.used}
        return self._matrices[name]

    def _missing(self, name: str) -> CompileError:
        files = self._contents.files
        if self._contents.wrapper:  # the last file is the tower's
            files = files[-1:] if name.startswith((wrappers.TOWER, wrappers.PROJECTOR)) else files[:-1]
        where = f"{files[0].path}" + (" and the other shards" if len(files) > 1 else "")
        return CompileError(
            f"The tensor {name} is missing from {where}. "
            "Download the model again, and check that the config comes from the same model."
        )


def _advised(matrix: Matrix, remedy: str) -> Matrix:
    """A NaN shows only once the build reads the rows, and the model can do without these."""

    def read(start: int, stop: int) -> Block:
        with advising(remedy):
            return matrix.read(start, stop)

    return replace(matrix, read=read)


def _head_as_table(usual: dict[str, str]) -> dict[str, str]:
    """Of two tied names, safetensors' save_model keeps the first in the alphabet, which is the head's."""
    if any(name.startswith(f"{TABLE}.") for name in usual.values()):
        return {}
    parts = {stored: name.removeprefix(HEAD) for stored, name in usual.items() if name.startswith(f"{HEAD}.")}
    return {stored: TABLE + part for stored, part in parts.items() if part != ".bias"}
