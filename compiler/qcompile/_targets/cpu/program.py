"""A CPU plan in the making: its launches, and the buffers, caches and weights that they refer to."""

from collections.abc import Mapping, Sequence

import numpy as np

from qcompile._graph import Vector
from qcompile._matrix import Matrix
from qcompile._stages import NAMED_ROLES, SAMPLED, Edge
from qcompile._targets.draft import NULL, Choose, Draft
from qcompile_kernels.activation import Activation
from qcompile_kernels.cpu.attention import PAGE_TOKENS
from qcompile_kernels.cpu.layout import PANEL, Layout, round_up
from qcompile_kernels.cpu.library import MACHINES, POOL_FILE, ROW_RUN, Library, activation_terms, prefixes
from qcompile_kernels.source import Binary
from qrun._plan import COLLECTIVES, Argument, Buffer, Extent, Kernel, Launch, Plan

Parameter = Argument | int | float


class Program(Draft):
    def __init__(self, machines: Sequence[str], choose: Choose, library: Library) -> None:
        self.prefixes = prefixes(machines)
        super().__init__(PAGE_TOKENS, choose)
        self.library = library
        self.roundings: dict[Edge, tuple[int, int]] = {}  # the block and middle of an edge's fresh int8 copy
        self.rounded_blocks: set[int] = set()
        self.unrounded: set[str] = set()  # the kinds of quantized weights that have no integer dot product

    def plan(self, _: Mapping[str, Binary]) -> Plan:
        # A launch's kernel is listed once for each instruction set, as name@set. The device picks a set.
        kernels, used = {}, {launch.kernel for launches in self.programs.values() for launch in launches}
        for machine, prefix in self.prefixes.items():
            kernels[f"{prefix}pool"] = Kernel(prefix + POOL_FILE, "pool_run")
            for name in sorted(used - set(COLLECTIVES)):
                for each in MACHINES[machine]:
                    kernels[f"{name}@{prefix}{each.name}"] = Kernel(prefix + each.file, name)
        return Plan(
            target="cpu",
            vocabulary=self.vocabulary,
            logits_pitch=pitch(self.vocabulary),
            kernels=kernels,
            buffers=self.buffers,
            caches=self.caches,
            programs={name: tuple(launches) for name, launches in self.programs.items()},
            state_bytes=tuple(self.state_bytes),
            routers=tuple(self.routers),
        )

    def launch(self, kernel: str, grid: list[Extent], *parameters: Parameter) -> None:
        self.launches.append(Launch(kernel, tuple(map(_argument, parameters)), tuple(grid)))

    def buffer(self, name: str, buffer: Buffer) -> Argument:
        known = self.buffers.setdefault(name, buffer)
        assert known == buffer, name
        return Argument("buffer", name)

    def edge(self, edge: Edge, column: int = 0) -> Argument:
        assert edge.dtype == "f32"
        if edge == SAMPLED:
            return self.buffer("sampled", Buffer(4, "outputs"))
        name = edge.role if edge.role in NAMED_ROLES else f"{edge.role}.{edge.width}.{edge.rows}"
        return self.buffer(name, Buffer(4 * pitch(edge.width), edge.rows))._replace(value=4 * column)

    def forget_rounding(self, edge: Edge) -> None:
        """To be called whenever an edge is written."""
        self.roundings.pop(edge, None)

    def matrix(self, matrix: Matrix) -> Argument:
        layout = Layout(matrix.encoding)
        return self.weights.matrix(matrix, layout.size(matrix.rows, matrix.columns), PANEL, layout.pack)

    def vector(self, kind: str, values: Vector | None) -> Argument:
        if values is None:
            return NULL
        padded = np.zeros(round_up(max(len(values), 1), PANEL), "<f4")
        padded[: len(values)] = values
        return self.weights.table(kind, padded)

    def activation(self, activation: Activation) -> Argument:
        return self.vector("activation", np.array(activation_terms(activation), np.float32))


def pitch(width: int) -> int:
    """Floats from one row to the next. The padding stays zero, so kernels read whole blocks."""
    return round_up(width, 32)


def count(edge: Edge) -> Argument:
    return Argument("count", edge.rows)


def row_runs(edge: Edge) -> Extent:
    return Extent(by=edge.rows, per=ROW_RUN)


def _argument(parameter: Parameter) -> Argument:
    if isinstance(parameter, Argument):
        return parameter
    return Argument("float", "", parameter) if isinstance(parameter, float) else Argument("int", "", int(parameter))
