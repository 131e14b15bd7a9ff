"""Each safetensors scheme gives the values of its formula, and those of the tool that wrote it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile._checkpoint import load
from qcompile._containers.tensor import REMOTE
from qcompile._formats import _bits
from qcompile._fuse import fuse
from qcompile._reference import evaluate
from qcompile._stages import PermuteStage, ProjectStage
from qcompile_kernels.cpu.layout import Layout as CpuLayout
from qcompile_kernels.cuda.layout import Layout as CudaLayout
from support import schemes
from support.checkpoints import relative_errors
from support.editing import assert_matches, edit_json, edit_quantization, edit_tensors, matrices
from support.schemes import quantized

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
# Each scheme, the encoding of a matrix 128 wide, and the multiple of columns that the scheme can store.
SCHEMES = {
    "gptq-2": (schemes.gptq(2, 64, sym=True, version=1), "int2_g64_f16", 1),
    "gptq-2-asym": (schemes.gptq(2, version=1), "int2_g32_f16_zero", 1),
    "gptq-3": (schemes.gptq(3, 128, sym=True, version=1), "int3_g128_f16", 1),
    "gptq-3-asym": (schemes.gptq(3, version=1), "int3_g32_f16_zero", 1),
    "gptq-3-act-order": (schemes.gptq(3, shuffled=True), "int3_g32_f16_zero", 1),
    "gptq-4-act-order": (schemes.gptq(4, 64, sym=True, shuffled=True), "int4_g64_f16", 1),
    "gptq-4-row": (schemes.gptq(4, -1), "int4_g128_f16_zero", 1),
    "gptq-8": (schemes.gptq(8, sym=True), "int8_g32_f16", 1),
    "gptq-8-asym": (schemes.gptq(8, version=1), "int8_g32_f16_zero", 1),
    "awq": (schemes.awq(128), "int4_g128_f16_zero", 1),
    "awq-sym": (schemes.awq(sym=True), "int4_g32_f16", 1),
    "nf4": (schemes.bnb(), "table4_g64_f32", 1),
    "nf4-as-bf16": (schemes.bnb(double=False, block=128, storage=torch.bfloat16), "table4_g128_f32", 1),
    "fp4": (schemes.bnb("fp4", double=False), "table4_g64_f32", 1),
    "bnb-int8": (schemes.bnb_int8(), "int8_g128_f32_g128_f32", 1),
    "ct-4": (schemes.ct_int(4, 128), "int4_g128_bf16", 1),
    "ct-4-act-order": (schemes.ct_int(sym=False, shuffled=True), "int4_g32_bf16_zero", 1),
    "ct-4-byte-zeros": (schemes.ct_int(sym=False, packed_zeros=False), "int4_g32_bf16_zero", 1),
    "ct-3-asym": (schemes.ct_int(3, sym=False), "int3_g32_bf16_zero", 1),
    "ct-8-row": (schemes.ct_int(8, -1, sym=False), "int8_g128_bf16_zero", 1),
    "ct-bytes": (schemes.ct_int(8, -1, packed=False), "int8_g128_bf16", 1),
    "ct-bytes-asym": (schemes.ct_int(8, 64, sym=False, packed=False), "int8_g64_bf16_zero", 1),
    "ct-fp8-tensor": (schemes.ct_fp8("tensor"), "e4m3_g128_bf16", 1),
    "ct-fp8-channel": (schemes.ct_fp8(), "e4m3_g128_bf16", 1),
    "ct-fp8-block": (schemes.ct_fp8("block"), "e4m3_g32_bf16", 1),
    "ct-mxfp8": (schemes.ct_mxfp8(), "e4m3_g32_e8m0", 1),
    "ct-mxfp4": (schemes.ct_mxfp4(), "e2m1_g32_e8m0", 2),
    "ct-nvfp4": (schemes.ct_nvfp4(), "e2m1_g16_e4m3_g128_f32", 2),
    "modelopt-nvfp4": (schemes.modelopt(), "e2m1_g16_e4m3_g128_f32", 2),
    "modelopt-fp8": (schemes.modelopt("FP8"), "e4m3_g128_f32", 1),
    "modelopt-fp8-row": (schemes.modelopt("FP8_PER_CHANNEL_PER_TOKEN"), "e4m3_g128_f32", 1),
    "modelopt-fp8-block": (schemes.modelopt("FP8_PB_WO"), "e4m3_g128_f32", 1),
    "modelopt-mxfp8": (schemes.modelopt("MXFP8"), "e4m3_g32_e8m0", 1),
    "modelopt-mxfp4": (schemes.modelopt("W4A8_MXFP4_FP8"), "e2m1_g32_e8m0", 2),
    "quark-mxfp4": (schemes.quark(), "e2m1_g32_e8m0", 2),
    "quark-fp8": (schemes.quark("fp8_e4m3"), "e4m3_g128_f32", 1),
    "fp8-block": (schemes.fp8(), "e4m3_g128_f32", 1),
    "fp8-small-block": (schemes.fp8((32, 64)), "e4m3_g64_f32", 1),
    "mlx-1": (schemes.mlx(1), "int2_g64_bf16_min", 64),
    **{f"mlx-{bits}": (schemes.mlx(bits), f"int{bits}_g64_bf16_min", 64) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx-4-g32": (schemes.mlx(4, 32), "int4_g32_bf16_min", 32),
    "mlx-mxfp4": (schemes.mlx(4, 32, "mxfp4"), "e2m1_g32_e8m0", 32),
    "mlx-mxfp8": (schemes.mlx(8, 32, "mxfp8"), "e4m3_g32_e8m0", 32),
    "mlx-nvfp4": (schemes.mlx(4, 16, "nvfp4"), "e2m1_g16_e4m3", 16),
}
ROUNDED_TWICE = ("ct-nvfp4", "modelopt-nvfp4", "bnb-int8")  # a scale times a global factor is a float32 first
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64}


def assert_values(case, tolerance=0):
    """Whole, and in random spans from several threads."""
    found, rng = matrices(load(case.path).graph), np.random.default_rng(0)
    with ThreadPoolExecutor(2) as pool:
        for name, matrix in found.items():
            wanted = case.weights[f"{name}.weight"][:, slice(None) if matrix.order is None else matrix.order]
            spans = [(0, matrix.rows), (matrix.rows - 1, matrix.rows)]
            spans += [sorted(rng.choice(matrix.rows, 2, replace=False).tolist()) for _ in range(2)]
            for span, block in zip(spans, pool.map(matrix.read, *zip(*spans, strict=True)), strict=True):
                got, want = block.weights(), wanted[slice(*span)]
                assert got.shape == want.shape and (abs(got - want) <= tolerance * abs(want)).all(), (name, span)
    return found


@settings(max_examples=200, deadline=None, derandomize=True)
@given(bits=st.integers(1, 8), rows=st.integers(1, 5), count=st.integers(1, 200), seed=st.integers(0, 99))
def test_bit_streams(bits, rows, count, seed):
    fields = np.random.default_rng(seed).integers(2**bits, size=(rows, count))
    numbers = [sum(field << bits * place for place, field in enumerate(row)) for row in fields.tolist()]
    size = 4 * -(-count * bits // 32)
    words = np.frombuffer(b"".join(number.to_bytes(size, "little") for number in numbers), "<u4").reshape(rows, -1)
    np.testing.assert_array_equal(_bits.unpack(words, bits, count), fields)


@pytest.mark.parametrize("name", SCHEMES)
def test_values_at_awkward_widths(tmp_path, name):
    scheme, encoding, multiple = SCHEMES[name]
    for width in [width for width in (144, 208, 321, 320) if width % multiple == 0][:3]:
        case = quantized(tmp_path / str(width), scheme, intermediate_size=width)
        assert str(assert_values(case, 2**-22 * (name in ROUNDED_TWICE))[UP].encoding) == encoding


@pytest.mark.parametrize("name", [name for name in SCHEMES if name != "mlx-1"])
def test_packed_size_at_real_widths(tmp_path, name):
    scheme, _, multiple = SCHEMES[name]
    multiple = {"nf4": 64, "fp4": 64, "nf4-as-bf16": 128}.get(name, multiple)  # blocks that end with the row
    for width in [width for width in (2152, 2880, 10944) if width % multiple == 0] or [4096]:
        case = quantized(tmp_path / str(width), scheme, {"_proj": None}, **NARROW)
        stored, weights = scheme.write(np.random.default_rng(0), 64, width)
        changes = {f"{DOWN}.{part}": torch.as_tensor(array) for part, array in stored.items()}
        changes |= {f"{module}.weight": torch.zeros(width, 64) for module in (UP, UP.replace("up", "gate"))}
        edit_tensors(case.path, {f"{DOWN}.weight": None} | changes)
        matrix = matrices(load(case.path).graph)[DOWN]
        wanted = weights[:, slice(None) if matrix.order is None else matrix.order]
        np.testing.assert_allclose(matrix.read(0, 64).weights(), wanted, rtol=2**-22)
        # A real matrix has thousands of rows, beside which its index is nothing.
        source = sum(torch.as_tensor(array).nbytes for part, array in stored.items() if "g_idx" not in part)
        assert max(layout(matrix.encoding).size(64, width) for layout in (CpuLayout, CudaLayout)) <= 1.15 * source


def test_every_checkpoint_that_a_real_tool_wrote(shared):
    folders = [path.parents[1] for path in sorted(shared.glob("checkpoints/formats/*/model/config.json"))]
    assert len(folders) >= 19
    for folder in folders:
        expected, graph = np.load(folder / "expected.npz"), load(folder / "model").graph
        logits = evaluate(graph, expected["tokens"].tolist()).logits
        assert relative_errors(logits, expected["logits"]).max() < 1e-4, folder.name


@pytest.mark.parametrize("name", ["gptq-4-act-order", "gptq-3-asym", "awq", "ct-4-act-order", "ct-nvfp4"])
def test_a_dry_run_of_a_hub_model_fetches_only_the_header(tmp_path, monkeypatch, name):
    path = quantized(tmp_path, SCHEMES[name][0]).path / "model.safetensors"
    data, starts = path.read_bytes(), []

    def fetch(start, size):
        starts.append(start)
        return data[start : start + size]

    monkeypatch.setitem(REMOTE, path, fetch)
    assert str(matrices(load(tmp_path, dry_run=True).graph)[UP].encoding) == SCHEMES[name][1]
    assert max(starts) <= 8


def kinds_of_stage(case, kind):
    return [stage for stage in fuse(assert_matches(case).graph) if isinstance(stage, kind)]


@pytest.mark.parametrize("scheme", [schemes.ct_nvfp4(), schemes.modelopt("FP8"), schemes.gptq(shuffled=7)])
def test_projections_fuse_with_their_own_global_scales_or_one_order(tmp_path, scheme):
    assert len(kinds_of_stage(quantized(tmp_path, scheme), ProjectStage)) == 5


@pytest.mark.parametrize(("shuffled", "permutes"), [(False, 0), (7, 4), (True, 7)])
def test_act_order_needs_a_permutation_for_each_order(tmp_path, shuffled, permutes):
    case = quantized(tmp_path, schemes.gptq(shuffled=shuffled, desc_act=True))
    assert len(kinds_of_stage(case, PermuteStage)) == permutes


def test_gptq_with_a_quantized_head_and_dynamic_overrides(tmp_path):
    dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.down_.*": {"bits": 8, "group_size": 128}, "lm_head": {"bits": 3}}
    own = {"o_proj": None, "down_proj": schemes.gptq(8, 128, indexed=False), "lm_head": schemes.gptq(3, shuffled=True)}
    assert_matches(quantized(tmp_path, schemes.gptq(group=96, dynamic=dynamic, lm_head=True), own))


@pytest.mark.parametrize("key", [DOWN, r"mlp\.down_proj$"])
@pytest.mark.parametrize(("packing", "version"), [("auto_round:auto_gptq", 1), ("auto_round", 2)])
def test_auto_round(tmp_path, key, packing, version):
    """Two groups in 192 columns could be 96 wide, as the other modules' are."""
    stated = {"quant_method": "auto-round", "packing_format": packing, "checkpoint_format": None}
    stated["extra_config"] = {key: {"bits": 2, "group_size": 128}, "lm_head": {"bits": 16}}
    own = {"down_proj": schemes.gptq(2, 128, version=version, indexed=False)}
    assert_matches(quantized(tmp_path, schemes.gptq(group=96, version=version, indexed=False, **stated), own))


def test_auto_round_in_awq_layout(tmp_path):
    assert_matches(quantized(tmp_path, schemes.awq(quant_method="auto-round", packing_format="auto_round:auto_awq")))


@pytest.mark.parametrize(
    ("bits", "release", "subtracted"),
    [
        (2, "7.7.0", [0x55555555]),
        (8, "2.2.0", [0x01010101]),
        (3, "2.2.0", [0x24924924, 0x92492492, 0x49249249]),
        (3, "7.0.0", None),
        (4, "7.8.0-dev", None),
    ],
)
def test_version_1_zero_points_by_gptqmodel_release(tmp_path, bits, release, subtracted):
    """It subtracts either from whole words, borrows and all, or from each field."""
    quantized(tmp_path, schemes.gptq(bits, version=1, meta={"quantizer": [f"gptqmodel:{release}"]}))
    points = np.random.default_rng(0).integers(min(2**bits, 16), size=(4, 192))
    stored = schemes.stream((points - 1) % 2**bits, bits)
    if subtracted:
        stored = (schemes.stream(points, bits, "<u4") - np.resize(np.uint32(subtracted), 6 * bits)).view("<i4")
    edit_tensors(tmp_path, {f"{UP}.qzeros": torch.from_numpy(stored)})
    np.testing.assert_array_equal(matrices(load(tmp_path).graph)[UP].read(37, 192).offsets, points.T[37:])


@pytest.mark.parametrize("target", [DOWN, "re:.*down_pr", "*.down_proj"])
@pytest.mark.parametrize("ignore", [[], ["re:.*"], ["model.layers.*"], [UP]])
def test_a_mixture_where_tensors_outrank_the_ignore_list(tmp_path, target, ignore):
    own = {"q_proj": schemes.ct_nvfp4(), "k_proj": schemes.ct_mxfp8(), "v_proj": None, "o_proj": schemes.ct_mxfp4()}
    own |= {"up_proj": schemes.ct_int(8, 64, sym=False), "down_proj": schemes.ct_fp8("block", (32, 128))}
    case = quantized(tmp_path, schemes.ct_int(), own | {"embed_tokens": schemes.ct_int(8, -1)})
    groups = schemes.ct_int().settings["config_groups"] | {"FP8_DYNAMIC": ["nothing"]}
    groups["blocks"] = own["down_proj"].settings["config_groups"]["group_0"] | {"targets": [target]}
    edit_quantization(tmp_path, format="mixed-precision", config_groups=groups, ignore=ignore)
    assert_matches(case)


def test_placeholders_of_early_compressed_tensors(tmp_path):
    case = quantized(tmp_path, schemes.ct_int())
    idle = {"weight_g_idx": torch.full((128,), -1), "weight_zero_point": torch.zeros(192, 4, dtype=torch.int8)}
    edit_tensors(tmp_path, {f"{UP}.{part}": tensor for part, tensor in idle.items()})
    edit_quantization(tmp_path, sparsity_config={"format": "dense", "sparsity_structure": "2:4"}, transform_config={})
    assert str(matrices(assert_matches(case).graph)[UP].encoding) == "int4_g32_bf16"


@pytest.mark.parametrize("listed", [True, False])
def test_mlx_with_settings_for_a_module_and_a_tied_quantized_embedding(tmp_path, listed):
    """Eight bits in groups of 32 have the shapes of four in groups of 64, so only the config can tell."""
    stated = {UP: {"bits": 8, "group_size": 32}, "model.layers.0.self_attn.o_proj": False}
    stated |= {DOWN: {"bits": 6, "group_size": 64}} if listed else {}
    own = {"embed_tokens": schemes.mlx(), "up_proj": schemes.mlx(8, 32), "down_proj": schemes.mlx(6), "o_proj": None}
    assert_matches(quantized(tmp_path, schemes.mlx(**stated), own, tie_word_embeddings=True))


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_modelopt_with_only_a_side_file_and_calibration_scales(tmp_path, algorithm):
    case = quantized(tmp_path, schemes.modelopt(algorithm))
    edit_json(tmp_path / "config.json", "quantization_config")
    stated = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["model.layers.0*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": stated}))
    cache = [f"model.layers.0.self_attn.{part}" for part in ("k_proj.k_scale", "v_proj.v_scale", "q_scale")]
    edit_tensors(tmp_path, {name: torch.tensor(3.0) for name in (*cache, f"{UP}.input_scale")})
    checkpoint = assert_matches(case)
    assert "activations" in checkpoint.ignored.pop(f"{UP}.input_scale")
    assert [name for name, why in checkpoint.ignored.items() if "cache" in why] == cache[2:]
    notes = " ".join(checkpoint.notes)
    assert f"activations, to fp{algorithm[-1]}" in notes and "quantized key and value cache" in notes


def test_only_quantized_activations_get_a_note(tmp_path):
    quantized(tmp_path, scheme := schemes.ct_int(8, -1, packed=False))
    assert not any("activations" in note for note in load(tmp_path).notes)
    group = scheme.settings["config_groups"]["group_0"] | {"input_activations": {"num_bits": 8, "type": "int"}}
    edit_quantization(tmp_path, config_groups={"any": group})
    assert any("activations, to int8" in note for note in load(tmp_path).notes)


@pytest.mark.parametrize(("scheme", "noted"), [(schemes.bnb_int8(), True), (schemes.bnb(), False)])
def test_only_the_int8_of_bitsandbytes_quantizes_activations(tmp_path, scheme, noted):
    assert any("activations" in note for note in load(quantized(tmp_path, scheme).path).notes) == noted


def test_block_fp8_with_the_default_block_size(tmp_path):
    case = quantized(tmp_path, schemes.fp8())
    edit_quantization(tmp_path, weight_block_size=None)
    assert_matches(case)
