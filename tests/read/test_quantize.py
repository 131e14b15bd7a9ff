"""--quantize rounds as well as llama.cpp does or better, and touches nothing that is already quantized."""

import numpy as np
import pytest

from qcompile._checkpoint import load
from qcompile._errors import CompileError
from qcompile._matrix import Matrix
from qcompile._quantize import rounded
from qcompile_kernels.encoding import Block, Encoding
from support import checkpoints
from support.editing import matrices, values


def dense(array):
    block = Block(Encoding.dense("f32"), array.astype(np.float32))
    return Matrix("sample", *array.shape, block.encoding, lambda start, stop: block[start:stop])


@pytest.mark.parametrize(("bits", "peer", "share"), [(8, "Q8_0", 1.0), (4, "Q4_0", 0.93)])
def test_error_against_gguf_py(bits, peer, share):
    gguf = pytest.importorskip("gguf")
    weights = (0.02 * np.random.default_rng(0).standard_t(6, (600, 512))).astype(np.float32)
    kind = gguf.GGMLQuantizationType[peer]
    theirs, ours = gguf.dequantize(gguf.quantize(weights, kind), kind), values(rounded(dense(weights), bits))
    assert np.square(ours - weights).sum() <= share * np.square(theirs - weights).sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("columns", [1, 31, 32, 33, 321, 2152])
def test_any_width_and_span(bits, columns):
    rng = np.random.default_rng(columns)
    weights = rng.normal(size=(150, columns)) * np.logspace(-2, 3, 150)[:, None]
    weights[5], weights[6] = 0, 1e-30
    matrix = rounded(dense(weights), bits)
    whole, peaks = values(matrix), np.abs(weights).max(1, keepdims=True)
    assert (np.abs(whole - weights) <= peaks * {8: 0.51 / 127, 4: 0.25}[bits] + 1e-7).all()
    assert not whole[5].any()
    np.testing.assert_array_equal(matrix.read(7, 139).weights(), whole[7:139])


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_beyond_a_float16_scale(bits):
    with pytest.raises(CompileError, match="sample has weights too large"):
        values(rounded(dense(np.full((1, 32), 1e7)), bits))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_which_matrices_are_rounded(tmp_path, bits, tied):
    case = checkpoints.safetensors(tmp_path, tie_word_embeddings=tied, intermediate_size=100)
    checkpoint = load(case.path, quantize=f"int{bits}")
    for name, matrix in matrices(checkpoint.graph).items():
        assert str(matrix.encoding) == f"int{bits if 'layers' in name else 8}_g32_f16"
        source = case.weights[f"{name}.weight"]
        assert np.linalg.norm(values(matrix) - source) < 1.5 * 2**-matrix.encoding.bits * np.linalg.norm(source)
    assert (checkpoint.graph.operations[0].table is checkpoint.graph.operations[-1].weight) == tied
    assert f"rounded {16 - tied} of {16 - tied} matrices" in checkpoint.notes[0]


def test_quantized_matrices_are_left_alone(tmp_path):
    case = checkpoints.gptq(tmp_path / "gptq")
    checkpoint, up = load(case.path, quantize="int8"), "model.layers.0.mlp.up_proj"
    np.testing.assert_array_equal(values(matrices(checkpoint.graph)[up]), case.weights[f"{up}.weight"])
    assert "rounded 2 of 16" in checkpoint.notes[0]
    pytest.importorskip("gguf")
    assert "changed nothing" in load(checkpoints.gguf(tmp_path, types="Q8_0").path, quantize="int4").notes[0]
