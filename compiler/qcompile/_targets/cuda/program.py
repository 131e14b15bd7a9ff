"""A CUDA plan in the making: its launches, and the buffers, caches and weights that they refer to."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._matrix import Matrix
from qcompile._stages import (
    NAMED_ROLES,
    SAMPLED,
    TOWER_ROWS,
    Edge,
    Scaling,
)
from qcompile._targets.draft import NULL, Choose, Draft, first_guess, step_input
from qcompile_kernels.cuda import attention
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.cuda.kernel import Unbuilt
from qcompile_kernels.cuda.layout import STRIP_ROWS, Layout, pitch
from qcompile_kernels.cuda.projection import DECODE_TOKENS
from qcompile_kernels.encoding import STORAGE
from qcompile_kernels.source import Binary
from qcompile_kernels.tuning import Card
from qrun._plan import SEND, VISION, Argument, Buffer, Condition, Extent, Kernel, Launch, Plan

# A busy processor cannot change how it divides its L1, and one token's kernels overlap without a pause. So all of them
# ask for the room that the two kernels of experts need to run side by side.
_MIXTURE_SHARED_PERCENT = 72


def usual_card(target: str) -> Card:
    return Card(target, CHIPS[target].processors)


@dataclass(frozen=True)
class Operand:
    """Where a 16-bit edge lives in steps of some size, and in which order its columns are."""

    buffer: Argument
    lane_order: Argument
    when: Condition


class Program(Draft):
    def __init__(self, target: str, choose: Choose | None = None) -> None:
        self.target, self.chip = target, CHIPS[target]
        self.short_limit = DECODE_TOKENS  # so that flash attention never has to write in lane order
        super().__init__(attention.PAGE_TOKENS, choose or first_guess(usual_card(target)))
        self.kernels: dict[str, Unbuilt] = {}
        self.buffer("sampled", Buffer(4, "outputs"))
        self.notes: dict[str, None] = {}  # for the report, each once
        self.fresh_in_fp8: set[Edge] = set()

    def require(self, what: str, size: int, limit: int) -> None:
        """`what` has a place for the size."""
        if size > limit:
            raise CompileError(
                f"{what.format(size)} are too large for {self.target}, whose limit is {limit}. "
                "Compile with --target cpu."
            )

    def plan(self, binaries: Mapping[str, Binary]) -> Plan:
        facts = {name: binaries[kernel.source.file].facts for name, kernel in self.kernels.items()}
        steps = (launch for name, launches in self.programs.items() if name != VISION for launch in launches)
        for_one = {launch.kernel for launch in steps if all(when.low <= 1 for when in launch.when)}
        kernels = {
            name: Kernel(
                file=kernel.source.file,
                symbol=kernel.symbol,
                threads=kernel.threads,
                shared_bytes=facts[name].get("shared_bytes", kernel.shared_bytes),
                overlaps=self.chip.overlaps and kernel.source.toolchain == "nvrtc",
                shared_percent=_MIXTURE_SHARED_PERCENT if self.chip.hopper and self.routers and name in for_one else 0,
            )
            for name, kernel in self.kernels.items()
        }
        for name, kernel in kernels.items():
            size = kernel.shared_bytes + facts[name].get("static_bytes", 0)
            self.require(f"The tiles of {kernel.symbol}, at {{}} bytes of shared memory,", size, self.chip.block_bytes)
        added = {name: (NULL,) * each.get("added_parameters", 0) for name, each in facts.items()}
        programs = {
            name: tuple(each._replace(arguments=each.arguments + added.get(each.kernel, ())) for each in launches)
            for name, launches in self.programs.items()
        }
        return Plan(
            target=self.target,
            vocabulary=self.vocabulary,
            logits_pitch=pitch(self.vocabulary),
            kernels=kernels,
            buffers=self.buffers,
            caches=self.caches,
            programs=programs,
            capabilities=self.chip.runs_on,
            short_limit=self.short_limit,
            tile_tokens=attention.TILE_TOKENS,
            state_bytes=tuple(self.state_bytes),
            routers=tuple(self.routers),
        )

    def launch(self, kernel: Unbuilt, arguments: list[Argument], grid: list[Extent], *when: Condition) -> None:
        name = kernel.source.file.removesuffix(".cubin")
        if name not in self.kernels:
            self.kernels[name] = kernel.on(self.chip)
        self.launches.append(Launch(name, tuple(arguments), tuple(grid), when))

    def skip_without_outputs(self) -> None:
        """A prompt's earlier chunks leave only cache and state behind, so they end at the last write to either."""
        slots = {step_input("slots"), step_input("window_slots")}
        writing = [any(each in slots or each.kind == "state" for each in launch.arguments) for launch in self.launches]
        hands_on = any(launch.kernel == SEND and launch.arguments[1].name == "tokens" for launch in self.launches)
        if any(writing) and not hands_on:
            for index in range(len(writing) - writing[::-1].index(True), len(writing)):
                launch = self.launches[index]
                self.launches[index] = launch._replace(when=(*launch.when, Condition("outputs", 1)))

    def buffer(self, name: str, buffer: Buffer) -> Argument:
        self.buffers[name] = buffer
        return Argument("buffer", name)

    def cache_map(self, cache: Argument, row_bytes: int) -> Argument:
        group = self.caches[cache.name]
        assert group.row_bytes in (0, row_bytes)
        self.caches[cache.name] = group._replace(row_bytes=row_bytes)
        return cache._replace(kind="cache_map")

    def edge(self, edge: Edge, decode: bool = False) -> Argument:
        """Each column order has its own buffer, so that padding is never written and stays zero."""
        if edge == SAMPLED:
            return Argument("buffer", "sampled")
        name = edge.role if edge.role in NAMED_ROLES else f"{edge.role}.{edge.rows}.{edge.width}.{edge.dtype}"
        row_bytes = pitch(edge.width) * STORAGE[edge.dtype].itemsize
        if decode and edge.dtype != "f32":
            return self.buffer(f"{name}.decode", Buffer(row_bytes, DECODE_TOKENS))
        return self.buffer(name, Buffer(row_bytes, edge.rows))

    def operands(self, edge: Edge) -> Iterator[Operand]:
        if edge.rows in TOWER_ROWS:  # an image is always a large step
            yield Operand(self.edge(edge), Argument("int", value=0), Condition(edge.rows, 1))
            return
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
