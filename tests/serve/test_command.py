import json
import os
import shutil
import subprocess

import pytest

from qrun import _compiled
from support.serving import QRUN, Server, qrun

GREEDY = ("--max-tokens", 12, "--temperature", 0)


def stdout_bytes(*arguments, typed=b""):
    """Bytes, because a random model writes carriage returns, which text mode would change."""
    return subprocess.run([*QRUN, *map(str, arguments)], input=typed, capture_output=True, check=True).stdout


def test_prompt_prints_the_reply_alone(artifact, engine):
    chat = engine.generate([{"role": "user", "content": "hello"}], 12, 0)
    assert stdout_bytes(artifact, "--prompt", "hello", *GREEDY).decode() == chat + "\n"
    raw = engine.generate("hello", 12, 0)
    assert stdout_bytes(artifact, "--prompt", "hello", "--raw", *GREEDY).decode() == raw + "\n"


def test_chat_remembers_until_it_is_cleared(artifact, engine):
    def answer(*turns):
        roles = ("user", "assistant")
        return engine.generate([{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)], 12, 0)

    want = [answer("one"), answer("one", answer("one"), "two"), answer("two"), ""]
    typed = "one\r\n\ntwo\n/clear\ntwo\n".encode("utf-8-sig")
    assert stdout_bytes(artifact, "--chat", *GREEDY, typed=typed).decode() == "\n".join(want)


def test_chat_refuses_a_line_that_is_not_utf_8(artifact):
    result = qrun(artifact, "--chat", *GREEDY, input="caf\udce9\n", errors="surrogateescape")
    assert (result.returncode, result.stdout) == (1, "") and "not valid Unicode near" in result.stderr


def test_closed_standard_streams(artifact):
    closing = ("sh", "-c", 'exec "$@" <&- >&-', "sh", *QRUN)
    assert subprocess.run([*closing, artifact, "--chat"]).returncode == 0
    with Server(artifact, "--threads", 1, command=closing) as server:
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 200


def test_an_unset_shell_variable_does_not_open_the_server(tmp_path):
    """Both are refused before a port is taken or the artifact is looked for."""
    assert "--host is empty" in qrun(tmp_path, "--port", 0, "--host", "").stderr
    assert "QRUN_API_KEY is empty" in qrun(tmp_path, "--port", 0, env=os.environ | {"QRUN_API_KEY": ""}).stderr


def test_info(artifact, case):
    facts = json.loads(qrun(artifact, "--info", "--json").stdout)
    assert (facts["name"], facts["context"], list(facts["targets"])) == ("tiny", 512, ["cpu"])
    in_matrices = sum(weight.size for weight in case.weights.values() if weight.ndim == 2)
    assert f"{in_matrices:,} parameters" in qrun(artifact, "--info").stdout


def test_check_finds_a_changed_weight(artifact, tmp_path):
    assert "Self-test: passed" in qrun(artifact, "--check").stdout
    copy = shutil.copytree(artifact, tmp_path / "copy")
    weights = next(copy.rglob("*.safetensors"))
    content = bytearray(weights.read_bytes())
    content[-1] ^= 1
    weights.write_bytes(content)
    result = qrun(copy, "--check")
    assert result.returncode == 1 and weights.name in result.stderr


@pytest.mark.parametrize("mode", [("--port", 0), ("--prompt", "hello")])
def test_wrong_weights_are_never_served(artifact, tmp_path, mode):
    copy = shutil.copytree(artifact, tmp_path / "copy")
    weights = next(copy.rglob("*.safetensors"))
    content = weights.read_bytes()
    weights.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    result = qrun(copy, *mode)
    assert (result.returncode, result.stdout) == (1, "") and result.stderr.startswith("qrun: The self-test failed")


def test_bench_fits_its_default_to_the_model_and_takes_a_shape(artifact):
    figures = json.loads(qrun(artifact, "--bench", "--json", "--threads", 1).stdout)
    assert (figures["context"], figures["new_tokens"], figures["sequences"]) == (384, 127, 1)
    assert figures["decode_tokens_per_second"] * figures["decode_step_seconds"] == pytest.approx(1)
    shape = ("--bench-context", 100, "--max-tokens", 8, "--bench-sequences", 9, "--max-num-batched-tokens", 32)
    assert "9 x 100 prompt tokens, 8 new" in qrun(artifact, "--bench", *shape, "--threads", 1).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--prompt", "a", "--chat"), "cannot be combined"),
        (("--raw",), "It is for --prompt"),
        (("--info", "--port", 1), "It is for serving"),
        (("--check", "--device", "cuda"), "cannot run on a GPU"),
        (("--check", "--max-num-seqs", 0), "--max-num-seqs must be"),
        (("--check", "--gpu-memory-utilization", 90), "--gpu-memory-utilization must be"),
        (("--port", 0, "--max-model-len", 9999), "Use 512 or less"),
        (("--port", 0, "--api-key", ""), "--api-key is empty"),
        (("--port", 0, "--served-model-name", ""), "--served-model-name is empty"),
        (("--port", 0, "--allowed-origins", "localhost:3000"), "--allowed-origins takes"),
        (("--port", 0, "--allowed-media-domains", "https://a.example"), "takes hosts such as"),
        (("--prompt", "a", "--image", "a.png"), "a.png is an image, but tiny is text-only"),
        (("--speculative-config", '{"method": "qwen3_next_mtp"}'), "Use --speculate mtp"),
        (("--info", "--no-enable-prefix-caching"), "--no-enable-prefix-caching has no effect"),
        (("--check", "--kv-cache-memory-bytes", "much"), "is not a size"),
        (("--prompt", "a b " * 600), "maximum context length is 512 tokens"),
        (("--prompt", "\udcff"), "not valid Unicode"),
        (("--bench", "--bench-context", 512), "Lower --bench-context"),
    ],
)
def test_bad_input_gets_a_few_lines(artifact, flags, message):
    result = qrun(artifact, *flags)
    assert result.returncode != 0 and result.stdout == ""
    assert message in result.stderr and len(result.stderr.splitlines()) < 6


def test_a_path_that_holds_nothing_is_not_sent_to_the_compiler(artifact, tmp_path):
    assert qrun("~no-such-user", "--info").stderr.startswith("qrun: ~no-such-user does not exist")
    for part in ("manifest.json", "weights"):
        assert qrun(artifact / part, "--info").stderr.startswith(f"qrun: {artifact / part} is not an artifact")
    (tmp_path / "artifacts").mkdir()
    assert "does not exist" in qrun("artifacts/typo", "--info", cwd=tmp_path).stderr
    assert "is not an artifact" in qrun("artifacts", "--info", cwd=tmp_path).stderr


def test_a_model_without_a_template_asks_for_raw(without_template):
    for mode in (("--prompt", "hello"), ("--chat",)):
        result = qrun(without_template, *mode)
        assert result.returncode == 1 and "no chat template" in result.stderr and "--raw" in result.stderr


def test_a_checkpoint_is_compiled_once(case, engine):
    first, second = (qrun(case.path, "--device", "cpu", "--check") for _ in range(2))
    assert "Compiling" in first.stderr and second.stderr == ""
    assert first.stdout.startswith("Files: all") and "passed" in second.stdout


def test_a_cached_artifact_is_rebuilt_when_it_could_be_stale(case, artifact, tmp_path, monkeypatch):
    builds, compiler_file = [], tmp_path / "compiler.py"
    model = shutil.copytree(case.path, tmp_path / "model")
    compiler_file.write_text("one")
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_compiled, "_compiler_files", lambda: [compiler_file])
    monkeypatch.setattr(
        _compiled, "_compile", lambda flags: builds.append(shutil.copytree(artifact, flags[-1], dirs_exist_ok=True))
    )

    def rebuilds(source=model):
        before = len(builds)
        _compiled.compile_into_cache(source, "cpu")
        return len(builds) > before

    assert rebuilds() and not rebuilds()
    weights = model / "model.safetensors"
    before = weights.stat()
    weights.write_bytes(weights.read_bytes()[::-1])
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rebuilds() and not rebuilds()
    (model / "chat_template.jinja").write_text("new")
    assert rebuilds()
    compiler_file.write_text("another")
    assert rebuilds()
    os.remove(f"{builds[-1]}/report.json")
    assert rebuilds()
    (gguf := tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert rebuilds(gguf) and not rebuilds(gguf)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"GGUF")
    assert rebuilds(gguf) and not rebuilds(gguf)
    for commit, wanted in (("a", True), ("a", False), (None, False), ("b", True)):
        monkeypatch.setattr(_compiled, "_hub_commit", lambda _, commit=commit: commit)
        assert rebuilds("org/name") == wanted
