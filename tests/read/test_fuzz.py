"""Seeded damage to every kind of file ends in a model that can be packed, or in a short CompileError."""

import json
import math
import os
import struct

import numpy as np
import pytest

from qcompile._checkpoint import load
from qcompile._containers import gguf_file
from qcompile._containers.safetensors import ITEM_BYTES
from qcompile._containers.tensor import File
from qcompile._errors import CompileError
from qcompile_kernels.cuda.layout import Layout
from support import checkpoints, schemes
from support.editing import edit_json, matrices
from support.sentencepieces import LLAMA, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ROUNDS = int(os.environ.get("QCOMPILE_FUZZ_ROUNDS", "100"))
ODDITIES = [None, True, 0, -1, 1, 2, 3, 8, 16, 48, 2.5, 1e-40, 2**24, 2**32 - 2, 10**30, 10**400, float("inf")]
ODDITIES += ["", "x", "\0", "\ud800", "re:(", "group", "yarn", [], [[]], [0, 0], [1, "a"], {}, {"a": {}}]
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "truncate": True}
SCHEMES = {
    "gptq": schemes.gptq(version=1),
    "gptq-3-act-order": schemes.gptq(3, shuffled=True),
    "gptq-unindexed": schemes.gptq(8, sym=True, indexed=False, dynamic={"+:.*up_proj": {"group_size": 32}}),
    "awq": schemes.awq(),
    "nf4": schemes.bnb(),
    "bnb-int8": schemes.bnb_int8(),
    "ct-int4": schemes.ct_int(sym=False, shuffled=True),
    "ct-int8": schemes.ct_int(8, packed=False),
    "ct-fp8": schemes.ct_fp8("block"),
    "ct-mxfp8": schemes.ct_mxfp8(),
    "ct-mxfp4": schemes.ct_mxfp4(),
    "ct-nvfp4": schemes.ct_nvfp4(),
    "modelopt-nvfp4": schemes.modelopt(),
    "modelopt-fp8": schemes.modelopt("FP8"),
    "quark": schemes.quark(),
    "fp8": schemes.fp8((32, 32)),
    "mlx": schemes.mlx(),
    "mlx-mxfp4": schemes.mlx(group=32, mode="mxfp4"),
}


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def accepts(path, **options):
    try:
        for matrix in matrices(load(path, **options).graph).values():
            block, layout = matrix.read(0, matrix.rows), Layout(matrix.encoding)
            assert block.codes.shape == (matrix.rows, matrix.columns)
            assert matrix.order is None or sorted(matrix.order) == list(range(matrix.columns))
            if matrix.encoding.quantized:
                assert block.codes.max() < 1 << matrix.encoding.bits
                assert layout.pack(block).nbytes == layout.size(matrix.rows, matrix.columns)
    except CompileError as error:
        assert len(str(error)) < 2000
        return False
    return True


def fuzz(path, file, mutate, rounds=ROUNDS):
    """The share of mutations that are refused."""
    assert accepts(path)
    original, rng, refused = file.read_bytes(), np.random.default_rng(0), 0
    for _ in range(rounds):
        file.write_bytes(mutate(original, rng))
        refused += not accepts(path)
    file.write_bytes(original)
    return refused / rounds


def mutate_bytes(places):
    def mutate(original, rng):
        data = bytearray(original)
        for place in rng.choice(places, rng.integers(1, 3)):
            data[place] = rng.choice([0, 1, 2, 8, 9, 255, *b"0189", rng.integers(256)])
        return data

    return mutate


def mutate_json(original, rng, within=None):
    root = json.loads(original)
    node = root[within] if within else root
    while True:
        key = pick(rng, list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            node[key] = pick(rng, ODDITIES)
            return json.dumps(root).encode()
        node = node[key]


def mutate_header(original, rng):
    end = 8 + int.from_bytes(original[:8], "little")
    header = mutate_json(original[8:end], rng)
    return struct.pack("<Q", len(header)) + header + original[end:]


def mutate_part(original, rng):
    """A sound file in which one part of one projection, or of all, has another shape, type or content."""
    end = 8 + int.from_bytes(original[:8], "little")
    header, data = json.loads(original[8:end]), bytearray(original[end:])
    module, _, part = pick(rng, [name for name in header if "_proj." in name]).partition("_proj.")
    ending = f"{module if rng.random() < 0.5 else ''}_proj.{part}"
    change, dtype, factor = rng.integers(6), pick(rng, list(ITEM_BYTES)), pick(rng, [0, 0.25, 0.5, 1.5, 2, 3])
    axis, fill = rng.integers(2), pick(rng, [0, 1, 0x7F, 0x80, 0xFF])
    for name in [name for name in header if name.endswith(ending)]:
        entry, (start, stop) = header[name], header[name]["data_offsets"]
        shape = entry["shape"]
        if change == 0:
            del header[name]
        elif change == 1:
            data[start:stop] = bytes([fill]) * (stop - start)
        elif change == 2:
            data[rng.integers(start, stop)] = rng.integers(256)
        else:
            if change == 3:
                entry["dtype"] = dtype
            elif change == 4 and shape:
                shape[axis % len(shape)] = int(shape[axis % len(shape)] * factor)
            else:
                entry["shape"] = pick(rng, [[], shape[::-1], [1, *shape], [math.prod(shape)]])
            size = math.prod(entry["shape"]) * ITEM_BYTES[entry["dtype"]]
            entry["data_offsets"] = [len(data), len(data) + size]
            data += np.resize(np.frombuffer(bytes(data[start:stop]), np.uint8), size).tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize("name", SCHEMES)
def test_schemes(tmp_path, name):
    scheme = SCHEMES[name]
    schemes.quantized(tmp_path, scheme, hidden_size=64, intermediate_size=128)
    assert fuzz(tmp_path, tmp_path / "model.safetensors", mutate_part, ROUNDS // 2) > 0.3
    config = tmp_path / "config.json"
    assert fuzz(tmp_path, config, lambda text, rng: mutate_json(text, rng, scheme.key), ROUNDS // 4) > 0


def test_safetensors_headers(tmp_path):
    checkpoints.gptq(tmp_path, num_hidden_layers=1, sym=False)
    file = tmp_path / "model.safetensors"
    end = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    assert fuzz(tmp_path, file, mutate_bytes(np.arange(end)), 2 * ROUNDS) > 0.5
    assert fuzz(tmp_path, file, mutate_header, 2 * ROUNDS) > 0.5


def test_an_index(tmp_path):
    checkpoints.safetensors(tmp_path, num_hidden_layers=1, shard_size="200KB")
    assert 0 < fuzz(tmp_path, tmp_path / "model.safetensors.index.json", mutate_json) < 1


def test_gguf_headers(tmp_path):
    gguf = pytest.importorskip("gguf")
    path = checkpoints.gguf(tmp_path, num_hidden_layers=1, rope_parameters=checkpoints.LLAMA3_ROPE).path
    end = gguf.GGUFReader(path).data_offset
    places = [*range(900), *range(900, end, 10), *range(end - 1400, end)]  # mostly keys and tensors, not tokens
    assert 0.3 < fuzz(path, path, mutate_bytes(places), 4 * ROUNDS) < 1


def test_gguf_types(tmp_path):
    """A tensor that claims any type has room for it here, so its bytes reach that type's reader."""
    pytest.importorskip("gguf")
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 2, "head_dim": 2}
    path = checkpoints.gguf(tmp_path, types="F32", tie_word_embeddings=True, **sizes).path
    tensors = [tensor for tensor in gguf_file.read_file(File(path))[1] if len(tensor.shape) == 2]

    def mutate(original, rng):
        tensor, data = pick(rng, tensors), bytearray(original)
        struct.pack_into("<I", data, data.index(tensor.name.encode()) + len(tensor.name) + 20, rng.integers(46))
        fill = rng.integers(pick(rng, [1, 64, 256]), size=tensor.size, dtype=np.uint8)
        data[tensor.start : tensor.start + tensor.size] = (fill ^ pick(rng, [0, 0, 255])).tobytes()
        return data

    assert 0.3 < fuzz(path, path, mutate, 2 * ROUNDS) < 0.9


@pytest.mark.parametrize("name", ["config", "tokenizer", "tokenizer_config", "generation_config"])
def test_json(tmp_path, name):
    checkpoints.gptq(tmp_path, "qwen3", num_hidden_layers=1, rope_parameters=checkpoints.LLAMA3_ROPE)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[1, 2], temperature=0.5, top_k=5, do_sample=True)
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=True, added_tokens_decoder={"273": {"content": "<x>"}})
    assert 0 < fuzz(tmp_path, tmp_path / f"{name}.json", mutate_json) < 1


def test_wrappers_and_overrides(tmp_path):
    checkpoints.gptq(tmp_path, "qwen2", num_hidden_layers=1)
    text = {"num_hidden_layers": 1, "num_attention_heads": 4, "rope_parameters": YARN, "model_type": "qwen2_vl_text"}
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    config = {"model_type": "qwen2_vl", "text_config": text, "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    assert 0 < fuzz(tmp_path, tmp_path / "config.json", mutate_json, 2 * ROUNDS) < 1
    overrides = {"rope_scaling": YARN, "text_config": {"max_position_embeddings": 99}, "model_type": "qwen2"}
    overrides, rng = json.dumps(overrides | {"quantization_config": {"sym": True}}), np.random.default_rng(0)
    assert 0 < sum(accepts(tmp_path, hf_overrides=mutate_json(overrides, rng).decode()) for _ in range(ROUNDS)) < ROUNDS


def test_older_tokenizers(tmp_path):
    checkpoints.safetensors(tmp_path, "qwen2", num_hidden_layers=1, vocab_size=400)
    (tmp_path / "tokenizer.json").unlink()
    checkpoints.tokenizer().model.save(str(tmp_path))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    edit_json(tmp_path / "added_tokens.json", **{"<a>": checkpoints.BOS})
    for name in ("vocab.json", "added_tokens.json", "tokenizer_config.json"):
        assert fuzz(tmp_path, tmp_path / name, mutate_json, ROUNDS // 2) > 0
    (tmp_path / "added_tokens.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", "tokenizer_class")
    train(tmp_path, **LLAMA)
    file = tmp_path / "tokenizer.model"
    assert 0 < fuzz(tmp_path, file, mutate_bytes(np.arange(file.stat().st_size))) < 1
