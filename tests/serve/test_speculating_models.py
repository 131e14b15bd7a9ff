"""Speculation on the real CPU kernels, which give the same bits in a step of any size."""

import re
import urllib.request

import numpy as np
import pytest

import qcompile
import qrun
from qrun import RunError
from qrun._request import Request, Sampling
from support import families, heads
from support.marks import slow
from support.serving import Server
from support.serving import qrun as command
from support.speculation import acceptance, eager, replies, varied_requests

pytestmark = pytest.mark.usefixtures("one_instruction_set")


@pytest.fixture(scope="module")
def toy_case(tmp_path_factory):
    return heads.trained(tmp_path_factory.mktemp("toy") / "model")


@pytest.fixture
def toy(toy_case):
    path = toy_case.path.with_name("artifact")
    return path if path.exists() else qcompile.compile(toy_case.path, target="cpu", output=path)


def assert_guesses_change_nothing(path, source):
    requests = varied_requests(40)
    with qrun.load(path, threads=1) as plain:
        want = replies(plain, requests)
    with qrun.load(path, threads=1, speculate=source) as engine:
        assert replies(eager(engine), requests) == want
        for index, request in enumerate(requests):  # alone, and from the prefix cache
            assert replies(engine, [request]) == ([want[0][index]], [want[1][index]])
        right, wrong = acceptance(engine)
    assert wrong > 20 and (right > 20 or source == "mtp")  # a random head is seldom right


def test_lookup_changes_no_reply_of_a_dense_model(artifact):
    assert_guesses_change_nothing(artifact, "ngram")


@pytest.mark.parametrize("source", ["ngram", "mtp"])
def test_guesses_change_no_reply_of_a_hybrid_model(toy, source):
    assert_guesses_change_nothing(toy, source)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "deepseek_v3" else slow) for name in heads.FAMILIES]
)
def test_guesses_change_no_reply_of_a_family_with_a_head(family, tmp_path):
    path = qcompile.compile(heads.random_head(tmp_path / "model", family).path, target="cpu", output=tmp_path / "out")
    for source in ("ngram", "mtp"):
        assert_guesses_change_nothing(path, source)


@slow
@pytest.mark.parametrize("family", families.FAMILIES)
def test_lookup_changes_no_reply_of_any_family(family, tmp_path):
    path = qcompile.compile(families.saved(tmp_path / "model", family).path, target="cpu", output=tmp_path / "out")
    assert_guesses_change_nothing(path, "ngram")


@pytest.mark.parametrize(
    ("build", "options"),
    [
        ({}, {}),
        ({}, {"kv_cache_dtype": "fp8", "max_num_seqs": 1, "enable_prefix_caching": False}),
        pytest.param({"tp": 2}, {}, marks=slow),
        pytest.param({"tp": 2, "pp": 2}, {}, marks=slow),
    ],
)
def test_a_trained_head_is_nearly_always_right(toy_case, toy, build, options, tmp_path):
    path = qcompile.compile(toy_case.path, target="cpu", output=tmp_path / "out", **build) if build else toy
    with qrun.load(path, threads=1, speculate="mtp", max_num_batched_tokens=16, **options) as engine:
        (tokens,), _ = replies(engine, [Request(heads.toy_text(40), 200)])
        right, wrong = acceptance(engine)
    assert tokens == heads.toy_text(240)[40:]
    assert right > 140 and wrong < 0.05 * right


def test_sampling_keeps_the_distribution_that_transformers_gives(toy_case, toy):
    """Tokens are counted by their distance from the guess, which is where a wrong rule of acceptance would show."""
    prompt, letters = heads.toy_text(8), len(heads.LETTERS)
    with qrun.load(toy, threads=1, speculate="mtp", max_num_seqs=2) as engine:
        tokens, _ = replies(eager(engine), [Request(prompt, 200, Sampling(1.0, seed=seed)) for seed in range(30)])
        right, wrong = acceptance(engine)
    assert min(right, wrong) > 2000
    texts = np.array([prompt + each for each in tokens])
    logits = np.stack([toy_case.oracle(text.tolist()) for text in texts])[:, len(prompt) - 1 : -1].astype(np.float64)
    ids = np.arange(logits.shape[-1])
    classes = np.where(np.isin(ids, heads.LETTERS), (ids - logits.argmax(-1, keepdims=True)) % letters, letters)
    seen = np.bincount(np.take_along_axis(classes, np.array(tokens)[..., None], -1).ravel(), minlength=letters + 1)

    def chi_square(temperature):
        odds = np.exp((logits - logits.max(-1, keepdims=True)) / temperature)
        expected = np.bincount(classes.ravel(), (odds / odds.sum(-1, keepdims=True)).ravel())
        return (np.square(seen - expected) / expected).sum()

    # 40.8 is the 0.1% point for 17 degrees of freedom. The test can tell a temperature that is 7% off.
    assert chi_square(1) < 40.8 < min(chi_square(0.93), chi_square(1.07))


def test_the_server_streams_guessed_tokens_and_counts_them(toy):
    with qrun.load(toy, threads=1) as engine:
        prompt = heads.toy_text(8)
        want = engine.generate(prompt, 60, 0)
    asked = {"prompt": prompt, "max_tokens": 60, "temperature": 0, "logprobs": 1}
    with Server(toy, "--threads", 1, "--speculate", "mtp") as server:
        (choice,) = server.ask("/v1/completions", asked)[1]["choices"]
        assert choice["text"] == want and choice["logprobs"]["tokens"] == list(want)
        assert len(set(choice["logprobs"]["token_logprobs"])) > 50
        text = urllib.request.urlopen(f"http://127.0.0.1:{server.port}/metrics").read().decode()
        (cut,) = server.ask("/v1/completions", asked | {"stop": want[21:24]})[1]["choices"]
    assert cut["text"] == want[:21]
    counts = {
        name: float(count) for name, count in re.findall(r"^vllm:spec_decode_num_(\w+)_total\S* (\S+)", text, re.M)
    }
    assert counts["accepted_tokens"] == counts["draft_tokens"] > 60 / 2
    assert counts["draft_tokens"] / 3 <= counts["drafts"] < 60 - counts["accepted_tokens"]


def test_a_stop_string_among_guessed_tokens_ends_the_reply(toy):
    with qrun.load(toy, threads=1, speculate="mtp") as engine:
        whole = engine.generate(heads.toy_text(8), 30, 0)
        for at in range(10, 14):
            assert engine.generate(heads.toy_text(8), 30, 0, stop=whole[at : at + 2]) == whole[:at]


def test_the_head_is_not_loaded_unless_it_is_asked_for(toy):
    layers = {}
    for source in ("off", "mtp"):
        with qrun.load(toy, threads=1, speculate=source) as engine:
            layers[source] = len(engine._runner.device._plan.caches["kv"].page_bytes)
    assert layers["mtp"] == layers["off"] + 1


def test_a_model_with_no_head_is_refused_at_start(artifact):
    result = command(artifact, "--speculate", "mtp", "--port", 0)
    assert result.returncode == 1 and "needs a multi-token head" in result.stderr and "Traceback" not in result.stderr
    with pytest.raises(RunError, match="--speculate must be off or ngram or mtp, not 'eagle'"):
        qrun.load(artifact, speculate="eagle")
