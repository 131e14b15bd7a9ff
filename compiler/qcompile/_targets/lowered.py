"""What a target makes of the stages. Making it reads no matrix, so it works on shapes alone."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array, Block
from qcompile_kernels.source import Binary, Source
from qrun._plan import TEXT, Argument, Plan


@dataclass(frozen=True)
class Packed:
    """One tensor of the weights file: the bytes of its pieces, end to end. Pieces may be made in parallel."""

    size: int
    pieces: Sequence[Callable[[], Array]]
    program: str = TEXT  # the first that reads it


@dataclass(frozen=True)
class Lowered:
    layout: str  # targets with the same layout can share a weights file
    weights: Mapping[str, Packed]
    sources: Sequence[Source]
    plan: Callable[[Mapping[str, Binary]], Plan]  # takes the built sources, by file
    notes: Sequence[str]  # for the report: what this target does to the arithmetic


class Weights:
    """Collects the tensors that launches refer to, each once."""

    def __init__(self) -> None:
        self.packed: dict[str, Packed] = {}
        self.program = TEXT

    def matrix(self, matrix: Matrix, size: int, row_multiple: int, pack: Callable[[Block], Array]) -> Argument:
        """`pack` gets rows in whole multiples of `row_multiple`, except at the end."""

        def piece(start: int, stop: int) -> Array:
            return pack(matrix.read(start, stop))

        pieces = [partial(piece, *span) for span in matrix.spans(row_multiple)]
        self.packed.setdefault(matrix.name, Packed(size, pieces, self.program))
        return Argument("weight", matrix.name)

    def table(self, kind: str, values: Array) -> Argument:
        """A small array. It is named by content, so layers share equal ones."""
        name = f"{kind}.{hashlib.sha256(values.tobytes()).hexdigest()[:16]}"
        self.packed.setdefault(name, Packed(values.nbytes, [lambda: values], self.program))
        return Argument("weight", name)
