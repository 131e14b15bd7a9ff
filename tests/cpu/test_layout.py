import numpy as np
import pytest

from cpu.rig import random_block
from qcompile_kernels.cpu.layout import PANEL, Layout
from qcompile_kernels.encoding import Block, Encoding

FLOATS = ("f16", "bf16", "f32")


def random_encoding(rng, columns):
    if rng.random() < 0.15:
        return Encoding.dense(str(rng.choice(FLOATS)))
    group = int(rng.choice([16, 32, 48, 64, 128, -(-columns // 16) * 16]))
    bits, offset = int(rng.choice([2, 3, 4, 5, 6, 8])), str(rng.choice(["none", "zero", "min"]))
    return Encoding("int", bits, group, str(rng.choice(FLOATS)), offset)


def test_unpack_returns_the_bits_that_were_packed():
    for seed in range(400):
        rng = np.random.default_rng(seed)
        rows, columns = int(rng.integers(1, 100)), int(rng.integers(1, 330))
        block = random_block(rng, random_encoding(rng, columns), rows, columns)
        layout = Layout(block.encoding)
        packed = layout.pack(block)
        assert packed.nbytes == layout.size(rows, columns), seed
        again = layout.unpack(packed, rows, columns)
        for field in ("codes", "scales", "offsets"):
            np.testing.assert_array_equal(getattr(again, field), getattr(block, field), f"seed {seed}", strict=True)


@pytest.mark.parametrize("encoding", [Encoding.dense("bf16"), Encoding("int", 5, 48, "f16", "min")], ids=str)
def test_pieces_and_strided_views_pack_like_the_whole(encoding):
    block, layout = random_block(np.random.default_rng(0), encoding, 75, 144), Layout(encoding)
    arrays = (a if a is None else np.asfortranarray(a) for a in (block.codes, block.scales, block.offsets))
    strided = Block(encoding, *arrays)
    pieces = [layout.pack(strided[: 2 * PANEL]), layout.pack(strided[2 * PANEL :])]
    np.testing.assert_array_equal(np.concatenate(pieces), layout.pack(block))


@pytest.mark.parametrize(("bits", "offset", "ggml_block_bytes"), [(4, "none", 18), (5, "min", 24), (8, "none", 34)])
def test_packing_is_as_small_as_gguf(bits, offset, ggml_block_bytes):
    assert Layout(Encoding("int", bits, 32, "f16", offset)).size(1536, 576) == 1536 * 18 * ggml_block_bytes
