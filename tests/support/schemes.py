"""Checkpoints in each safetensors scheme: random codes, packed bit by bit, with their values from the formulas.

    case = quantized(tmp_path, awq(group=32), intermediate_size=208)
    case = quantized(tmp_path, ct_nvfp4(), own={"k_proj": ct_mxfp8(), "v_proj": None})

A scheme has the config's settings, and `write(rng, rows, columns)`, which gives a module's tensors and its weights.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from support import checkpoints
from support.encodings import E2M1

NF4 = [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0]
NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)]


@dataclass
class Scheme:
    settings: dict
    write: Callable
    key: str = "quantization_config"


def quantized(folder, scheme, own=None, architecture="llama", dtype="bfloat16", seed=0, **config):
    """Every projection in `scheme`. `own` gives the scheme, or None, of the modules whose names end so."""
    folder, rng, tensors = Path(folder), np.random.default_rng(seed), {}
    folder.mkdir(parents=True, exist_ok=True)
    model = checkpoints.random_model(architecture, seed, dtype, **{"num_hidden_layers": 1} | config)
    for name, parameter in model.named_parameters():
        module, _, part = name.rpartition(".")
        usual = scheme if module.endswith("_proj") else None
        chosen = next((chosen for end, chosen in (own or {}).items() if module.endswith(end)), usual)
        if part != "weight" or not chosen:
            tensors[name] = parameter.to(getattr(torch, dtype)).clone()
            continue
        stored, weights = chosen.write(rng, *parameter.shape)
        tensors |= {f"{module}.{part}": torch.as_tensor(array).contiguous() for part, array in stored.items()}
        parameter.copy_(torch.from_numpy(weights))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    described = json.loads(model.config.to_json_string()) | {"dtype": dtype, scheme.key: scheme.settings}
    (folder / "config.json").write_text(json.dumps(described))
    checkpoints._write_text(folder, architecture)
    return checkpoints.Case(folder, model)


def stream(fields, bits, word="<i4"):
    """Along the last axis, lowest bit first, with zeros to fill the last word."""
    each_bit = np.unpackbits(np.ascontiguousarray(fields, np.uint8)[..., None], -1, bits, "little")
    each_bit = each_bit.reshape(len(fields), -1)
    filled = np.pad(each_bit, ((0, 0), (0, -each_bit.shape[1] % (8 * np.dtype(word).itemsize))))
    return np.packbits(filled, 1, "little").view(word)


def scales(rng, shape, size, dtype=torch.bfloat16):
    stored = torch.tensor(np.asarray(rng.uniform(0.5, 1.5, shape) * size)).float().to(dtype)
    return stored, stored.float().double().numpy()


def exponents(rng, shape, size):
    stored = (rng.integers(-1, 2, shape) + round(np.log2(size)) + 127).astype(np.uint8)
    return stored, 2.0 ** (stored.astype(int) - 127)


def e4m3(rng, rows, columns):
    codes = torch.tensor(rng.standard_normal((rows, columns)) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, codes.float().double().numpy()


def members(rng, columns, group, shuffled=False):
    """Each column's group. `shuffled` may be a seed, which gives matrices of one width one order."""
    index = np.arange(columns, dtype=np.int32) // (group if group > 0 else columns)
    if shuffled is False:
        return index
    return (rng if shuffled is True else np.random.default_rng(shuffled)).permutation(index)


def integers(rng, rows, columns, bits, index, sym, dtype):
    codes, shape = rng.integers(2**bits, size=(rows, columns)), (rows, index.max() + 1)
    zeros = np.full(shape, 2 ** (bits - 1)) if sym else rng.integers(1, 2**bits, shape)
    stored, values = scales(rng, shape, rng.choice([-2.5, 2.5], shape) / 2**bits / columns**0.5, dtype)
    return codes, zeros, stored, (codes - zeros[:, index]) * values[:, index]


def gptq(bits=4, group=32, sym=False, version=2, shuffled=False, indexed=True, **settings):
    def write(rng, rows, columns):
        index = members(rng, columns, group, shuffled)
        codes, zeros, stored, weights = integers(rng, rows, columns, bits, index, sym, torch.float16)
        tensors = {"qweight": stream(codes, bits).T, "qzeros": stream(zeros.T - (version == 1), bits)}
        return tensors | {"scales": stored.T} | ({"g_idx": index} if indexed else {}), weights

    stated = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": shuffled is not False}
    return Scheme(stated | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"} | settings, write)


def awq(group=32, sym=False, **settings):
    def interleaved(fields):
        eights = np.pad(fields.T, ((0, 0), (0, -len(fields) % 8))).reshape(fields.shape[1], -1, 8)
        return stream(eights[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(len(eights), -1), 4)

    def write(rng, rows, columns):
        index = members(rng, columns, group)
        codes, zeros, stored, weights = integers(rng, rows, columns, 4, index, sym, torch.float16)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": stored.T}, weights

    return Scheme({"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"} | settings, write)


def bnb(kind="nf4", double=True, block=64, storage=torch.uint8):
    def write(rng, rows, columns):
        table, count = np.float32(NF4 if kind == "nf4" else FP4), rows * columns
        codes, blocks = rng.integers(16, size=count + count % 2), -(-count // block)
        state = {"quant_type": kind, "blocksize": block, "dtype": "bfloat16", "shape": [rows, columns]}
        tensors = {"weight.quant_map": table, "weight.absmax": np.float32(rng.uniform(1, 3, blocks) / columns**0.5)}
        maxima = tensors["weight.absmax"]
        if double:
            levels, small = np.float32(rng.uniform(-1, 1, 256)), rng.integers(256, size=blocks, dtype=np.uint8)
            factors, offset = maxima[::256] / 3, float(maxima.mean())
            maxima = levels[small] * factors.repeat(256)[:blocks] + np.float32(offset)
            state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
            tensors |= {"weight.absmax": small, "weight.nested_absmax": factors, "weight.nested_quant_map": levels}
        tensors["weight"] = torch.tensor(np.uint8(codes[::2] * 16 + codes[1::2])).view(storage)[:, None]
        tensors[f"weight.quant_state.bitsandbytes__{kind}"] = np.uint8(list(json.dumps(state).encode()))
        return tensors, (table[codes[:count]] * maxima.repeat(block)[:count]).reshape(rows, columns)

    return Scheme({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}, write)


def bnb_int8():
    def write(rng, rows, columns):
        codes = rng.integers(-127, 128, (rows, columns), np.int8)
        stored, values = scales(rng, rows, 2 / columns**0.5, torch.float32)
        return {"weight": codes, "SCB": stored, "weight_format": np.array(0, np.uint8)}, codes * values[:, None] / 127

    return Scheme({"quant_method": "bitsandbytes", "load_in_8bit": True}, write)


def ct_settings(layout, targets=("Linear",), **weights):
    groups = {"group_0": {"format": layout, "targets": list(targets), "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


def ct_int(bits=4, group=32, sym=True, shuffled=False, packed=True, packed_zeros=True):
    def write(rng, rows, columns):
        index, middle = members(rng, columns, group, shuffled), 2 ** (bits - 1)
        codes, zeros, stored, weights = integers(rng, rows, columns, bits, index, sym, torch.bfloat16)
        tensors = {"weight_packed": stream(codes, bits), "weight_shape": np.array([rows, columns])}
        tensors = (tensors if packed else {"weight": np.int8(codes - middle)}) | {"weight_scale": stored}
        if not sym:
            in_words = packed and packed_zeros
            tensors["weight_zero_point"] = stream(zeros.T, bits).T if in_words else np.int8(zeros - middle)
        return tensors | ({} if shuffled is False else {"weight_g_idx": index}), weights

    weights = {"num_bits": bits, "type": "int", "symmetric": sym, "actorder": None if shuffled is False else "group"}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return Scheme(ct_settings("pack-quantized" if packed else "int-quantized", **weights), write)


def fp8_writer(block, part="weight_scale", dtype=torch.float32, shape=None):
    """A side of None spans the matrix. `shape` turns the scales' shape into the stored one."""

    def write(rng, rows, columns):
        (codes, levels), height, width = e4m3(rng, rows, columns), block[0] or rows, block[1] or columns
        grid = (-(-rows // height), -(-columns // width))
        stored, values = (
            scales(rng, grid, 0.01 / columns**0.5, dtype) if dtype else exponents(rng, grid, 0.01 / columns**0.5)
        )
        weights = levels * values[np.arange(rows) // height][:, np.arange(columns) // width]
        return {"weight": codes, part: stored.reshape(shape(*grid) if shape else grid)}, weights

    return write


def ct_fp8(strategy="channel", block=(64, 32)):
    sides = {"tensor": (None, None), "channel": (1, None), "block": block}[strategy]
    stated = {"block_structure": list(block)} if strategy == "block" else {}
    write = fp8_writer(sides, dtype=torch.bfloat16, shape=(lambda *_: (1,)) if strategy == "tensor" else None)
    return Scheme(ct_settings("float-quantized", num_bits=8, type="float", strategy=strategy, **stated), write)


def ct_mxfp8():
    return Scheme(ct_settings("mxfp8-quantized", num_bits=8, group_size=32), fp8_writer((1, 32), dtype=None))


def mxfp4_writer(codes_part="weight", scales_part="weight_scale", word="u1"):
    def write(rng, rows, columns):
        codes = rng.integers(16, size=(rows, columns))
        stored, values = exponents(rng, (rows, -(-columns // 32)), 0.3 / columns**0.5)
        weights = E2M1[codes] * values[:, np.arange(columns) // 32]
        return {codes_part: stream(codes, 4, word), scales_part: stored}, weights

    return write


def nvfp4_parts(rng, rows, columns):
    codes = rng.integers(16, size=(rows, columns))
    stored, values = scales(rng, (rows, -(-columns // 16)), 200, torch.float8_e4m3fn)
    factor = np.float32(rng.uniform(1, 2) / 900 / columns**0.5)
    return stream(codes, 4, "u1"), stored, factor, E2M1[codes] * values[:, np.arange(columns) // 16]


def ct_mxfp4():
    return Scheme(ct_settings("mxfp4-pack-quantized", num_bits=4, group_size=32), mxfp4_writer("weight_packed"))


def ct_nvfp4():
    def write(rng, rows, columns):
        packed, stored, factor, weights = nvfp4_parts(rng, rows, columns)
        tensors = {"weight_packed": packed, "weight_scale": stored, "weight_global_scale": np.float32([1 / factor])}
        return tensors, weights / (1 / factor)

    return Scheme(ct_settings("nvfp4-pack-quantized", num_bits=4, group_size=16), write)


def modelopt(algorithm="NVFP4"):
    def nvfp4(rng, rows, columns):
        packed, stored, factor, weights = nvfp4_parts(rng, rows, columns)
        return {"weight": packed, "weight_scale": stored, "weight_scale_2": np.array(factor)}, weights * factor

    writers = {
        "NVFP4": nvfp4,
        "FP8": fp8_writer((None, None), shape=lambda *_: ()),
        "FP8_PER_CHANNEL_PER_TOKEN": fp8_writer((1, None), shape=lambda rows, _: (rows,)),
        "FP8_PB_WO": fp8_writer((128, 128), shape=lambda down, across: (down, 1, across, 1)),
        "MXFP8": fp8_writer((1, 32), dtype=None),
        "W4A8_MXFP4_FP8": mxfp4_writer(),
    }
    return Scheme({"quant_method": "modelopt", "quant_algo": algorithm}, writers[algorithm])


def quark(dtype="fp4"):
    settings = {"global_quant_config": {"weight": {"dtype": dtype}}, "export": {"pack_method": "reorder"}}
    write = mxfp4_writer() if dtype == "fp4" else fp8_writer((1, None), shape=lambda rows, _: (rows,))
    return Scheme({"quant_method": "quark"} | settings, write)


def fp8(block=(128, 128)):
    return Scheme({"quant_method": "fp8", "weight_block_size": list(block)}, fp8_writer(block, "weight_scale_inv"))


def mlx(bits=4, group=64, mode="affine", **settings):
    def affine(rng, rows, columns):
        codes, index, shape = rng.integers(2**bits, size=(rows, columns)), members(rng, columns, group), (rows, -1)
        size = rng.choice([-3, 3], rows * columns // group).reshape(shape) / columns**0.5
        stored, values = scales(rng, size.shape, size / 2**bits)
        biases, offsets = scales(rng, size.shape, -size / 2)
        weights = codes * values[:, index] + offsets[:, index]
        return {"weight": stream(codes, bits, "<u4"), "scales": stored, "biases": biases}, weights

    def mxfp8(rng, rows, columns):
        tensors, weights = fp8_writer((1, 32), "scales", None)(rng, rows, columns)
        return tensors | {"weight": tensors["weight"].view(torch.uint32)}, weights

    def nvfp4(rng, rows, columns):
        codes = rng.integers(16, size=(rows, columns))
        stored, values = scales(rng, (rows, columns // 16), 0.03, torch.float8_e4m3fn)
        tensors = {"weight": stream(codes, 4, "<u4"), "scales": stored.view(torch.uint8)}
        return tensors, E2M1[codes] * values.repeat(16, 1)

    writers = {"affine": affine, "mxfp4": mxfp4_writer("weight", "scales", "<u4"), "mxfp8": mxfp8, "nvfp4": nvfp4}
    return Scheme({"bits": bits, "group_size": group, "mode": mode} | settings, writers[mode], "quantization")
