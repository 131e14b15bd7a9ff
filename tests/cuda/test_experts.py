"""The launches of a mixture of experts, on every path, against float64."""

import struct
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import pytest

from emulator.rig import Boxes, from_bits, to_bits, usable
from qcompile import CompileError, _banks
from qcompile._graph import Affine, Expert, Experts, Routing, Value
from qcompile._matrix import Matrix
from qcompile._stages import Edge, ExpertsStage
from qcompile._targets.cuda import experts
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import replay_pitch
from qcompile_kernels.activation import Activation, ClampedSwiglu
from qcompile_kernels.cuda import banks
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.cuda.layout import Layout
from qcompile_kernels.cuda.projection import Projection
from qcompile_kernels.encoding import Encoding
from qcompile_kernels.toolchains import nvrtc
from qcompile_kernels.tuning import Card
from support import stages
from support.encodings import random_block

MXFP4, GPTQ = Encoding("e2m1", 4, 32, "e8m0"), Encoding("int", 4, 128, "f16", "zero")
ROUNDING = {"f16": 2**-11, "bf16": 2**-8}
LANE_ORDER = np.arange(32).reshape(4, 4, 2).transpose(1, 0, 2).ravel()


@dataclass(frozen=True, eq=False)
class Case:
    encoding: Encoding
    operand: str
    width: int
    hidden: int
    count: int
    routing: Routing
    steps: tuple[int, ...]
    activation: Activation = "silu"
    shared: str | None = None
    biased: bool = False
    ordered: bool = False
    flat: bool = False
    others: dict = field(default_factory=dict)  # encodings, by (expert, role)


CASES = {
    # Several warps to a strip and several bands; runs that are whole, short, and more than one to an expert.
    "wide": Case(MXFP4, "bf16", 650, 76, 6, Routing(2, "softmax", True), (1, 2, 3, 16, 24, 150), shared="gated"),
    "flat": Case(MXFP4, "bf16", 1100, 140, 5, Routing(2, "softmax", True), (17, 19), flat=True),
    "deep": Case(
        GPTQ, "f16", 37, 900, 4, Routing(3, "sigmoid", False, 2.0), (1, 5, 17), ClampedSwiglu(1.5, 1.7), "whole", True
    ),
    "uneven": Case(
        Encoding.dense("bf16"),
        "f16",
        100,
        100,
        5,
        Routing(1, "softmax", False),
        (1, 17, 41),
        "gelu_tanh",
        ordered=True,
        others={(1, "up"): GPTQ, (3, "up"): GPTQ, (0, "down"): GPTQ},
    ),
}


@cache
def layer(case, card="sm90"):
    """Its stage and program, and each expert's projections as functions."""
    rng = np.random.default_rng(0)

    def affine(expert, role, rows, columns):
        encoding = case.others.get((expert, role), case.encoding)
        block, values = random_block(rng, encoding, rows, columns)
        order = rng.permutation(columns).astype(np.int32) if case.ordered else None
        bias = rng.normal(0, 0.5, rows).astype(np.float32) if case.biased else None
        matrix = Matrix(f"{expert}.{role}", rows, columns, encoding, lambda start, stop: block[start:stop], order)
        return Affine(matrix, bias), lambda x: values @ (x[order] if case.ordered else x) + (bias if case.biased else 0)

    sizes = {"gate": (case.hidden, case.width), "up": (case.hidden, case.width), "down": (case.width, case.hidden)}
    made = [
        list(zip(*(affine(e, role, *size) for role, size in sizes.items()), strict=True)) for e in range(case.count)
    ]
    value, gated = Value("layer", case.width), case.shared == "gated"
    operation = Experts(value, value, value, case.routing, tuple(Expert(*parts) for parts, _ in made), case.activation)
    stage = ExpertsStage(
        output=Edge("residual", case.width),
        source=Edge("normed", case.width, case.operand),
        logits=Edge("router", case.count + gated),
        routing=case.routing,
        first=_banks.first_banks(operation),
        inner=Edge("inner", case.hidden, case.operand),
        down=_banks.down_banks(operation),
        activation=case.activation,
        shared=Edge("shared", case.width) if case.shared else None,
        shared_gated=gated,
    )

    def choose(question, _):
        space = question.problem.space(question.tokens, Card(card, 132))
        return next(path for path in space if path.flat) if case.flat else space[0]

    program = Program(card, choose)
    program.replay_pitch = replay_pitch([stage])
    experts.mix(program, stage)
    return stage, program, [functions for _, functions in made]


SORTED = banks.Path("gemv", 8, 8)
LARGE_BANK = banks.BankShape(Projection(16, 128, MXFP4, "f16", False, "store", "silu", 128, "f32"), 32, 1)


@pytest.fixture(scope="module")
def rig(make_rig, card):
    kernels = [kernel for name in CASES for kernel in layer(case_for(name, card), card)[1].kernels.values()]
    return make_rig([*kernels, banks.gemv(LARGE_BANK, SORTED, late=True)[0], banks.gemm(LARGE_BANK, CHIPS[card])[0]])


@cache
def case_for(name, card):
    return replace(CASES[name], operand=usable(CASES[name].operand, card))


def draw(case, tokens):
    """A step's source, logits, shared result and residual. Expert 1 is nearly everyone's choice."""
    rng, stage = np.random.default_rng(tokens), layer(case)[0]
    source = from_bits(to_bits(rng.standard_normal((tokens, case.width)), case.operand), case.operand)
    logits = rng.standard_normal((tokens, stage.logits.width)).astype(np.float32)
    logits[:, 1] += 2.5 if case.routing.chosen > 1 else 0
    return [source, logits, *rng.normal(0, 0.3, (2, tokens, case.width)).astype(np.float32)]


def run(rig, case, source, logits, shared, residual):
    """Buffers have just room for the step. Returns the residual, with its padding."""
    (stage, program, _), tokens = layer(case, rig.card), len(source)
    weights = {
        name: np.concatenate([np.ravel(piece()).view(np.uint8) for piece in packed.pieces])
        for name, packed in program.weights.packed.items()
    }
    buffers = {n: np.zeros((b.row_count(tokens, 1), b.row_bytes), np.uint8) for n, b in program.buffers.items()}
    for edge, values in ((stage.logits, logits), (stage.shared, shared), (stage.output, residual)):
        if edge:
            buffers[program.edge(edge).name].view(np.float32)[:, : edge.width] = values
    rows = buffers[program.edge(stage.source, decode=tokens <= 16).name].view(np.uint16)
    rows[:tokens, : case.width] = to_bits(source, case.operand)
    if tokens <= 16:
        rows[:] = rows.reshape(-1, 32)[:, LANE_ORDER].reshape(rows.shape)

    def resolve(kind, name, value):
        if kind == "tensor_map":
            return Boxes(buffers[name], value)
        if kind == "buffer":
            return buffers[name].ravel()[value:]
        others = {"weight": weights.get(name), "input": np.arange(tokens, dtype=np.int32), "count": tokens}
        return (others | {"null": None}).get(kind, value)

    for launch in program.launches:
        if all(low <= tokens <= (high or tokens) for _, low, high in launch.when):
            grid = [size * (-(-tokens // per) if by else 1) + plus for size, by, per, plus in launch.grid]
            assert grid
            rig.launch(program.kernels[launch.kernel], grid, *(resolve(*argument) for argument in launch.arguments))
    return buffers[program.edge(stage.output).name].view(np.float32)


@pytest.mark.parametrize(("name", "tokens"), [(name, tokens) for name, case in CASES.items() for tokens in case.steps])
def test_mixture(rig, name, tokens):
    check_mixture(rig, case_for(name, rig.card), tokens)


@pytest.mark.cards("sm75", "sm86")
@pytest.mark.parametrize(("name", "tokens"), [("deep", 2), ("deep", 70), ("uneven", 45)])
def test_runs_that_are_whole_and_short_on_every_card(rig, name, tokens):
    check_mixture(rig, case_for(name, rig.card), tokens)


def check_mixture(rig, case, tokens):
    source, logits, shared, residual = step = draw(case, tokens)
    want = np.zeros(source.shape)
    for x, row, total in zip(source, logits.astype(np.float64), want, strict=True):
        for expert, weight in zip(*stages.route(case.routing, row[: case.count]), strict=True):
            gate, up, down = layer(case)[2][expert]
            total += weight * down(stages.activate(case.activation, gate(x), up(x)))
    tolerance = 2 * ROUNDING[case.operand] * np.abs(want).max()
    want += residual + shared * {None: 0, "whole": 1, "gated": 1 / (1 + np.exp(-logits[:, -1:]))}[case.shared]
    got = run(rig, case, *step)
    assert np.abs(got[:, : case.width] - want).max() < tolerance
    assert not got[:, case.width :].any()


@pytest.mark.parametrize("tokens", [2, 9, 25])
def test_a_token_is_moved_by_neither_its_place_nor_a_neighbours_nan(rig, tokens):
    case = case_for("wide", rig.card)
    step = draw(case, tokens)
    want = run(rig, case, *step)
    step[0][0, 5] = step[1][0, 3] = np.nan
    got = run(rig, case, *(values[::-1] for values in step))[::-1]
    assert np.array_equal(got[1:], want[1:])
    assert np.isnan(got[0, : case.width]).all() and not got[0, case.width :].any()


@pytest.mark.parametrize("few", [True, False])
def test_a_bank_may_exceed_four_gigabytes(rig, few):
    """Only the last expert is there: the bank's address is where the first would be."""
    rng, index = np.random.default_rng(0), 5_000_000
    block, values = random_block(rng, MXFP4, 32, 128)
    packed = Layout(MXFP4).pack(block)
    rig.driver.upload(address := rig.driver.allocate(packed.nbytes), packed)
    source, output = to_bits(rng.standard_normal((1, 128)), "f16"), np.zeros((1, 128), np.float32)
    reads = [source.reshape(-1, 32)[:, LANE_ORDER].copy()] if few else [Boxes(source, 64), Boxes(source, 128)]
    reads = reads if few or rig.card == "sm90" else [source]
    kernel, _ = banks.gemv(LARGE_BANK, SORTED, late=True) if few else banks.gemm(LARGE_BANK, CHIPS[rig.card])
    bank = struct.pack("<Q", (address - index * packed.nbytes) % 2**64)
    rig.launch(kernel, [1], bank, None, None, np.array([index, 0, 1, 0], np.int32), *reads, output)
    np.testing.assert_allclose(output[:, :16], from_bits(source, "f16") @ values[:16].T, atol=1e-5)


@pytest.mark.parametrize("chosen", [1, 2, 10, 16])
@pytest.mark.parametrize("columns", [100, 768, 2880, 14336])
@pytest.mark.parametrize("encoding", [MXFP4, Encoding("int", 8, 16), Encoding.dense("f32")], ids=str)
def test_kernels_fit_a_processor(encoding, columns, chosen):
    bank = banks.BankShape(Projection(2880, columns, encoding, "f16", True, "add", "silu", 2944, "f32"), 2880, chosen)
    for chip in CHIPS.values():
        paths = banks.Mixing(64, (bank, bank), True).space(1, Card(chip.name, chip.processors))
        kernels = [*(banks.gemv(bank, path, chip=chip)[0] for path in paths), banks.gemm(bank, chip)[0]]
        kernels += [banks.weighted_sum(bank, chip)] if any(path.kind == "direct" for path in paths) else []
        for kernel in kernels:
            assert kernel.threads <= 512 and 0 < kernel.shared_bytes <= chip.block_bytes - 2048 * (
                kernel.symbol == "bank_sum"
            )


def test_nvrtc_builds_every_kernel():
    assert {nvrtc.build(k.source).image[:4] for k in layer(CASES["wide"])[1].kernels.values()} == {b"\x7fELF"}


def test_routers_lie_side_by_side_in_a_replay_row():
    program = Program("sm90")
    program.replay_pitch = replay_pitch(mixtures := [layer(CASES[name])[0] for name in ("wide", "deep")])
    for stage in mixtures:
        experts.mix(program, stage)
    routes = [launch.arguments[-2:] for launch in program.launches if launch.kernel.startswith("route")]
    assert [(start.value, pitch.value) for start, pitch in routes] == [(0, 20), (40, 20)]
    assert program.routers == [(6, 2), (4, 3)] and program.buffers["replay"].row_bytes == 80


def test_too_many_choices_are_refused():
    with pytest.raises(CompileError, match="choose 33 experts are too large for sm90"):
        layer(Case(GPTQ, "f16", 16, 16, 40, Routing(33, "softmax", True), ()))
