"""Write a random model as safetensors or GGUF. The libraries for those would want each tensor whole in memory."""

import json
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qcompile._threads import thread_pool
from random_model import SAMPLING, RandomModel, RandomTensor

SHARD_BYTES = 500_000_000
CHUNK_BYTES = 1 << 22
GGUF_FILE = "model.gguf"
GGUF_ALIGNMENT = 32
GGUF_TYPES = {"F32": 0, "Q4_0": 2, "Q4_K": 12, "Q6_K": 14}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.([qkv])_proj": r"attn_\1",
    r"mlp.(\w+)_proj": r"ffn_\1",
}

Placed = tuple[Path, int, RandomTensor]  # a tensor's file and offset


def write(model: RandomModel, folder: Path, hollow: bool = False) -> None:
    """`hollow` files have holes in place of their tensors, and take almost no disk."""
    placed = _start_gguf(model, folder / GGUF_FILE) if model.format.gguf else _start_safetensors(model, folder)
    if hollow:  # GPTQ's groups and zero points decide its encoding, so a dry run reads them
        gptq = any(tensor.name.endswith(".g_idx") for tensor in model.tensors)
        placed = [each for each in placed if gptq and each[2].name.endswith((".g_idx", ".qzeros"))]
    # Threads take turns among the files, since writes to one file wait for each other.
    placed.sort(key=lambda each: each[1])
    with thread_pool() as pool:
        list(pool.map(lambda each: _fill(*each), placed))


def _fill(path: Path, start: int, tensor: RandomTensor) -> None:
    rows = tensor.rows()
    step = max(CHUNK_BYTES // rows.shape[1], 1)
    buffer = np.empty((min(step, len(rows)), rows.shape[1]), np.uint8)
    with path.open("r+b") as file:
        file.seek(start)
        for top in range(0, len(rows), step):
            chunk = buffer[: len(rows) - top]
            chunk[:] = rows[top : top + step]
            file.write(chunk.data)


def _create(path: Path, header: bytes, size: int) -> None:
    path.write_bytes(header)
    os.truncate(path, len(header) + size)


def _start_safetensors(model: RandomModel, folder: Path) -> list[Placed]:
    shards: list[list[RandomTensor]] = []
    filled = SHARD_BYTES
    for tensor in model.tensors:
        if filled + tensor.size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.size
    placed = []
    for number, shard in enumerate(shards, 1):
        path, starts = folder / f"model-{number:05}-of-{len(shards):05}.safetensors", _offsets(shard, 1)
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        for index, tensor in enumerate(shard):
            header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": starts[index:][:2]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        _create(path, struct.pack("<Q", len(text)) + text, starts[-1])
        placed += [(path, 8 + len(text) + start, tensor) for start, tensor in zip(starts, shard, strict=False)]
    places = {tensor.name: path.name for path, _, tensor in placed}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(model.config, indent=1))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **SAMPLING}))
    (folder / "tokenizer.json").write_text(model.tokenizer(), encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return placed


def _offsets(tensors: Sequence[RandomTensor], alignment: int) -> list[int]:
    """Where each tensor starts, and where the last ends."""
    sizes = [tensor.size + -tensor.size % alignment for tensor in tensors]
    return [0, *np.cumsum(sizes).tolist()]


def _start_gguf(model: RandomModel, path: Path) -> list[Placed]:
    metadata, tensors = _gguf_metadata(model), model.tensors + _rope_divisors(model)
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_encoded(key), struct.pack("<I", _type_id(value)), _encoded(value)]
    starts = _offsets(tensors, GGUF_ALIGNMENT)
    for tensor, start in zip(tensors, starts, strict=False):
        name, rank = tensor.name, len(tensor.shape)
        for usual, stored in GGUF_NAMES.items():
            name = re.sub(usual, stored, name)
        parts += [
            _encoded(name),
            struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], GGUF_TYPES[tensor.dtype], start),
        ]
    header = b"".join(parts)
    header += bytes(-len(header) % GGUF_ALIGNMENT)
    _create(path, header, starts[-1])
    return [(path, len(header) + start, tensor) for start, tensor in zip(starts, tensors, strict=False)]


def _gguf_metadata(model: RandomModel) -> dict[str, Any]:
    config, words = model.config, model.words()
    return {
        "general.architecture": "llama",
        "general.name": model.name,
        "llama.context_length": config["max_position_embeddings"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.key_length": model.head_size,
        "llama.attention.value_length": model.head_size,
        "llama.attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "llama.rope.freq_base": float(_rope(model)["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "llama-bpe",
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.token_type": [3] + [1] * (len(words) - 1),  # a control token, then normal ones
        "tokenizer.ggml.merges": ["w 0"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
    }


def _rope(model: RandomModel) -> dict[str, Any]:
    scaling = model.config.get("rope_scaling") or model.config.get("rope_parameters") or {}
    return {"rope_theta": model.config.get("rope_theta", 10000), **scaling}


def _rope_divisors(model: RandomModel) -> list[RandomTensor]:
    """GGUF holds Llama 3's rope scaling as a divisor for each frequency."""
    rope = _rope(model)
    if rope.get("rope_type") != "llama3":
        return []
    frequencies = rope["rope_theta"] ** -np.linspace(0, 1, model.head_size // 2, endpoint=False)
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    return [RandomTensor("rope_freqs.weight", "F32", kept.shape, lambda rng, count: (1 / kept).astype("<f4"), (0, 0))]


def _type_id(value: Any) -> int:
    return {int: 4, float: 6, str: 8, list: 9}[type(value)]


def _encoded(value: Any) -> bytes:
    if isinstance(value, list):
        kind = 5 if isinstance(value[0], int) else _type_id(value[0])  # llama.cpp wants token types signed
        return struct.pack("<IQ", kind, len(value)) + b"".join(map(_encoded, value))
    if isinstance(value, str):
        return struct.pack("<Q", len(text := value.encode())) + text
    return struct.pack("<I" if isinstance(value, int) else "<f", value)
