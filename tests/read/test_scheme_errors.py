"""What a scheme's reader cannot read exactly, it refuses by name."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from qcompile import CompileError
from support import schemes
from support.editing import assert_refused, edit_json, edit_quantization, edit_tensors, read_everything

UP = "model.layers.0.mlp.up_proj"
SCHEMES = {
    "gptq": schemes.gptq(shuffled=True),
    "awq": schemes.awq(),
    "nf4": schemes.bnb(),
    "fp4": schemes.bnb("fp4", double=False),
    "bnb8": schemes.bnb_int8(),
    "int": schemes.ct_int(sym=False, shuffled=True),
    "bytes": schemes.ct_int(8, -1, sym=False, packed=False),
    "ct-block": schemes.ct_fp8("block"),
    "mxfp8": schemes.ct_mxfp8(),
    "mxfp4": schemes.ct_mxfp4(),
    "nvfp4": schemes.ct_nvfp4(),
    "modelopt": schemes.modelopt(),
    "modelopt-fp8": schemes.modelopt("FP8"),
    "quark": schemes.quark(),
    "fp8": schemes.fp8((64, 64)),
    "mlx": schemes.mlx(),
    "mlx-mxfp4": schemes.mlx(4, 32, "mxfp4"),
}


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return cache(lambda name: schemes.quantized(tmp_path_factory.mktemp("scheme"), SCHEMES[name]).path)


@pytest.fixture
def copy_of(pristine, tmp_path):
    return lambda name: shutil.copytree(pristine(name), tmp_path, dirs_exist_ok=True)


def with_last(value, raw=False):
    def change(tensor):
        (tensor.view(torch.uint8) if raw else tensor).view(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("scheme", "part", "change", "word"),
    [
        ("gptq", "g_idx", with_last(4), "group 4"),
        ("gptq", "g_idx", with_last(-1), "group -1"),
        ("gptq", "g_idx", lambda index: index.clamp(max=2), "unequal"),
        ("awq", "scales", with_last(torch.inf), "infinite"),
        ("nf4", "weight.nested_absmax", with_last(torch.nan), "NaN"),
        ("nf4", "weight.quant_map", with_last(1e6), "outside"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", with_last(0), "JSON"),
        ("fp4", "weight.absmax", with_last(torch.inf), "infinite"),
        ("bnb8", "weight_format", with_last(2), "tiled"),
        ("int", "weight_g_idx", with_last(99), "group 99"),
        ("int", "weight_scale", with_last(torch.nan), "NaN"),
        ("bytes", "weight", lambda weight: weight.bfloat16(), "save_compressed"),
        ("mxfp8", "weight", with_last(0x7F, raw=True), "NaN weights"),
        ("mxfp8", "weight", with_last(0xFF, raw=True), "NaN weights"),
        ("mxfp4", "weight_scale", with_last(0xFF), "NaN scales"),
        ("mxfp4", "weight_scale", lambda scales: scales[:, :2], "[192, 4]"),
        ("mxfp4", "weight_zero_point", torch.ones(192, 4), "zero point"),
        ("nvfp4", "weight_scale", with_last(0x7F, raw=True), "NaN scales"),
        ("nvfp4", "weight_global_scale", with_last(0), "zero"),
        ("nvfp4", "weight_global_scale", with_last(torch.inf), "infinite"),
        ("modelopt", "weight_scale_2", with_last(torch.nan), "NaN"),
        ("modelopt", "pre_quant_scale", torch.ones(128), "AWQ"),
        ("modelopt-fp8", "weight", lambda weight: weight.view(torch.float8_e5m2), "F8_E5M2"),
        ("awq", "pre_quant_scale", torch.ones(128), "no place"),
        ("quark", "weight_scale", with_last(0xFF), "NaN scales"),
        ("fp8", "weight_scale_inv", lambda scales: scales[:1, :1], "64 x 64"),
        ("fp8", "weight_scale_inv", lambda scales: scales.T, "64 x 64"),
        ("mlx", "biases", with_last(-torch.inf), "infinite"),
        ("mlx-mxfp4", "scales", with_last(0xFF), "NaN scales"),
    ],
)
def test_bad_tensors(copy_of, scheme, part, change, word):
    edit_tensors(folder := copy_of(scheme), {f"{UP}.{part}": change})
    assert_refused(folder, f"{UP}.{part}", word)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_tensor_that_is_missing_or_has_another_shape_or_type(pristine, copy_of, scheme):
    stored = {name: t for name, t in load_file(pristine(scheme) / "model.safetensors").items() if UP in name}
    for name, tensor in stored.items():
        if name.endswith("weight_format"):
            continue  # it is optional, and only its being zero matters
        longer = torch.cat([tensor.reshape(1)] * 2) if tensor.ndim == 0 else torch.cat([tensor, tensor[:1]])
        for change in (None, longer, longer[:0], longer[None, None], torch.ones(tensor.shape, dtype=torch.int16)):
            edit_tensors(folder := copy_of(scheme), {name: change})
            assert_refused(folder, UP)


@pytest.mark.parametrize(
    ("scheme", "settings", "word"),
    [
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter"),
        ("gptq", {"dynamic": {"+:(": {"bits": 8}}}, "not a valid pattern"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:fake"}, "'auto_round:fake'"),
        ("awq", {"version": "GEMV"}, "'gemv'"),
        ("awq", {"version": "marlin"}, "'marlin'"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq'"),
        ("awq", {"quant_method": "hqq"}, "'hqq'"),
        ("int", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        ("int", {"format": "marlin-24"}, "'marlin-24'"),
        ("int", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("int", schemes.ct_int(7).settings, "7-bit"),
        ("int", schemes.ct_int(3).settings, "3-bit"),
        ("ct-block", schemes.ct_fp8("block", (128, 128)).settings, "128 x 128"),
        ("modelopt", {"quant_algo": "W4A16_AWQ"}, "'W4A16_AWQ'"),
        ("modelopt", {"quantized_layers": {UP: {"quant_algo": "NVFP4_SVD"}}}, "'NVFP4_SVD'"),
        ("quark", {"algo_config": [{"name": "quarot"}]}, "rotation"),
        ("quark", {"global_quant_config": {"weight": {"dtype": "uint4"}}}, "'uint4'"),
        ("quark", {"export": {"weight_format": "fake_quantized"}}, "'fake_quantized'"),
        ("fp8", {"fmt": "e5m2"}, "'e5m2'"),
        ("fp8", {"weight_block_size": [0, 64]}, "weight_block_size"),
        ("fp8", {"weight_block_size": None}, "128 x 128"),
    ],
)
def test_settings(copy_of, scheme, settings, word):
    edit_quantization(folder := copy_of(scheme), **settings)
    assert_refused(folder, word)


@pytest.mark.parametrize(("stated", "word"), [({"mode": "mxfp6"}, "'mxfp6'"), ({"bits": 8, "group_size": 32}, "proj")])
def test_mlx_settings(copy_of, stated, word):
    edit_json((folder := copy_of("mlx")) / "config.json", quantization=stated)
    assert_refused(folder, word)


def test_groups_that_the_config_cannot_explain(tmp_path):
    """Two groups in 192 columns are 96 or 128 wide."""
    schemes.quantized(tmp_path, schemes.awq(128, group_size=32))
    assert_refused(tmp_path, "down_proj.scales", "group_size of 32")


@pytest.mark.parametrize("scheme", [name for name, scheme in SCHEMES.items() if scheme.key == "quantization_config"])
def test_settings_of_any_type_end_in_a_model_or_a_clean_error(copy_of, scheme):
    rng, folder = np.random.default_rng(0), copy_of(scheme)
    strays = [None, True, -1, 0, 2**70, 1.5, "x", "re:(", [], [0], ["x"], {}, {"x": 1}, {"x": {"bits": "x"}}]

    def damaged(value):
        if not isinstance(value, dict) or not value or rng.random() < 0.2:
            return strays[rng.integers(len(strays))]
        key = rng.choice(list(value))
        return value | {key: damaged(value[key])}

    for _ in range(15):
        edit_json(folder / "config.json", quantization_config=damaged(SCHEMES[scheme].settings))
        try:
            read_everything(folder)
        except CompileError as error:
            assert len(str(error)) < 1500
