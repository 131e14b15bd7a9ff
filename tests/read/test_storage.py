"""The ways in which checkpoints hold experts, fused projections and latent matrices all give the same model."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from qcompile._checkpoint import load
from qcompile._graph import LatentAttention
from support import checkpoints, schemes
from support.editing import assert_matches, assert_refused, edit_json, edit_tensors, values
from support.families import FAMILIES

PLAIN = None
MXFP4 = schemes.Scheme({"quant_method": "mxfp4"}, schemes.mxfp4_writer("blocks", "scales"))


def write(folder, family, scheme, layout=dict, edit=None, **config):
    """Every projection and expert in `scheme`, with a module for each expert's gate, up and down.

    `layout` then makes the stored tensors from those. `edit` may first cut the model's parameters into others.
    """
    model, rng, tensors = checkpoints.random_model(family, **FAMILIES[family] | config), np.random.default_rng(0), {}
    modules = dict(_modules(model.state_dict(), family == "gpt_oss"))  # views, so writing to them changes the model
    for name, weight in (edit(modules) if edit else modules).items():
        if not scheme or not re.search(r"proj\w*\.weight|embed_q|unembed_out", name):
            tensors[name] = weight
            continue
        stored, exact = scheme.write(rng, weight.numel() // weight.shape[-1], weight.shape[-1])
        weight.copy_(torch.from_numpy(exact).reshape(weight.shape))
        for part, array in stored.items():
            tensor = torch.as_tensor(array)
            tensors[name.removesuffix("weight") + part] = (
                tensor.unflatten(0, weight.shape[:2]) if weight.ndim > 2 else tensor
            )
    stored = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in layout(tensors).items()}
    save_file(stored, folder / "model.safetensors")
    settings = {scheme.key: scheme.settings} if scheme else {}
    (folder / "config.json").write_text(json.dumps(json.loads(model.config.to_json_string()) | settings))
    checkpoints._write_text(folder, family)
    return checkpoints.Case(folder, model)


def _modules(state, gpt_oss):
    for name, tensor in state.items():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)):
            yield name, tensor
            continue
        for index, own in enumerate(tensor):
            own = own.T if gpt_oss and not match[3] else own
            halves = (own[0::2], own[1::2]) if gpt_oss else own.chunk(2)
            parts = {"down": own} if match[2] == "down" else dict(zip(("gate", "up"), halves, strict=True))
            for kind, part in parts.items():
                yield f"{match[1]}.{index}.{kind}_proj.{'bias' if match[3] else 'weight'}", part


def renamed(*changes):
    def layout(tensors):
        for old, new in changes:
            tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
        return tensors

    return layout


def stacked(tensors):
    """Without each expert's number."""
    stacks = defaultdict(list)
    for name, tensor in tensors.items():
        stacks[re.sub(r"experts\.\d+", "experts", name)].append(tensor)
    return {name: torch.stack(group) if ".experts." in name else group[0] for name, group in stacks.items()}


def fused(tensors, alternating=False):
    tensors = stacked(tensors)
    for name in [name for name in tensors if ".experts.gate_proj" in name]:
        halves = [tensors.pop(name), tensors.pop(name.replace("gate_proj", "up_proj"))]
        both = torch.stack(halves, 2).flatten(1, 2) if alternating else torch.cat(halves, 1)
        tensors[name.replace("gate_proj", "gate_up_proj")] = both
    return renamed((r"(experts\.\w+)\.weight", r"\1"), (r"(experts\.\w+)\.", r"\1_"))(tensors)


def gpt_oss_blocks(tensors):
    stored = fused(tensors, alternating=True)
    return {name: tensor.unflatten(2, (-1, 16)) if "blocks" in name else tensor for name, tensor in stored.items()}


def switched(tensors):
    return renamed((r"\.experts\.", ".switch_mlp."))(stacked(tensors))


def mlx_hybrid(tensors):
    """mlx-lm moves the convolution's taps, and adds 1 to every norm but DeltaNet's."""
    tensors = {
        name: tensor + 1 if re.search(r"(?<!attn\.)norm\.w", name) else tensor for name, tensor in tensors.items()
    }
    tensors = {name: tensor.movedim(2, 1) if "conv1d" in name else tensor for name, tensor in tensors.items()}
    return renamed(("^", "language_model."))(switched(tensors))


BLOCK_SPARSE = (r"\.mlp\.", ".block_sparse_moe.")
MIXTRAL = renamed(BLOCK_SPARSE, ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3"))


@pytest.mark.parametrize(
    ("family", "scheme", "layout"),
    [
        ("mixtral", PLAIN, dict),
        ("mixtral", PLAIN, fused),
        ("mixtral", schemes.gptq(shuffled=True), MIXTRAL),
        ("mixtral", schemes.mlx(3, 32), lambda tensors: renamed(BLOCK_SPARSE)(switched(tensors))),
        ("phi3", schemes.gptq(shuffled=True), dict),
        ("phi3", schemes.bnb(), dict),
        ("qwen3_moe", schemes.quark(), dict),
        ("qwen3_moe", schemes.mlx(4, 32, "mxfp4"), switched),
        ("qwen3_moe", schemes.fp8((32, 32)), fused),
        ("qwen3_next", schemes.awq(), dict),
        ("qwen3_next", schemes.mlx(4, 32), mlx_hybrid),
        ("qwen3_5_moe_text", PLAIN, fused),
        ("qwen3_5_moe_text", schemes.ct_nvfp4(), dict),
        ("qwen3_5_moe_text", schemes.mlx(6, 32), mlx_hybrid),
        ("deepseek_v2", schemes.gptq(shuffled=True), dict),
        ("deepseek_v3", schemes.fp8((64, 64)), dict),
        ("gpt_oss", PLAIN, renamed(("router", "gate"))),
        ("gpt_oss", schemes.mlx(4, 32, "mxfp4"), stacked),
    ],
)
def test_layouts(tmp_path, family, scheme, layout):
    assert not assert_matches(write(tmp_path, family, scheme, layout)).ignored


def gpt_oss(folder):
    def experts_only(modules):  # the others are kept from the scheme by their names
        return renamed((r"(attn\.\w)_proj", r"\1_kept"))(modules)

    return write(folder, "gpt_oss", MXFP4, lambda t: renamed(("_kept", "_proj"))(gpt_oss_blocks(t)), experts_only)


def test_gpt_oss_blocks(tmp_path):
    stored = assert_matches(gpt_oss(tmp_path)).stored["model.layers.1.mlp.experts.5.gate_up_proj"]
    assert (stored.format, stored.size) == ("mxfp4", 128 * 128 * 17 // 32)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("down_proj_scales", None, ["scales", "missing"]),
        ("down_proj_bias", None, ["bias", "missing"]),
        ("down_proj_scales", lambda scales: scales[..., :1], ["down_proj_blocks[0]", "[128, 1, 16]"]),
        ("down_proj_scales", lambda scales: torch.full_like(scales, 255), ["down_proj_scales[0]", "NaN"]),
        ("down_proj_blocks", lambda blocks: blocks[:5], ["blocks", "missing"]),
        ("down_proj_blocks", lambda blocks: torch.cat([blocks, blocks]), ["no place", "down_proj_blocks[6]"]),
        ("down_proj_blocks", torch.zeros(1 << 30, 0), ["blocks", "missing"]),
        ("0.down_proj.bias", torch.ones(128), ["down_proj_bias[0]", "both"]),
    ],
)
def test_damaged_stacks(tmp_path, name, change, words):
    gpt_oss(tmp_path)
    edit_tensors(tmp_path, {f"model.layers.0.mlp.experts.{name}": change})
    assert_refused(tmp_path, *words)


def by_head(modules):
    """kv_b_proj as mlx-lm holds it: [heads, rank, plain] and [heads, value, rank]."""
    for name in [name for name in modules if "kv_b_proj" in name]:
        keys, modules[name.replace("kv_b_proj", "unembed_out")] = modules.pop(name).view(4, 80, 64).split([32, 48], 1)
        modules[name.replace("kv_b_proj", "embed_q")] = keys.mT
    return modules


def test_latent_matrices_that_are_already_cut(tmp_path):
    assert_matches(write(tmp_path, "deepseek_v3", schemes.mlx(4, 32), switched, by_head))


def test_any_rows_of_the_latent_matrices(tmp_path):
    case = write(tmp_path, "deepseek_v3", schemes.ct_int(shuffled=True))
    latent = next(step.latent for step in load(tmp_path).graph.operations if isinstance(step, LatentAttention))
    heads = case.weights["model.layers.0.self_attn.kv_b_proj.weight"].reshape(4, 80, 64)
    for matrix, want in ((latent.key_up, heads[:, :32].swapaxes(1, 2)), (latent.value_up, heads[:, 32:])):
        want = want.reshape(matrix.rows, matrix.columns)
        np.testing.assert_array_equal(values(matrix), want)
        for start, stop in ((5, 6), (60, 131), (128, 192)):
            np.testing.assert_array_equal(matrix.read(start, stop).weights(), want[start:stop])


def test_what_converters_work_out_beforehand(tmp_path):
    def converted(tensors):
        tensors = {name: t + 1 if re.search(r"(?<!attn\.)norm\.w", name) else t for name, t in tensors.items()}
        name = "model.layers.0.linear_attn"
        tensors[f"{name}.A"] = -tensors.pop(f"{name}.A_log").exp()
        return tensors | {f"{name}.conv1d.weight": tensors[f"{name}.conv1d.weight"][:, 0]}

    case = write(tmp_path, "qwen3_5_moe_text", PLAIN, converted)
    as_next = {"model_type": "qwen3_next", "rope_parameters": FAMILIES["qwen3_next"]["rope_parameters"]}
    edit_json(tmp_path / "config.json", "architectures", norms_hold_one=True, **as_next)
    assert_matches(case)
