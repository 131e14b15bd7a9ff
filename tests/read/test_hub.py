"""Hugging Face ids, through the real client, against a stand-in for the Hub on the loopback interface."""

import pytest

from qcompile._checkpoint import load
from qcompile._errors import CompileError
from support import checkpoints
from support.editing import assert_matches, assert_refused, edit_json, outcome
from support.hub import COMMIT, TOKEN, in_place_of_the_hub

constants = pytest.importorskip("huggingface_hub.constants")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with in_place_of_the_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_only_the_needed_files_are_fetched(hub, shard_size):
    case = checkpoints.safetensors(hub.root / "org/tiny", shard_size=shard_size)
    needed = {path.name for path in case.path.iterdir()}
    (case.path / "original").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "original/config.json", "tiny.gguf", "model.py"):
        (case.path / name).write_text("unwanted")
    checkpoint = assert_matches(case, "org/tiny")
    assert hub.fetched == needed
    assert (checkpoint.name, checkpoint.source["repository"], checkpoint.source["revision"]) == (
        "tiny",
        "org/tiny",
        COMMIT,
    )


def test_revision(hub):
    checkpoints.safetensors(hub.root / "org/tiny")
    load("org/tiny", revision="v2")
    assert "v2" in hub.revisions and "main" not in hub.revisions
    assert_refused("org/tiny", "no revision 'v3'", revision="v3")


def test_choosing_a_gguf(hub):
    pytest.importorskip("gguf")
    folder = hub.root / "org/tiny-GGUF"
    case = checkpoints.gguf(folder / "Q8_0", types="Q8_0", shards=2)
    (folder / "mmproj-F16.gguf").touch()
    assert_matches(case, "org/tiny-GGUF")  # the only model there
    checkpoints.gguf(folder, types="F16").path.rename(folder / "tiny.f16.gguf")
    for name in ("tiny-BF16.gguf", "tiny-Q8_0_L.gguf"):
        (folder / name).touch()
    assert_matches(case, "org/tiny-GGUF:q8_0")
    assert hub.fetched == {"Q8_0/tiny-00001-of-00002.gguf", "Q8_0/tiny-00002-of-00002.gguf"}
    assert load("org/tiny-GGUF:F16").name == "tiny.f16"
    assert_refused("org/tiny-GGUF", "several", "tiny-BF16.gguf", ":Q4_0")
    assert_refused("org/tiny-GGUF:Q2_K", "no GGUF model for Q2_K", "tiny.f16.gguf")


@pytest.mark.parametrize("change", [{"model_type": "novel"}, {"quantization_config": {"quant_method": "novel"}}])
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, change):
    edit_json(checkpoints.safetensors(hub.root / "org/tiny").path / "config.json", **change)
    assert_refused("org/tiny", "novel", "not supported")
    assert "model.safetensors" not in hub.fetched


def test_missing_gated_and_incomplete_repositories(hub):
    checkpoints.safetensors(hub.root / "org/gated")
    assert_refused("org/gated", "is gated", "HF_TOKEN")
    assert_refused("org/absent", "local path", "Hugging Face offers no model")
    shard = min(checkpoints.safetensors(hub.root / "org/cut", shard_size="200KB").path.glob("*.safetensors"))
    shard.unlink()
    assert_refused("org/cut", "lacks", shard.name)


def test_a_mistyped_path_that_looks_like_an_id(hub, tmp_path):
    (tmp_path / "models/tiny-llama").mkdir(parents=True)
    assert_refused("models/tiny-lama", "PATH does not exist as a local path. Did you mean", "tiny-llama?")


def test_without_the_hub_the_cache_answers(hub, monkeypatch):
    case = checkpoints.safetensors(hub.root / "org/tiny")
    online = load("org/tiny")
    hub.down = True
    cached = assert_matches(case, "org/tiny")
    assert cached.source == online.source and "cached copy" in cached.notes[0]
    assert_refused("org/other", "Cannot fetch", "network")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_matches(case, "org/tiny")
    assert_refused("org/other", "HF_HUB_OFFLINE")


@pytest.mark.parametrize(("name", "words"), [("gated", ["no token is set", "/org/gated"]), ("private", ["HF_TOKEN"])])
def test_hf_token(hub, monkeypatch, name, words):
    case = checkpoints.safetensors(hub.root / "org" / name)
    with pytest.raises(CompileError) as caught:
        load(f"org/{name}")
    assert all(word in str(caught.value) for word in words)
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert_refused(f"org/{name}", "your token does not open it" if name == "gated" else "private")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert TOKEN not in str(assert_matches(case, f"org/{name}").source)


def test_a_tokenizer_from_the_hub(hub, tmp_path):
    original = checkpoints.safetensors(hub.root / "org/tiny").path
    (original / "vocab.json").write_text("unwanted")
    local = checkpoints.safetensors(tmp_path / "local").path
    for file in local.glob("tokenizer*"):
        file.unlink()
    assert outcome(load(local, tokenizer="org/tiny")) == outcome(load(original))
    assert hub.fetched == {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert_refused(local, "--tokenizer org/absent", "offers no model", tokenizer="org/absent")
    (original / "tokenizer.json").unlink()
    (original / "vocab.json").unlink()
    assert_refused(local, "org/tiny has no tokenizer files", tokenizer="org/tiny")


def test_overrides_are_applied_before_a_model_is_vetted(hub):
    case = checkpoints.safetensors(hub.root / "org/tiny")
    edit_json(case.path / "config.json", model_type="novel", architectures=["NovelForCausalLM"])
    assert load("org/tiny", hf_overrides={"architectures": ["LlamaForCausalLM"]}).graph.architecture == "llama"


def test_an_entry_of_the_cache_is_a_model(hub, tmp_path):
    case = checkpoints.safetensors(hub.root / "org/tiny", shard_size="200KB")
    load("org/tiny")
    assert assert_matches(case, tmp_path / "cache/models--org--tiny").name == "tiny"
