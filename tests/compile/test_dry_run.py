"""--dry-run predicts what a build makes, reads next to nothing, and writes nothing."""

import json
import os
import tempfile

import pytest
import torch
from click.testing import CliRunner

from qcompile import _cli
from qcompile._containers.tensor import File
from qrun._artifact import Artifact
from support import checkpoints
from support.editing import edit_tensors
from support.hub import TOKEN, in_place_of_the_hub, serving


def command(*arguments):
    return CliRunner().invoke(_cli.main, [*map(str, arguments), "--dry-run"], catch_exceptions=False)


def survey(model, *flags, target="cpu"):
    result = command(model, "--json", "--target", target, *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assert_same(remote, local):
    """But for what it says that it did not fetch."""
    for tensor in local["tensors"].values():
        if any(stored.endswith("g_idx") for stored in tensor["stored_as"]):
            assert "not fetched" in remote["notes"][-1]
            tensor["act_order"] = None
    assert remote | {"notes": [note for note in remote["notes"] if "not fetched" not in note]} == local


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with in_place_of_the_hub(tmp_path, monkeypatch) as server:
        yield server


def test_it_predicts_the_report_and_writes_nothing(tiny, pristine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "cache"))
    facts, report = survey(tiny.path, target="cpu,sm90"), Artifact(pristine).report()
    assert not list(tmp_path.iterdir())
    for key in ("name", "context", "parameters", "encodings", "ignored_tensors"):
        assert facts[key] == report[key]
    for key in ("weight_bytes", "cache_bytes_per_token", "kernels"):
        assert facts["targets"]["cpu"][key] == report["targets"]["cpu"][key]
    down = facts["tensors"]["model.layers.1.mlp.down_proj"]
    assert (down["shape"], down["format"], down["encoding"]) == ([128, 192], "gptq", "int4_g64_f16")
    assert down["source_bytes"] == 128 * 192 // 2 + 3 * 128 * 2 + 3 * 128 // 2 + 192 * 4
    assert facts["tensors"]["lm_head"]["format"] == "F16"
    assert facts["targets"]["sm90"]["padding"]["model.layers.1.mlp.down_proj"]["padded"] == [128, 256]


def test_memory_at_a_context(tiny):
    short, whole = (survey(tiny.path, *flags)["targets"]["cpu"]["memory"] for flags in (["--max-model-len", 256], []))
    per_token = 2 * 2 * 2 * 32 * 2  # layers, keys and values, heads, head size, bytes
    assert (short["cache_bytes"], whole["cache_bytes"]) == (256 * per_token, 512 * per_token)
    assert whole["total_bytes"] - short["total_bytes"] == 256 * per_token
    assert "Use 512 or less" in command(tiny.path, "--max-model-len", 513).output


def test_the_text(tmp_path):
    checkpoints.safetensors(tmp_path, num_hidden_layers=4, intermediate_size=321)
    edit_tensors(tmp_path, {"model.layers.2.mlp.up_proj.weight": torch.Tensor.half, "mtp.fc.weight": torch.ones(1)})
    lines = [" ".join(line.split()) for line in command(tmp_path, "--target", "sm90").stdout.splitlines()]
    assert "model.layers.{0-1,3}.mlp.up_proj 321 x 128 BF16 bf16" in lines
    assert "model.layers.2.mlp.up_proj 321 x 128 F16 f16" in lines
    assert "model.layers.{0-3}.mlp.down_proj 128 x 321 to 128 x 384" in lines
    assert any(line.startswith("mtp.fc.weight drafts") for line in lines)


def test_a_local_model_is_hardly_read(tmp_path, monkeypatch):
    case = checkpoints.safetensors(tmp_path, tie_word_embeddings=True)
    edit_tensors(tmp_path, {"lm_head.weight": torch.from_numpy(case.weights["lm_head.weight"]).bfloat16()})
    sizes, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, start, size: sizes.append(size) or read(file, start, size))
    assert list(survey(tmp_path)["ignored_tensors"]) == ["lm_head.weight"]
    assert 0 < sum(sizes) < 0.02 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("writer", "options"),
    [("safetensors", {"shard_size": "1MB"}), ("gptq", {}), ("gptq", {"sym": False}), ("gguf", {"types": "Q8_0"})],
)
def test_a_hub_model_is_read_by_ranges(hub, tmp_path, writer, options):
    if writer == "gguf":
        pytest.importorskip("gguf")
    case = getattr(checkpoints, writer)(hub.root / "org/tiny", "qwen2", vocab_size=320, hidden_size=512, **options)
    assert_same(survey("org/tiny"), survey(case.path))
    weights = [path for path in (hub.root / "org/tiny").iterdir() if path.suffix in (".safetensors", ".gguf")]
    assert 0 < sum(hub.sent[path.name] for path in weights) < 0.05 * sum(path.stat().st_size for path in weights)
    assert sorted(os.listdir(tmp_path)) == ["hub", "temporary"] and not os.listdir(tmp_path / "temporary")


def test_an_onnx_model_on_the_hub(hub):
    pytest.importorskip("onnx")
    from support.onnx_models import export

    case = export(hub.root / "org/tiny", hidden_size=512, max_position_embeddings=64)
    assert_same(survey("org/tiny"), survey(case.path))
    assert 0 < hub.sent["model.onnx.data"] < 0.05 * (case.path / "model.onnx.data").stat().st_size


def test_a_widened_format_is_reported(shared):
    pytest.importorskip("gguf")
    folder = shared / "checkpoints/formats/gguf-iquants-llama"
    model = folder / json.loads((folder / "case.json").read_text())["entry"]
    ratios = {each["format"]: each["packed_ratio"]["sm90"] for each in survey(model, target="sm90")["formats"]}
    assert ratios["IQ1_S"] == 144 / 50  # the bytes of 256 weights at 4.5 bits, and as stored


def test_the_token_reaches_the_hub_and_not_its_storage(hub, monkeypatch):
    case = checkpoints.safetensors(hub.root / "org/gated")
    assert "is gated" in command("org/gated").output
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert_same(survey("org/gated"), survey(case.path))
    with serving(hub.root, is_storage=True) as storage:
        hub.storage = storage.url
        assert_same(survey("org/gated"), survey(case.path))
    assert storage.sent["model.safetensors"] and not storage.saw_token


def test_faults_of_a_hub_model(hub):
    file = checkpoints.safetensors(hub.root / "org/tiny").path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    output = command("org/tiny").output
    assert "model.safetensors is cut short" in output and "temporary" not in output
    hub.ranges = False
    assert "only whole files" in command("org/tiny").output
