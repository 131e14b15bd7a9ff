"""The flags that people bring from other engines, and what qrun says to a build flag."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import qcompile
import qrun
from qcompile import _cli, _pipeline
from qrun import _build_flags, _compiled
from qrun._artifact import MANIFEST, Artifact, sealed
from support import checkpoints, serving
from support.editing import edit_json
from support.hub import COMMIT

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}


def suggested(*arguments, **options):
    done = serving.qrun(*arguments, **options)
    assert (done.returncode, done.stdout) == (1, "")
    message, *commands = done.stderr.splitlines()
    return message, [shlex.split(command) for command in commands]


def test_spellings_of_dtype():
    for wanted, spellings in (("f16", ["half", "float16", "FP16", torch.float16]), ("bf16", ["bfloat16", "bf16"])):
        assert {_pipeline.Options.parse("cpu", dtype=spelling).dtype for spelling in spellings} == {wanted}


def test_the_commands_that_qrun_suggests_work_and_equal_the_keywords(tmp_path):
    model = checkpoints.gptq(tmp_path / "my modèle").path
    wanted = checkpoints.gptq(tmp_path / "wanted", rope_parameters=YARN | {"rope_theta": 1000.0})
    (model / "tokenizer.json").unlink()
    keywords = {"dtype": "half", "tokenizer": wanted.path, "chat_template": "{{ messages[0]['content'] }} $HOME"}
    keywords |= {"quantization": "gptq"}
    flags = [word for name, value in keywords.items() for word in (f"--{name}", value)]
    flags += ["--hf-overrides", json.dumps({"rope_scaling": YARN}), "--trust-remote-code"]
    message, (build, run) = suggested(model, *flags, "--device", "cpu", "--check", cwd=tmp_path)
    assert "--dtype and --tokenizer" in message and not (tmp_path / "artifacts").exists()
    built, checked = (
        subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True, text=True, check=True)
        for command in (build, run)
    )
    assert "passed" in checked.stdout
    for flag in ("--trust-remote-code", "--quantization"):
        assert sum(line.startswith(f"Note: {flag} has no effect") for line in built.stderr.splitlines()) == 1

    keywords |= {"hf_overrides": {"rope_scaling": YARN}, "trust_remote_code": True}
    artifact = Artifact(qcompile.compile(model, target="cpu", output=tmp_path / "again", **keywords))
    assert artifact.read(MANIFEST) == (tmp_path / run[1] / MANIFEST).read_bytes()
    assert str(tmp_path).encode() not in artifact.read(MANIFEST)
    assert artifact.context == 1024
    with qrun.load(artifact.path) as engine:
        assert np.median(checkpoints.relative_errors(engine.logits(wanted.tokens), wanted.logits)) < 0.03
    assert artifact.text_settings().chat_templates == {"default": keywords["chat_template"]}

    message, (build, _) = suggested(artifact.path, "--dtype", "bf16")
    assert "MODEL and TOKENIZER and CHAT_TEMPLATE" in message
    assert build[build.index("--dtype") + 1] == "bf16" and json.dumps({"rope_scaling": YARN}) in build


def test_an_artifact_from_the_hub_names_its_own_source(artifact):
    source = {"repository": "org/name", "quant": "Q4_0", "revision": COMMIT, "flags": {"ptx": True}}
    edit_json(artifact / MANIFEST, **sealed(Artifact(artifact).manifest | {"source": source}))
    _, (build, run) = suggested(artifact, "--target", "h100", "--api-key", "secret", "--port", 9)
    assert build.pop() == "--ptx"
    assert build == ["qcompile", "org/name:Q4_0", "--target", "h100", "--output", str(artifact), "--revision", COMMIT]
    assert run == ["qrun", str(artifact), "--api-key", "KEY", "--port", "9"]


def test_qrun_knows_every_flag_of_the_compiler():
    flags = {option.name for option in _cli.main.params} - {"model", "version", "as_json", "max_model_len"}
    assert flags == {*_build_flags.VALUED, *_build_flags.SWITCHES}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-model-len", "100"], "or for qrun"),
        (["--hf-overrides", "{}", "--hf-overrides", "{}"], "more than once"),
    ],
)
def test_flags_that_would_do_nothing(tiny, flags, message):
    result = CliRunner().invoke(_cli.main, [str(tiny.path), *flags])
    assert result.exit_code == 2 and message in result.output


def test_the_compile_cache_watches_all_that_a_model_comes_from(tiny, pristine, tmp_path, monkeypatch):
    builds, model = [], shutil.copytree(tiny.path, tmp_path / "model")
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_compiled, "_compiler_files", list)
    monkeypatch.setattr(
        _compiled, "_compile", lambda flags: builds.append(shutil.copytree(pristine, flags[-1], dirs_exist_ok=True))
    )

    def rebuilds(source):
        before = len(builds)
        _compiled.compile_into_cache(source, "cpu")
        return len(builds) > before

    assert rebuilds(model) and not rebuilds(model)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/default.jinja").write_text("{{ 1 }}")
    assert rebuilds(model)
    blob = model / "sha256-01"
    blob.write_bytes(b"GGUF")
    assert rebuilds(blob)
    os.remove(model / "config.json")
    assert not rebuilds(blob)
    entry = tmp_path / "models--org--name"
    (entry / "refs").mkdir(parents=True)
    for commit in ("a", "bb"):
        (entry / "refs/main").write_text(commit)
        assert rebuilds(entry)
