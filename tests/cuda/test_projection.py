"""gemv, gemm and the embedding read the same packed bytes, and agree with float64."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from emulator.rig import ON_GPU, Boxes, from_bits, to_bits
from qcompile_kernels.activation import ClampedSwiglu
from qcompile_kernels.build import build
from qcompile_kernels.cuda import projection, rowwise
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.cuda.layout import Layout, pitch
from qcompile_kernels.cuda.projection import GemmTile, GemvTile, MmaTile, PairedTile, Projection
from qcompile_kernels.cuda.tiles import BUCKETS, Tiling
from qcompile_kernels.encoding import Block, Encoding
from qcompile_kernels.gains import Gains
from qcompile_kernels.tuning import Card
from support.encodings import random_block

ENCODINGS = [
    *map(Encoding.dense, ("f16", "bf16", "f32")),
    Encoding("int", 4, 128, "f16"),
    Encoding("int", 4, 64, "f16", "zero"),
    Encoding("int", 4, 32, "f16", "min"),
    Encoding("int", 4, 48, "bf16"),
    Encoding("int", 5, 32, "f16"),
    Encoding("int", 5, 32, "f32", "min"),
    Encoding("int", 8, 32, "f16"),
    Encoding("int", 8, 336, "bf16", "zero"),
    Encoding("int", 2, 16, "u4", "min", 256, "f16"),
    Encoding("int", 3, 32, "f16", "zero"),
    Encoding("int", 4, 32, "i8", "min", 256, "f16"),
    Encoding("int", 6, 16, "i8", "none", 256, "f16"),
    Encoding("e2m1", 4, 32, "e8m0"),
    Encoding("e2m1", 4, 16, "e4m3", "none", 336, "f32"),
    Encoding("e4m3", 8, 336, "bf16"),
    Encoding("e4m3", 8, 128, "f32"),
    Encoding("table", 4, 32, "f16", table=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)),
    Encoding("table", 4, 64, "f32", table=tuple(np.tan(np.linspace(-0.8, 0.9, 16, dtype=np.float32)).tolist())),
]
H100 = Card("sm90", 132)
ACTIVATIONS = ["silu", "gelu_tanh", ClampedSwiglu(1.5, 1.702)]
ROUNDING = {"f16": 2**-11, "bf16": 2**-8}
LANE_ORDER = np.arange(32).reshape(4, 4, 2).transpose(1, 0, 2).ravel()  # its own inverse


def shape(encoding, operand, rows=41, columns=321, epilogue="store", biased=False, activation="silu"):
    gated = epilogue == "gate"
    width, dtype = (rows // 2, operand) if gated else (rows, "f32")
    return Projection(rows, columns, encoding, operand, biased, epilogue, activation, pitch(width), dtype)


CASES = [
    (shape(encoding, operand), tile, tokens)
    for encoding, operand in itertools.product(ENCODINGS, ("f16", "bf16"))
    for tile, tokens in ((GemvTile(2, 2, 2), 1 + (operand == "f16")), (GemvTile(8, 2, 2), 3), (GemmTile(64, 1, 1), 20))
    if tile.tokens > 2 or Layout(encoding).group <= 32
] + [
    # Long enough to go round each ring, and ragged in every direction.
    (shape(ENCODINGS[3], "f16", rows, 1400, epilogue, biased=epilogue != "add"), tile, tokens)
    for epilogue, rows in (("store", 21), ("add", 275), ("gate", 48))
    for tile, tokens in (
        (GemvTile(8, 2, 3), 8),
        (GemvTile(16, 4, 2), 13),
        (GemmTile(64, 1, 1, 4, most_stages=8), 70),
        (GemmTile(128, 1, 1, 2), 17),
        (GemmTile(64, 2, 1, splits=3, most_stages=3), 64),
        (GemmTile(32, 1, 1, 2, splits=2), 41),
        (GemmTile(128, 3, 1), 17),
        (GemmTile(128, 2, 2), 131),
    )
]
# One token alone, with every size of group. Integers then enter the tensor cores as subnormal numbers.
CASES += [
    (shape(encoding, "f16", columns=700), GemvTile(1, 2, 2, rolled=i % 2 == 1), 1)
    for i, encoding in enumerate(ENCODINGS)
    if encoding.values == "int" or i in (0, 16)
]
CASES += [
    (shape(ENCODINGS[13], "bf16", columns=700), GemvTile(1, 2, 2), 1),
    (shape(ENCODINGS[3], "f16", 48, 1400, "gate"), GemvTile(1, 1, 3, rolled=True), 1),
]
# A router of one row, and one with a shared expert's gate after its experts.
CASES += [
    (p := shape(ENCODINGS[1], "bf16", rows, columns), Tiling(p).space(most, H100)[0], tokens)
    for rows, columns, most, tokens in ((1, 5120, 8, 2), (513, 256, 32, 17))
]
CASES += [
    (shape(ENCODINGS[3], "f16", 48, epilogue="gate", biased=True, activation=activation), tile, tokens)
    for activation in ACTIVATIONS[1:]
    for tile, tokens in ((GemvTile(8, 2, 2), 5), (GemmTile(64, 1, 1), 20))
]
CASES += [
    (replace(shape(encoding, operand, rows, 900, epilogue, biased=True), fp8=True), tile, tokens)
    for encoding, operand, rows, epilogue, tile, tokens in (
        (ENCODINGS[3], "f16", 48, "gate", GemmTile(128, 2, 2, most_stages=3), 70),
        (Encoding("int", 4, 256, "bf16", "zero"), "bf16", 41, "add", GemmTile(128, 1, 1, 2, splits=2), 131),
        (ENCODINGS[18], "bf16", 200, "store", GemmTile(128, 3, 1), 65),
    )
]
# Four jobs for one pair of blocks or for three, and a block with no strip.
CASES += [
    (shape(ENCODINGS[3], "f16", 275, 200, "add"), PairedTile(), 259),
    (shape(ENCODINGS[4], "bf16", 144, 500, "gate", biased=True), PairedTile(), 257),
    (shape(ENCODINGS[13], "f16", 21, 600, biased=True), PairedTile(), 17),
    (shape(Encoding("int", 4, 256, "bf16", "zero"), "bf16", 41, 600), PairedTile(), 17),
    (replace(shape(ENCODINGS[3], "f16", 48, 900, "gate"), fp8=True), PairedTile(), 301),
    (replace(shape(ENCODINGS[18], "bf16", 21, 900, "add", biased=True), fp8=True), PairedTile(), 140),
]
# mma_gemm, with its chunks staged in registers and in shared memory. The emulator takes each codec once.
CASES += [
    (shape(encoding, operand), MmaTile(32, 4, 1, 1 + i % 2), 20)
    for i, encoding in enumerate(ENCODINGS)
    for operand in (("f16", "bf16") if ON_GPU else ("f16",))
]
CASES += [
    (shape(ENCODINGS[3], "f16", rows, 1400, epilogue, biased=epilogue != "add"), tile, tokens)
    for epilogue, rows, tile, tokens in (
        ("store", 21, GemvTile(8, 2, 1), 8),
        ("store", 21, GemvTile(1, 2, 1), 1),
        ("store", 21, MmaTile(128, 4, 1, 1), 131),
        ("add", 275, MmaTile(32, 8, 2, 4, splits=3), 41),
        ("add", 21, MmaTile(32, 4, 1, 4, splits=11), 17),
        ("gate", 144, MmaTile(64, 4, 2, 3), 64),
        ("gate", 48, MmaTile(64, 8, 4, 1, splits=2), 17),
    )
]
CASES += [
    (
        replace(shape(encoding, "f16", 48, epilogue=epilogue, biased=True), gains=Gains(256.0, 0.25, 0.0625)),
        tile,
        tokens,
    )
    for encoding, epilogue in (
        (ENCODINGS[0], "store"),
        (ENCODINGS[1], "gate"),
        (ENCODINGS[3], "gate"),
        (ENCODINGS[15], "add"),
    )
    for tile, tokens in ((GemvTile(8, 2, 1), 3), (MmaTile(32, 4, 1, 1, splits=1 + (epilogue == "gate")), 20))
]
# The emulator would take a minute for these, and shares their codecs with the cases above.
CASES += [
    (p, PairedTile(), 1100)
    for encoding, operand, fp8 in itertools.product(ENCODINGS, ("f16", "bf16"), (False, True))
    if ON_GPU and (projection.takes_fp8(encoding) or not fp8)
    if projection.stages(p := replace(shape(encoding, operand, 1300, 900), fp8=fp8), PairedTile()) >= 3
]


@pytest.fixture(scope="module")
def rig(make_rig):
    embeds = [rowwise.embed(encoding, 321) for encoding in ENCODINGS]
    gates = [rowwise.gate(100, "bf16", activation) for activation in ACTIVATIONS]
    joins = [projection.join(p, tile.splits)[0] for p, tile, _ in CASES if getattr(tile, "splits", 1) > 1]
    rounders = [projection.to_fp8(900, dtype) for dtype in ROUNDING]
    return make_rig([projection.kernel(p, tile) for p, tile, _ in CASES] + embeds + gates + joins + rounders)


def activate(activation, gate, up):
    if activation == "silu":
        return gate / (1 + np.exp(-gate)) * up
    if activation == "gelu_tanh":
        return gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up
    gate, up = np.minimum(gate, activation.limit), np.clip(up, -activation.limit, activation.limit)
    return gate / (1 + np.exp(-activation.slope * gate)) * (up + 1)


def exact_levels(encoding):
    return encoding.quantized and all(level == int(level) for level in encoding.table)


def round_to_fp8(rig, source, dtype):
    codes, factors = np.full(source.shape, 0xFF, np.uint8), np.full(len(source), np.nan, np.float32)
    rig.launch(projection.to_fp8(900, dtype), [len(source)], source, codes, factors)
    return codes, factors


def fp8_values(codes, factors):
    values = torch.tensor(codes).view(torch.float8_e4m3fn).double().numpy() * factors[:, None]
    return values.reshape(len(codes), -1, 4, 2, 2).transpose(0, 1, 4, 2, 3).reshape(codes.shape)


def reorder(rows):
    return np.ascontiguousarray(rows.reshape(len(rows), -1, 32)[..., LANE_ORDER].reshape(rows.shape))


@pytest.mark.parametrize(
    ("p", "tile", "tokens"), CASES, ids=[f"{p.encoding}-{p.operand}-{p.epilogue}-{tile}" for p, tile, _ in CASES]
)
def test_product(rig, p, tile, tokens):
    rng, decode, gated = np.random.default_rng(tokens), isinstance(tile, GemvTile), p.epilogue == "gate"
    block, weights = random_block(rng, p.encoding, p.rows, p.columns)
    source = to_bits(np.pad(rng.standard_normal((tokens, p.columns)), ((0, 0), (0, -p.columns % 128))), p.operand)
    bias = rng.standard_normal(pitch(p.rows)).astype(np.float32) * p.biased
    before = rng.standard_normal((tokens + 1, p.output_pitch)).astype(np.float32)
    before = to_bits(before, p.operand) if gated else before
    output = before.copy()

    packed, values = Layout(p.encoding).pack(block), from_bits(source, p.operand)
    if decode:
        rig.launch(projection.kernel(p, tile), [p.strips], packed, bias, reorder(source), output, tokens)
    else:
        read, *factors = round_to_fp8(rig, source, p.operand) if p.fp8 else [source]
        values = fp8_values(read, *factors) if p.fp8 else values
        grid = [-(-tokens // tile.tokens), -(-p.strips // tile.strips), tile.splits]
        grid = [2 + 4 * p.biased] if isinstance(tile, PairedTile) else grid
        sums = np.full((-(-tokens // 8), tile.splits, p.strips, 128), np.nan, "f4") if tile.splits > 1 else output
        read = read if isinstance(tile, MmaTile) else Boxes(read, tile.tokens)
        rig.launch(projection.kernel(p, tile), grid, packed, bias, read, sums, tokens, *factors)
        if tile.splits > 1:
            kernel, blocks = projection.join(p, tile.splits)
            rig.launch(kernel, [len(sums), blocks], bias, sums, output, tokens)

    want = values[:, : p.columns] @ weights.T * p.gains.products + bias[: p.rows]
    if gated:
        gate, up = want.reshape(tokens, -1, 2, 8).transpose(2, 0, 1, 3).reshape(2, tokens, -1)
        want = activate(p.activation, gate, up) * p.gains.gated
        output, before = (from_bits(reorder(a) if decode else a, p.operand) for a in (output, before))
    elif p.epilogue == "add":
        want += before[:tokens, : p.rows]
    width = want.shape[1]
    exact = not gated and (p.encoding.values == p.operand or (decode and exact_levels(p.encoding)))
    tolerance = 1e-5 if exact else 2 * ROUNDING[p.operand]
    assert np.abs(output[:tokens, :width] - want).max() < tolerance * np.abs(want).max()
    assert np.array_equal(output[tokens:], before[tokens:]) and np.array_equal(output[:, width:], before[:, width:])


def test_sums_counted_in_a_chunks_scale_survive_any_scale(make_rig):
    rng, p = np.random.default_rng(0), shape(Encoding("int", 4, 128, "f32"), "f16", 16, 640)
    scales = rng.choice(np.float32([0, 1e-40, 1e-20, -6e-8, 0.01, -1, 6e4]), (16, 5))
    scales[:, 2], scales[3, 1] = 10.0 ** np.arange(-8, 8), np.nan
    codes, source = rng.integers(16, size=(16, 640), dtype=np.uint8), to_bits(rng.normal(0, 1e4, (9, 640)), "f16")
    output, kernel = np.zeros((9, 128), np.float32), projection.kernel(p, PairedTile())
    packed = Layout(p.encoding).pack(Block(p.encoding, codes, scales))
    make_rig([kernel]).launch(kernel, [2], packed, None, Boxes(source, PairedTile.tokens), output, 9)
    want = from_bits(source, "f16") @ ((codes - 8.0) * np.repeat(scales, 128, 1)).T
    errors = np.abs(output[:, :16] - want).max(0) / np.abs(want).max(0)
    assert np.isnan(output[:, 3]).all() and np.delete(errors, 3).max() < 1e-5


@pytest.mark.parametrize("dtype", ROUNDING)
def test_activations_are_rounded_to_the_nearest_fp8_and_keep_nan(rig, dtype):
    rng = np.random.default_rng(0)
    source = to_bits(rng.standard_normal((4, 1024)) * np.exp(rng.normal(0, 2, 1024)) * [[1], [1e-3], [0], [1]], dtype)
    source[3, 700] = 0xFFFF
    values, got = from_bits(source, dtype)[:2], fp8_values(*round_to_fp8(rig, source, dtype))
    factors = np.abs(values).max(1, keepdims=True) / 448
    nearest = torch.tensor(values / factors).to(torch.float8_e4m3fn).double().numpy() * factors
    assert (np.abs(got[:2] - values) <= np.abs(nearest - values) + 1e-5 * np.abs(values)).all()
    assert not got[2].any() and np.isnan(got[3]).all()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_take_extremes_and_keep_nan(rig, activation):
    source = np.zeros((1, 256), np.float32)
    source[0, :200] = np.random.default_rng(0).standard_normal(200) * 3
    source[0, [0, 1, 2, 103, 104, 105]] = 300, -300, np.nan, 300, -300, np.nan
    output = np.zeros((1, 128), np.uint16)
    rig.launch(rowwise.gate(100, "bf16", activation), [1], source, output, 0)
    want = activate(activation, *source[0, :200].astype(np.float64).reshape(2, 100))
    np.testing.assert_allclose(from_bits(output, "bf16")[0, :100], want, rtol=ROUNDING["bf16"], atol=1e-12)


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_embedding(rig, encoding):
    block, weights = random_block(np.random.default_rng(0), encoding, 41, 321)
    tokens, sampled = np.array([0, 40, 15, -2, 23], np.int32), np.array([3, 9], np.int32)
    output = np.full((5, pitch(321)), np.nan, np.float32)
    rig.launch(rowwise.embed(encoding, 321), [5], Layout(encoding).pack(block), tokens, sampled, output)
    tolerance = ROUNDING["f16"] if encoding.table and not exact_levels(encoding) else 1e-6
    np.testing.assert_allclose(output[:, :321], weights[[0, 40, 15, 9, 23]], rtol=tolerance, atol=1e-7)
    assert not output[:, 321:].any()


@pytest.mark.parametrize("rows", [16, 576, 4096, 28672, 128256])
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_every_step_has_tiles_and_all_fit_a_processor(encoding, rows):
    for columns, tokens, processors in itertools.product((100, 4096), BUCKETS, (78, 132)):
        p = shape(encoding, "f16", rows, columns)
        p = replace(p, fp8=tokens >= projection.FP8_TOKENS and projection.takes_fp8(encoding))
        space = Tiling(p).space(tokens, Card("sm90", processors))
        assert space and len(set(map(str, space))) == len(space)
        for tile in space:
            if tokens <= 16:
                assert tokens <= tile.tokens and tile.warps <= p.chunks
                assert 0 < tile.resident * tile.warps * projection.ring_bytes(p, tile) <= 227 * 1024
            else:
                assert projection.stages(p, tile) >= 2 * tile.teams and tile.splits * tile.teams <= p.chunks
                assert tile.splits == 1 or tokens < BUCKETS[-1]  # its sums have room for one bucket


@pytest.mark.parametrize("chip", [chip for chip in CHIPS.values() if not chip.hopper], ids=lambda chip: chip.name)
def test_every_step_has_tiles_that_fit_other_cards(chip):
    for encoding, rows, columns, tokens in itertools.product(ENCODINGS, (16, 4096, 128256), (100, 4096), BUCKETS):
        p = shape(encoding, "f16", rows, columns)
        space = Tiling(p).space(tokens, Card(chip.name, chip.processors))
        assert space and len(set(map(str, space))) == len(space)
        for tile in space:
            if tokens <= 16:
                size = tile.warps * projection.ring_bytes(p, tile)
                assert tokens <= tile.tokens and tile.resident > 0 and (chip.copies_async or tile.depth == 1)
            else:
                size = tile.stages * (tile.tokens * 256 + tile.strips * Layout(encoding).chunk_bytes)
                assert tile.splits <= p.chunks and (tile.splits == 1 or tokens < BUCKETS[-1])
            assert 0 < size <= chip.block_bytes


def test_nvrtc_builds_the_tiles_that_only_large_matrices_get():
    narrow, wide = shape(ENCODINGS[3], "f16", 4096, 14336, "add"), shape(ENCODINGS[3], "bf16", 28672, 4096, "gate")
    asked = (narrow, 64), (wide, 2048), (replace(wide, fp8=True), 2048)
    kernels = [projection.kernel(p, Tiling(p).space(tokens, H100)[0]) for p, tokens in asked]
    sources = [kernel.source for kernel in (*kernels, projection.join(narrow, 4)[0], projection.to_fp8(4096, "f16"))]
    assert [binary.image[:4] for binary in build(sources).values()] == [b"\x7fELF"] * len(sources)
