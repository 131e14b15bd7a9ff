"""A CUDA plan in the making: its launches, and the buffers, caches and weights that they refer to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from qcompile._graph import Vector
from qcompile._matrix import Matrix
from qcompile._stages import (
    Edge,
    Scaling,
)
from qcompile._targets.draft import NULL, Draft
from qcompile_kernels.cuda import attention
from qcompile_kernels.cuda.kernel import Unbuilt
from qcompile_kernels.cuda.layout import STRIP_ROWS, Layout, pitch
from qcompile_kernels.cuda.projection import DECODE_TOKENS
from qcompile_kernels.encoding import STORAGE
from qcompile_kernels.source import Binary
from qrun._plan import Argument, Buffer, Condition, Extent, Kernel, Launch, Plan


@dataclass(frozen=True)
class Operand:
    """Where a 16-bit edge lives in steps of some size, and in which order its columns are."""

    buffer: Argument
    lane_order: Argument
    when: Condition


class Program(Draft):
    def __init__(self, target: str) -> None:
        self.target = target
        super().__init__(attention.PAGE_TOKENS)
        self.kernels: dict[str, Unbuilt] = {}
        self.buffer("sampled", Buffer(4, "outputs"))
        self.notes: dict[str, None] = {}  # for the report, each once

    def plan(self, binaries: Mapping[str, Binary]) -> Plan:
        facts = {name: binaries[kernel.source.file].facts for name, kernel in self.kernels.items()}
        kernels = {
            name: Kernel(
                file=kernel.source.file,
                symbol=kernel.symbol,
                threads=kernel.threads,
                shared_bytes=facts[name].get("shared_bytes", kernel.shared_bytes),
                overlaps=kernel.source.toolchain == "nvrtc",
            )
            for name, kernel in self.kernels.items()
        }
        launches = tuple(
            launch._replace(arguments=launch.arguments + (NULL,) * facts[launch.kernel].get("added_parameters", 0))
            for launch in self.launches
        )
        return Plan(
            target=self.target,
            vocabulary=self.vocabulary,
            logits_pitch=pitch(self.vocabulary),
            kernels=kernels,
            buffers=self.buffers,
            caches=self.caches,
            programs={"text": launches},
            capabilities=(90,),
            short_limit=DECODE_TOKENS,  # so that flash attention never has to write in lane order
            tile_tokens=attention.TILE_TOKENS,
            state_bytes=tuple(self.state_bytes),
            routers=tuple(self.routers),
        )

    def launch(self, kernel: Unbuilt, arguments: list[Argument], grid: list[Extent], *when: Condition) -> None:
        name = kernel.source.file.removesuffix(".cubin")
        self.kernels[name] = kernel
        self.launches.append(Launch(name, tuple(arguments), tuple(grid), when))

    def buffer(self, name: str, buffer: Buffer) -> Argument:
        self.buffers[name] = buffer
        return Argument("buffer", name)

    def edge(self, edge: Edge, decode: bool = False) -> Argument:
        """Each column order has its own buffer, so that padding is never written and stays zero."""
        name = "logits" if edge.role == "logits" else f"{edge.role}.{edge.rows}.{edge.width}.{edge.dtype}"
        row_bytes = pitch(edge.width) * STORAGE[edge.dtype].itemsize
        if decode and edge.dtype != "f32":
            return self.buffer(f"{name}.decode", Buffer(row_bytes, DECODE_TOKENS))
        return self.buffer(name, Buffer(row_bytes, edge.rows))

    def operands(self, edge: Edge) -> Iterator[Operand]:
        yield Operand(self.edge(edge, decode=True), Argument("int", value=1), Condition(edge.rows, 1, DECODE_TOKENS))
        yield Operand(self.edge(edge), Argument("int", value=0), Condition(edge.rows, DECODE_TOKENS + 1))

    def matrix(self, matrix: Matrix) -> Argument:
        layout = Layout(matrix.encoding)
        return self.weights.matrix(matrix, layout.size(matrix.rows, matrix.columns), STRIP_ROWS, layout.pack)

    def vector(self, kind: str, values: Vector) -> Argument:
        return self.weights.table(kind, np.pad(values.astype(np.float32), (0, pitch(len(values)) - len(values))))

    def scaling(self, scaling: Scaling | None) -> list[Argument]:
        if scaling is None:
            return [NULL, Argument("float")]
        return [self.vector("norm", scaling.weight), Argument("float", value=scaling.epsilon)]
