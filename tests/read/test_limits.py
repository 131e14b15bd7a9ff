"""Zero and absurd sizes are refused before any memory is asked for."""

import json
import os
import shutil
import struct
import subprocess
import sys

import pytest

from support import checkpoints, schemes
from support.editing import edit_json, edit_quantization

CAP = 1 << 30
LOAD_EACH = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP}))
from qcompile import CompileError, _checkpoint
for path in sys.argv[1:]:
    try:
        print(_checkpoint.load(path).name, "loads")
    except CompileError as error:
        print(str(error).replace(path, "").replace("\\n", " "))
"""


def many_lists(name):
    def damage(folder):
        text = b'{"a":[' + b"[]," * 20_000_000 + b"[]]}"  # parsing it would take over 1 GB
        (folder / name).write_bytes(words(len(text)) + text if name == "model.safetensors" else text)

    return damage


def header(change):
    def damage(folder):
        data = (folder / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        entries = json.loads(data[8:end])
        entries["model.embed_tokens.weight"] |= change
        text = json.dumps(entries).encode()
        (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data[end:])

    return damage


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def write(name, content, size=0):
    def damage(folder):
        (folder / name).write_bytes(content)
        os.truncate(folder / name, max(size, len(content)))

    return damage


def gguf(*fields, size=0):
    def damage(folder):
        (folder / "config.json").unlink()
        write("a.gguf", b"GGUF\3\0\0\0" + b"".join(fields), size)(folder)

    return damage


def huge_token_id(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["far"] = 2**32 - 2
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def words(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


KEY = words(0, 1, 1) + b"k"  # no tensors, and one key
TENSOR = words(1, 0, 1) + b"t\2\0\0\0"  # one matrix, and no keys
CASES = [
    (lambda folder: None, "loads"),
    (header({"shape": [1 << 39, 1 << 39]}), "embed_tokens"),
    (header({"shape": [0, 1 << 39], "data_offsets": [0, 0]}), "sides from 1 to 16,777,216"),
    (header({"shape": [1 << 24, 1 << 24], "data_offsets": [1 << 30, (1 << 30) + (1 << 49)]}), "cut short"),
    (write("model.safetensors", words(1 << 33) + b"{", 1 << 34), "100 MB"),
    (many_lists("model.safetensors"), "JSON values"),
    (many_lists("config.json"), "JSON values"),
    (write("config.json", b"{", 1 << 34), "128 MB"),
    (write("chat_template.jinja", b"{{ 1 }}" * 1_000_000), "template"),
    (huge_token_id, "4,294,967,294"),
    (config(hidden_size=0), "hidden_size"),
    (config(vocab_size=1 << 40), "vocab_size"),
    (config(num_hidden_layers=1 << 20), "1024"),
    (config(head_dim=1 << 24), "q_proj"),
    (config(num_attention_heads=1 << 24), "q_proj"),
    (config(max_position_embeddings=0), "max_position_embeddings"),
    (config(max_position_embeddings=1 << 40), "max_position_embeddings"),
    (gguf(words(1 << 40, 0)), "tensors"),
    (gguf(words(0, 1 << 40)), "metadata keys"),
    (gguf(words(0, 1, 1 << 33), size=1 << 34), "256 MB"),
    (gguf(KEY, struct.pack("<IIQ", 9, 8, 1 << 30), size=1 << 34), "array items"),
    (gguf(TENSOR, words(0, 32), bytes(12)), "[32, 0]"),
    (gguf(TENSOR, words(1 << 40, 1 << 40), bytes(12)), "cut short"),
]


def load_each(folders):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run([sys.executable, "-c", LOAD_EACH, *folders], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-2000:]
    return done.stdout.splitlines()


def test_sizes_under_a_cap_on_memory(tmp_path):
    original = checkpoints.safetensors(tmp_path / "original", num_hidden_layers=1).path
    folders = [shutil.copytree(original, tmp_path / str(number)) for number in range(len(CASES))]
    for folder, (damage, _) in zip(folders, CASES, strict=True):
        damage(folder)
    for line, (_, word) in zip(load_each(folders), CASES, strict=True):
        assert word in line
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("size", [0, 1 << 24, 1 << 40])
def test_block_sizes_under_a_cap_on_memory(tmp_path, size):
    schemes.quantized(tmp_path, schemes.fp8((32, 32)))
    edit_quantization(tmp_path, weight_block_size=[size, size])
    assert "loads" not in load_each([tmp_path])[0]
