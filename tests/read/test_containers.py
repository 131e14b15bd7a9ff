"""Finding a model's files, and refusing damaged ones."""

import json
import os
import shutil
import struct
import subprocess
import sys

import pytest

from qcompile._checkpoint import load
from qcompile._containers import gguf_file
from qcompile._containers.tensor import File
from qcompile._errors import CompileError
from support import checkpoints
from support.editing import assert_matches, assert_refused, edit_json, matrices

INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@pytest.fixture
def sharded(tmp_path):
    return checkpoints.safetensors(tmp_path / "my modèle [v1]", shard_size="200KB")


def shards(case):
    return sorted(case.path.glob("*.safetensors"))


def test_any_file_of_a_folder_names_the_model(sharded, monkeypatch):
    monkeypatch.chdir(sharded.path)
    for path in (".", "config.json", INDEX, shards(sharded)[1], f"{sharded.path}/"):
        checkpoint = assert_matches(sharded, path)
        assert checkpoint.name == "my modèle [v1]"
        assert checkpoint.source["files"] == {shard.name: shard.stat().st_size for shard in shards(sharded)}
        assert "/" not in json.dumps(checkpoint.source)


def test_shards_without_an_index(sharded):
    (sharded.path / INDEX).unlink()
    assert_matches(sharded)
    (last := shards(sharded)[-1]).unlink()
    assert_refused(sharded.path, last.name, "missing")


def test_the_index_excludes_other_files(sharded):
    (sharded.path / "consolidated.safetensors").write_bytes(b"not ours")
    assert_matches(sharded)


def test_choosing_among_weight_files(tmp_path):
    cases = [checkpoints.safetensors(tmp_path / str(seed), seed=seed) for seed in (0, 1)]
    for case, name in zip(cases, "ab", strict=True):
        (case.path / "model.safetensors").rename(tmp_path / "0" / f"{name}.safetensors")
    assert_refused(tmp_path / "0", "a.safetensors, b.safetensors")
    assert_matches(cases[1], tmp_path / "0" / "b.safetensors")


def test_a_snapshot_of_links(sharded, tmp_path):
    snapshot = tmp_path / "models--org--Tiny-1B" / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(sharded.path.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert assert_matches(sharded, snapshot / "config.json").name == "Tiny-1B"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_saved_on_windows(sharded, encoding):
    (sharded.path / "chat_template.jinja").write_text("é\n{{ messages }}\n", encoding="utf-8")
    before = load(sharded.path)
    for file in [*sharded.path.glob("*.json"), sharded.path / "chat_template.jinja"]:
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    after = assert_matches(sharded)
    assert (after.tokenizer, after.text) == (before.tokenizer, before.text)


def test_any_shard_of_a_gguf_names_the_model(tmp_path, gguf):
    case = checkpoints.gguf(tmp_path, "qwen2", shards=3)
    files = sorted(tmp_path.iterdir())
    (tmp_path / "mmproj-f16.gguf").touch()
    for path in (*files, tmp_path):
        assert assert_matches(case, path).name == "tiny"
    files[1].rename(tmp_path / "renamed.gguf")
    assert_refused(files[0], files[1].name, "missing")
    assert_refused(tmp_path / "renamed.gguf", "shard 2 of 3")
    assert_refused(tmp_path, "several", "renamed.gguf")
    shutil.copy(files[2], files[1])
    assert_refused(files[0], "shard 3 of 3")


def test_gguf_with_no_extension_and_its_own_alignment(tmp_path, gguf):
    case = checkpoints.gguf(tmp_path, edit=lambda writer: writer.add_custom_alignment(4096))
    assert_matches(case, case.path.rename(tmp_path / "sha256-0123"))


def test_gguf_header_against_gguf_py(tmp_path, gguf):
    def edit(writer):
        for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
            getattr(writer, f"add_{kind}")(f"test.{kind}", 7 if kind[0] == "u" else -7)
        writer.add_array("test.long", ["é" * (length % 50) + "x" for length in range(4000)])

    path = checkpoints.gguf(tmp_path, edit=edit).path
    (metadata, tensors), reader = gguf_file.read_file(File(path)), gguf.GGUFReader(path)
    assert metadata.values == {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    assert [(t.name, t.dtype, t.shape, t.start, t.size) for t in tensors] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in reader.tensors
    ]
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        assert gguf_file.TYPES.get(kind.value) in (None, (kind.name, *sizes))


def test_loading_imports_nothing_heavy(sharded):
    code = "import sys; from qcompile._checkpoint import load; load(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, sharded.path], check=True, capture_output=True, text=True)
    assert not {"torch", "transformers", "gguf", "huggingface_hub"} & set(loaded.stdout.split())


def test_paths_that_are_no_model(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "dangling.gguf").symlink_to(tmp_path / "gone")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "emtpy", "does not exist", f"Did you mean {tmp_path / 'empty'}?")
    assert_refused(tmp_path / "empty", "holds no model")
    assert_refused(tmp_path / "empty", "--revision", revision="main")
    assert_refused(tmp_path / "notes.txt", "not a GGUF file")
    assert_refused(tmp_path / "dangling.gguf", "link")
    assert_refused(tmp_path / "pipe", "not a regular file")
    assert_refused("models/absent.gguf", "does not exist", "Pass a model folder")
    assert_refused(tmp_path / ("x" * 300), "does not exist")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["config.json", "pytorch_model.bin"], ["pickle", "pytorch_model.bin", "safetensors"]),
        (["config.json"], ["no safetensors"]),
        (["model.safetensors"], ["no config.json"]),
        (["adapter_config.json", "adapter_model.safetensors"], ["LoRA", "Merge"]),
        (["model.onnx"], ["ONNX"]),
    ],
)
def test_folders_that_are_no_model(tmp_path, names, words):
    for name in names:
        (tmp_path / name).write_text("{}")
    assert_refused(tmp_path, *words)


@pytest.mark.parametrize(
    ("name", "damage", "word"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data[:100], "cut short"),
        ("model.safetensors", lambda data: b"", "cut short"),
        ("model.safetensors", lambda data: LFS_POINTER, "git lfs pull"),
        ("model.safetensors", lambda data: b"<html>Sign in</html>", "safetensors header"),
        ("model.safetensors", lambda data: struct.pack("<Q", 1 << 60) + data[8:], "100 MB"),
        ("model.safetensors", lambda data: data.replace(b'"dtype"', b'"dtipe"', 1), "not valid"),
        ("model.safetensors", lambda data: data.replace(b"[320,128]", b"[920,128]", 1), "[920, 128]"),
        ("model.safetensors", lambda data: data.replace(b"[81920,163840]", b"[81918,163838]", 1), "overlaps"),
        ("tokenizer.json", lambda data: LFS_POINTER, "git lfs pull"),
        ("tokenizer.json", lambda data: data[:500], "no valid tokenizer"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b'{"a": "\xff"}', "UTF-8"),
        ("tiny.gguf", lambda data: data[:-1], "cut short"),
        ("tiny.gguf", lambda data: data[:1000], "cut short"),
        ("tiny.gguf", lambda data: LFS_POINTER, "git lfs pull"),
        ("tiny.gguf", lambda data: b"ggjt" + data[4:], "signature"),
        ("tiny.gguf", lambda data: data[:4] + struct.pack("<I", 1) + data[8:], "version 1"),
        ("tiny.gguf", lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        ("tiny.gguf", lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "limit"),
        ("tiny.gguf", lambda data: data[:24] + struct.pack("<Q", 1 << 60) + data[32:], "damaged"),
        ("tiny.gguf", lambda data: data.replace(b"blk.1.attn_q", b"blk.0.attn_q"), "two tensors"),
    ],
)
def test_damaged_files(tmp_path, name, damage, word):
    if name == "tiny.gguf":
        pytest.importorskip("gguf")
    (checkpoints.gguf if name == "tiny.gguf" else checkpoints.safetensors)(tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    assert_refused(tmp_path, name, word)


@pytest.mark.parametrize("target", ["../elsewhere.safetensors", "a/../../elsewhere.safetensors", "/elsewhere"])
def test_an_index_that_points_outside(sharded, target):
    edit_json(sharded.path / INDEX, weight_map={"lm_head.weight": target})
    assert_refused(sharded.path, INDEX, "outside")


def test_a_missing_shard(sharded):
    (second := shards(sharded)[1]).unlink()
    assert_refused(sharded.path, second.name, "missing")


@pytest.mark.parametrize("write", [checkpoints.safetensors, checkpoints.gptq])
def test_a_file_cut_during_the_build(tmp_path, write):
    matrix = matrices(load(write(tmp_path).path).graph)["model.layers.1.mlp.up_proj"]
    matrix.read(0, 8)
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(CompileError, match="shorter"):
        matrix.read(0, matrix.rows)
