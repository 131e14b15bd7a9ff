"""Every encoding's projection and embedding against float64, at widths that no tile divides."""

import numpy as np
import pytest

from cpu.rig import assert_close, every_set, feed, lone_step, make_image, matrix, open_device, rounded_to_int8, run
from qcompile._matrix import interleave
from qcompile._stages import GATE_RUN, Edge, EmbedStage, GateStage, NormStage, PermuteStage, ProjectStage, Scaling
from qcompile._targets.cpu import lower
from qcompile_kernels.cpu.schedule import Reading, Run, Scheduling
from qcompile_kernels.encoding import Block, Encoding
from qrun._step import NOT_FINITE
from support.encodings import random_block

COLUMNS, ROWS, TOKENS = 293, 37, 110
BYTES = (127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, -128)
SMALL = (31, 1, 3, 5, 7, 9, 11, 13, -1, -3, -5, -7, -9, -11, 0, -32)
FLOATS = tuple(np.sin(np.arange(16, dtype=np.float32)).tolist())
TOO_LARGE = (128, *BYTES[1:])
ENCODINGS = [
    *map(Encoding.dense, ("f16", "bf16", "f32")),
    Encoding("int", 4, 32, "f16"),
    Encoding("int", 4, 32, "f16", "min"),
    Encoding("int", 4, 128, "bf16", "zero"),
    Encoding("int", 5, 48, "bf16", "min"),
    Encoding("int", 8, 32, "f16"),
    Encoding("int", 8, 304, "f32", "zero"),
    Encoding("int", 8, 80, "f32", "min"),
    Encoding("int", 2, 16, "u4", "min", 256, "f16"),
    Encoding("int", 3, 64, "e4m3", "zero", 128, "bf16"),
    Encoding("int", 5, 32, "i8", "min", 256, "f16"),
    Encoding("int", 6, 16, "i8", "none", 256, "f16"),
    Encoding("e2m1", 4, 32, "e8m0"),
    Encoding("e2m1", 4, 16, "e4m3", "none", 384),
    Encoding("e4m3", 8, 128),
    # These four differ only in their tables.
    *(Encoding("table", 4, 32, "i8", "none", 256, "f16", table) for table in (BYTES, SMALL, FLOATS, TOO_LARGE)),
]


def as_multiplied(inputs, encoding):
    """The activations that a matrix of this encoding sees."""
    if not encoding.quantized or encoding.values == "e4m3" or encoding.table in (FLOATS, TOO_LARGE):
        return inputs.astype(np.float64)
    return rounded_to_int8(inputs, 16 if encoding.group % 32 else 32)


def product(inputs, block):
    return as_multiplied(inputs, block.encoding) @ block.weights().astype(np.float64).T


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.fixture(scope="module")
def side_by_side(tmp_path_factory):
    """For each encoding, a projection into its own columns of the logits."""
    rng = np.random.default_rng(0)
    inputs = (rng.standard_normal((TOKENS + 3, COLUMNS)) * rng.lognormal(size=COLUMNS)).astype(np.float32)
    inputs[0], inputs[1], inputs[2], inputs[3, 32:64] = 3, -3, 0, 0
    inputs[TOKENS:, 77] = np.nan, np.inf, -np.inf
    blocks = [random_block(rng, encoding, ROWS, COLUMNS)[0] for encoding in ENCODINGS]
    for block in blocks:  # with inputs 0 and 1, these rows give the largest sums that 16 bits must hold
        if block.encoding.quantized:
            block.codes[0], block.codes[1] = np.nanargmax(block.encoding.levels), np.nanargmin(block.encoding.levels)
    source, logits = feed(inputs), Edge("logits", ROWS * len(blocks))
    stages = [ProjectStage(logits, source.output, matrix(b), None, "store", ROWS * i) for i, b in enumerate(blocks)]
    # Last to first, so that a launch which overran its columns would spoil a finished neighbour.
    return make_image([source, *reversed(stages)], tmp_path_factory.mktemp("projections")), inputs, blocks


@every_set
def test_projections_match_float64(side_by_side, instructions):
    image, inputs, blocks = side_by_side
    _, logits = run(open_device(image, instructions), lone_step(range(TOKENS)))
    for got, block in zip(np.split(logits, len(blocks), axis=1), blocks, strict=True):
        assert_close(got, product(inputs[:TOKENS], block), block.encoding)


@every_set
def test_results_depend_on_neither_threads_nor_batch(side_by_side, instructions):
    image = side_by_side[0]
    _, whole = run(open_device(image, instructions, threads=1), lone_step(range(TOKENS)))
    for threads in (2, 3, 7):
        device = open_device(image, instructions, threads)
        for size in (*range(1, 15), 97):
            np.testing.assert_array_equal(run(device, lone_step(range(5, 5 + size)))[1], whole[5 : 5 + size])


@every_set
def test_every_schedule_of_the_tuner_gives_the_same_bits(tmp_path, monkeypatch, instructions):
    rng, rows = np.random.default_rng(4), 9 * 32 - 5  # four abreast leave the last part with no panel
    inputs = rng.standard_normal((TOKENS, COLUMNS), np.float32)
    blocks = [random_block(rng, encoding, rows, COLUMNS)[0] for encoding in ENCODINGS]
    source, logits = feed(inputs), Edge("logits", rows * len(blocks))
    stages = [ProjectStage(logits, source.output, matrix(b), None, "store", rows * i) for i, b in enumerate(blocks)]
    want = None
    for schedule in (
        (Reading(), Run()),
        (Reading(abreast=0), Run(72)),
        (Reading(0, 2), Run(24)),
        (Reading(1024, 3), Run(48)),
        (Reading(0, 4), Run(192)),
    ):
        monkeypatch.setattr(Scheduling, "space", lambda _, tokens, card, pair=schedule: [pair[tokens > 1]])
        (folder := tmp_path / str(schedule[1])).mkdir()
        threads = 3 if schedule[0].abreast else 1  # avx2 reads abreast by itself only with work for every thread
        device = open_device(make_image([source, *reversed(stages)], folder), instructions, threads)
        alone, whole = run(device, lone_step([7]))[1].copy(), run(device, lone_step(range(TOKENS)))[1].copy()
        want = whole if want is None else want
        np.testing.assert_array_equal(np.concatenate([alone, whole]), np.concatenate([want[7:8], want]))
    assert_close(want[:, :rows], product(inputs, blocks[0]))


@every_set
def test_rounding_to_int8_hides_no_nan_or_infinity(side_by_side, instructions):
    sampled, logits = run(open_device(side_by_side[0], instructions), lone_step([TOKENS, 9, TOKENS + 1, TOKENS + 2]))
    assert not np.isfinite(logits[[0, 2, 3]]).any()
    assert np.isfinite(logits[1]).all()
    assert sampled.tolist() == [NOT_FINITE, logits[1].argmax(), NOT_FINITE, NOT_FINITE]


@pytest.fixture(scope="module")
def embeddings(tmp_path_factory):
    """Each encoding's table is looked up, then copied to its own columns by an identity matrix."""
    rng = np.random.default_rng(1)
    blocks = [random_block(rng, encoding, 70, COLUMNS)[0] for encoding in ENCODINGS]
    identity = matrix(Block(Encoding.dense("f32"), np.eye(COLUMNS, dtype=np.float32)))
    row, logits, stages = Edge("residual", COLUMNS), Edge("logits", COLUMNS * len(blocks)), []
    for i, block in enumerate(blocks):
        stages += [EmbedStage(row, matrix(block)), ProjectStage(logits, row, identity, None, "store", COLUMNS * i)]
    return make_image(stages, tmp_path_factory.mktemp("embeddings")), blocks


@every_set
def test_embeddings_give_the_tables_values(embeddings, instructions):
    image, blocks = embeddings
    tokens = np.random.default_rng(2).permutation(70)
    _, logits = run(open_device(image, instructions), lone_step(tokens))
    for got, block in zip(np.split(logits, len(blocks), axis=1), blocks, strict=True):
        np.testing.assert_array_equal(got, block.weights()[tokens], str(block.encoding))


@every_set
def test_every_float16_is_read_exactly(tmp_path, instructions):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(64, 1024)
    stage = EmbedStage(Edge("logits", 1024), matrix(Block(Encoding.dense("f16"), values)))
    _, logits = run(open_device(make_image([stage], tmp_path), instructions), lone_step(range(64)))
    np.testing.assert_array_equal(logits, values.astype(np.float32))


@every_set
@pytest.mark.parametrize(("fused", "inner"), [(True, 43), (True, 64), (False, 43)])
def test_a_feed_forward_block_matches_float64(tmp_path, instructions, fused, inner):
    rng, width, dense = np.random.default_rng(3), 51, Encoding.dense("f32")
    inputs = rng.standard_normal((40, width)).astype(np.float32)
    gate, up, down = (random_block(rng, dense, *shape)[0] for shape in [(inner, width)] * 2 + [(width, inner)])
    gate_bias, up_bias, down_bias, gains = (rng.standard_normal(n, np.float32) for n in (inner, inner, width, width))
    source, hidden, both = feed(inputs), Edge("hidden", inner), Edge("gate_up", 2 * inner)
    residual = source.output
    if fused:
        runs = [np.pad(bias, (0, -inner % GATE_RUN)).reshape(-1, GATE_RUN) for bias in (gate_bias, up_bias)]
        weight = interleave(matrix(gate), matrix(up), GATE_RUN)
        gating = [ProjectStage(hidden, residual, weight, np.stack(runs, axis=1).ravel(), "gate")]
    else:
        gating = [
            ProjectStage(both, residual, matrix(gate), gate_bias, "store"),
            ProjectStage(both, residual, matrix(up), up_bias, "store", inner),
            GateStage(hidden, both, "silu"),
        ]
    stages = [
        source,
        *gating,
        ProjectStage(residual, hidden, matrix(down), down_bias, "add"),
        NormStage(Edge("logits", width, rows="outputs"), residual, Scaling(gains, 25.0)),
    ]
    picked = [39, 0, 17]
    _, got = run(open_device(make_image(stages, tmp_path), instructions), lone_step(range(40), outputs=picked))

    gated = silu(product(inputs, gate) + gate_bias) * (product(inputs, up) + up_bias)
    summed = (inputs + product(gated, down) + down_bias)[picked]
    assert_close(got, summed / np.sqrt((summed**2).mean(axis=1, keepdims=True) + 25) * gains)


@every_set
def test_each_act_order_matrix_reads_its_own_order(tmp_path, instructions):
    """Both orders pass through one edge, so the second must not reuse the first one's rounding."""
    rng, encoding = np.random.default_rng(4), Encoding("int", 4, 32, "f16")
    inputs = rng.standard_normal((40, COLUMNS)).astype(np.float32)
    source, permuted, logits = feed(inputs), Edge("permuted", COLUMNS), Edge("logits", 2 * ROWS)
    stages, wanted = [source], []
    for column in (0, ROWS):
        order, (block, values) = rng.permutation(COLUMNS).astype(np.int32), random_block(rng, encoding, ROWS, COLUMNS)
        stages.append(PermuteStage(permuted, source.output, order))
        stages.append(ProjectStage(logits, permuted, matrix(block), None, "store", column))
        wanted.append(as_multiplied(inputs[:, order], encoding) @ values.T)
    _, got = run(open_device(make_image(stages, tmp_path), instructions), lone_step(range(40)))
    assert_close(got, np.hstack(wanted))


def test_the_notes_say_which_matrices_round_their_activations():
    def notes(*encodings):
        source, rng = feed(np.zeros((1, 32))), np.random.default_rng(0)
        weights = [matrix(random_block(rng, encoding, 8, 32)[0]) for encoding in encodings]
        stages = [ProjectStage(Edge("logits", 8), source.output, weight, None, "add") for weight in weights]
        return " ".join(lower([source, *stages]).notes)

    fp8, fp4 = Encoding("e4m3", 8, 32), Encoding("e2m1", 4, 16, "e4m3")
    assert "FP8 stay packed, and multiply float32" in notes(fp8) and "int8" not in notes(fp8)
    assert "int8, with a scale for each 16" in notes(fp4) and "float32" not in notes(fp4)
    assert "Other quantized matrices" in notes(fp8, fp4)
