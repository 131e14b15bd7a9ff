"""Launches of a mixture of experts: routing, and then one of three paths by the size of the step."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from qcompile._stages import Bank, Edge, ExpertsStage
from qcompile._targets.cuda.program import Operand, Program
from qcompile._targets.draft import NULL, Question, ranges, step_input
from qcompile_kernels.cuda import banks, routing, rowwise
from qcompile_kernels.cuda.banks import BankShape, Path
from qcompile_kernels.cuda.layout import pitch
from qcompile_kernels.cuda.projection import Projection
from qcompile_kernels.encoding import STORAGE, Float
from qrun._plan import REPLAY_ROWS, Argument, Buffer, Condition, Extent, Router


def mix(program: Program, stage: ExpertsStage) -> None:
    program.require("Routers of {} experts", stage.count, routing.MOST_EXPERTS)
    program.require("Routers that choose {} experts", stage.routing.chosen, routing.MOST_CHOSEN)
    assert stage.source.rows == "tokens"
    choices, every = _route(program, stage), (*stage.first, *stage.down)
    shapes = [_shape(stage, bank, stage.source, stage.inner) for bank in stage.first]
    shapes += [_shape(stage, bank, stage.inner, stage.output) for bank in stage.down]
    problem = banks.Mixing(stage.count, tuple(shapes), len(every) == 2 and all(bank.orders is None for bank in every))
    paths = [(tokens, program.choose(Question(problem, tokens), stage)) for tokens in banks.BUCKETS]
    for when, path in ranges("tokens", [*paths, (0, banks.GEMM)]):
        if path.kind == "direct":
            _direct(program, stage, choices, when, path)
        else:
            _Sorted(program, stage, choices, when, path).launch()
    exact = max(tokens for tokens, _ in takewhile(lambda pair: pair[1] != banks.GEMM, paths))
    program.notes[f"Experts multiply their exact codes in steps of up to {exact} tokens."] = None


def _route(program: Program, stage: ExpertsStage) -> Argument:
    r = stage.routing
    rule = routing.Rule(
        stage.count, r.chosen, r.score, r.normalize, r.bias is not None, r.groups, r.kept_groups, r.group_best
    )
    choices = program.buffer(f"choices.{r.chosen}", Buffer(routing.CHOICE_BYTES, "tokens", r.chosen))
    constants = [NULL if r.bias is None else program.vector("bias", r.bias), Argument("float", value=r.scale)]
    arguments = [*constants, step_input("positions"), program.edge(stage.logits), choices]
    arguments += [*program.router(Router(stage.count, r.chosen)), _int(program.replay_pitch // 4)]
    program.launch(routing.route(rule, pitch(stage.logits.width), REPLAY_ROWS), arguments, [Extent(by="tokens")])
    return choices


def _direct(program: Program, stage: ExpertsStage, choices: Argument, when: Condition, path: Path) -> None:
    (first,), (down,), chosen = stage.first, stage.down, stage.routing.chosen
    inner = _pair_rows(program, "inner", stage.inner.width, stage.inner.dtype, chosen, when.high)
    kernel, blocks = banks.gemv(_shape(stage, first, stage.source, stage.inner), path, chip=program.chip)
    arguments = [*_constants(program, first), NULL, choices, program.edge(stage.source, decode=True), inner]
    program.launch(kernel, arguments, [Extent(chosen, "tokens"), Extent(blocks)], when)

    shape = _shape(stage, down, stage.inner, stage.output, add=True)
    arguments = [*_constants(program, down), choices, inner, *_shared(program, stage), program.edge(stage.output)]
    grid = [Extent(by="tokens"), Extent(shape.expert.strips)]
    program.launch(banks.weighted_sum(shape, program.chip), arguments, grid, when)


class _Sorted:
    """The path over sorted pairs. Only gemv reads rows in lane order."""

    def __init__(self, program: Program, stage: ExpertsStage, choices: Argument, when: Condition, path: Path) -> None:
        self.program, self.stage, self.choices, self.when, self.path = program, stage, choices, when, path
        self.few = path.kind == "gemv"
        self.chosen = chosen = stage.routing.chosen
        self.run_rows = banks.GEMV_RUN if self.few else banks.gemm_run(program.chip)
        self.lane_order, self.pairs = _int(self.few), Extent(chosen, "tokens")
        self.places = program.buffer(f"places.{chosen}", Buffer(4, "tokens", chosen))
        runs = Buffer(routing.RUN_BYTES, "tokens", chosen, stage.count)
        self.runs = program.buffer(f"runs.{chosen}of{stage.count}", runs)

    def launch(self) -> None:
        program, stage, when = self.program, self.stage, self.when
        arguments = [self.choices, self.places, self.runs, _int(self.run_rows), Argument("count", "tokens")]
        program.launch(routing.sort(stage.count, self.chosen), arguments, [Extent()], when)

        fused = stage.first[0].epilogue == "gate"
        inner, halves = self._rows("inner", stage.inner), Edge("halves", 2 * stage.inner.width)
        sources = list(program.operands(stage.source))
        for bank in stage.first:
            gathered = self._gather(bank, stage.source, sources, already_sorted=False)
            output = stage.inner if fused else halves
            self._multiply(bank, stage.source, gathered, output, inner if fused else self._rows("halves", halves))
        if not fused:
            kernel = rowwise.gate(stage.inner.width, stage.inner.dtype, stage.activation, stage.first[0].gains.gated)
            grid = [self.pairs, Extent(-(-stage.inner.width // kernel.threads))]
            program.launch(kernel, [self._rows("halves", halves), inner, self.lane_order], grid, when)

        results, inners = self._rows("results", stage.output), [Operand(inner, self.lane_order, when)]
        for bank in stage.down:
            read = inner if bank.orders is None else self._gather(bank, stage.inner, inners, already_sorted=True)
            self._multiply(bank, stage.inner, read, stage.output, results, late=True)

        kernel, blocks = routing.combine(stage.output.width, self.chosen)
        arguments = [self.choices, self.places, results, *_shared(program, stage), program.edge(stage.output)]
        program.launch(kernel, arguments, [Extent(by="tokens"), Extent(blocks)], when)

    def _rows(self, role: str, edge: Edge) -> Argument:
        most = self.when.high if self.few and edge.dtype != "f32" else None
        return _pair_rows(self.program, role, edge.width, edge.dtype, self.chosen, most)

    def _members(self, bank: Bank) -> Argument:
        if bank.experts == tuple(range(self.stage.count)):
            return NULL
        places = np.full(self.stage.count, -1, np.int32)
        places[list(bank.experts)] = range(len(bank.experts))
        return self.program.weights.table("members", places)

    def _gather(self, bank: Bank, edge: Edge, sources: Sequence[Operand], already_sorted: bool) -> Argument:
        program, gathered = self.program, self._rows("gathered", edge)
        orders = NULL if bank.orders is None else program.weights.table("order", bank.orders.astype(np.int32))
        kernel = routing.gather(edge.width, self.chosen, bank.orders is not None)
        tables = [orders, self._members(bank), self.choices, self.places, _int(already_sorted)]
        for source in sources:
            if when := _narrowed(self.when, source.when.low, source.when.high):
                arguments = [*tables, source.buffer, source.lane_order, gathered, self.lane_order]
                program.launch(kernel, arguments, [self.pairs], when)
        return gathered

    def _multiply(
        self, bank: Bank, source: Edge, read: Argument, output: Edge, written: Argument, late: bool = False
    ) -> None:
        shape, experts, chip = _shape(self.stage, bank, source, output), self.stage.count, self.program.chip
        tables, reads = [*_constants(self.program, bank), self._members(bank), self.runs], [read]
        kernel, blocks = banks.gemv(shape, self.path, late, chip) if self.few else banks.gemm(shape, chip)
        if chip.hopper and not self.few:
            reads = [Argument("tensor_map", read.name, rows) for rows in (self.run_rows // 2, self.run_rows)]
        arguments = [*tables, *reads, written._replace(value=bank.column * 4)]
        # There are no more runs than pairs, nor than whole runs and one more for each expert.
        sparse = experts // self.chosen
        bounds = (self.pairs, 1, sparse), (Extent(self.chosen, "tokens", self.run_rows, experts), sparse + 1, None)
        for runs, low, high in bounds:
            if when := _narrowed(self.when, low, high):
                grid = [runs, Extent(blocks)] if self.few else [Extent(blocks), runs]
                likely = [_int(experts if low > sparse and chip.hopper else 0)] if self.few and not late else []
                self.program.launch(kernel, [*arguments, *likely], grid, when)


def _narrowed(when: Condition, low: int, high: int | None) -> Condition | None:
    """The part of a condition that lies within these limits, if any."""
    low, high = max(when.low, low), min((limit for limit in (when.high, high) if limit is not None), default=None)
    return Condition(when.of, low, high) if high is None or low <= high else None


def _pair_rows(program: Program, role: str, width: int, dtype: Float, chosen: int, most: int | None) -> Argument:
    """A row for each pair of any step, or in lane order for those of `most` tokens. Padding is never written."""
    name, row_bytes = f"experts.{role}.{chosen}x{width}.{dtype}", pitch(width) * STORAGE[dtype].itemsize
    if most is None:
        return program.buffer(name, Buffer(row_bytes, "tokens", chosen))
    return program.buffer(f"{name}.{most}", Buffer(row_bytes, most, chosen))


def _shape(stage: ExpertsStage, bank: Bank, source: Edge, output: Edge, add: bool = False) -> BankShape:
    expert = Projection(
        rows=bank.rows,
        columns=bank.weight.columns,
        encoding=bank.weight.encoding,
        operand=source.dtype,
        biased=bank.bias is not None,
        epilogue="add" if add else bank.epilogue,
        activation=stage.activation,
        output_pitch=pitch(output.width),
        output_dtype=output.dtype,
        gains=bank.gains,
    )
    return BankShape(expert, bank.stride, stage.routing.chosen)


def _constants(program: Program, bank: Bank) -> list[Argument]:
    return [program.matrix(bank.weight), NULL if bank.bias is None else program.vector("bias", bank.bias)]


def _shared(program: Program, stage: ExpertsStage) -> list[Argument]:
    """The shared expert's result, its first logit, and the floats from one logit to the next."""
    gates = program.edge(stage.logits)._replace(value=4 * stage.count) if stage.shared_gated else NULL
    return [program.edge(stage.shared) if stage.shared else NULL, gates, _int(pitch(stage.logits.width))]


def _int(value: int) -> Argument:
    return Argument("int", value=int(value))
