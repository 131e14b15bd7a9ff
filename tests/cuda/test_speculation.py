"""Speculation through a GPU's graphs, where tokens and hidden states stay on the device."""

from itertools import takewhile
from operator import eq

import pytest

import qcompile
import qrun
from qrun._request import Request, Sampling
from support import families, heads
from support.marks import slow
from support.serving import MARGIN
from support.speculation import acceptance, eager, replies


@slow
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_a_trained_head_is_right_and_wrong_guesses_are_rolled_back(cache, drivers, tmp_path):
    case = heads.trained(tmp_path / "model")
    path = qcompile.compile(case.path, target="sm90", output=tmp_path / "out")
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "kv_cache_dtype": cache}
    with qrun.load(path, "cuda", speculate="mtp", **options) as engine:
        (tokens,), _ = replies(engine, [Request(heads.toy_text(50), 30)])
        assert tokens == heads.toy_text(80)[50:] and acceptance(engine)[0] > 18

        # The head knows nothing of a bias, and so is often wrong.
        barred, prompts = list(heads.LETTERS[::3]), [heads.toy_text(8, first) for first in heads.LETTERS[2:4]]
        sampling = Sampling(bias=tuple((token, -100.0) for token in barred))
        tokens, _ = replies(eager(engine), [Request(prompt, 20, sampling) for prompt in prompts])
        for prompt, reply in zip(prompts, tokens, strict=True):
            logits = case.oracle(prompt + reply)[len(prompt) - 1 : -1]
            logits[:, barred] -= 100
            assert (logits.max(axis=1) - logits[range(len(reply)), reply]).max() < MARGIN
        assert acceptance(engine)[1] > 10
    assert all(driver.replays for driver in drivers)


@slow
@pytest.mark.parametrize(
    ("family", "source"),
    [
        ("mistral", "ngram"),
        ("qwen3_moe", "ngram"),
        ("gemma3_text", "ngram"),
        ("qwen3_next", "ngram"),
        ("qwen3_next", "mtp"),
        ("deepseek_v3", "mtp"),
    ],
)
def test_a_greedy_reply_parts_from_the_plain_one_only_at_a_tie(family, source, drivers, tmp_path):
    save = heads.random_head if source == "mtp" else families.saved
    case = save(tmp_path / "model", family, tie_word_embeddings=False)  # or it repeats one token, and no guess is wrong
    path = qcompile.compile(case.path, target="sm90", output=tmp_path / "out", tune="off")
    few = Sampling(bias=tuple((token, 30.0) for token in (64, 65, 66)))  # so that replies repeat in part
    prompts = [[64 + token % 3 for token in case.tokens[:length]] for length in (9, 14, 26)]
    requests, options = [Request(prompt, 40, few) for prompt in prompts], {"max_num_seqs": 4}
    with qrun.load(path, "cuda", **options) as engine:
        plain, _ = replies(engine, requests)
    with qrun.load(path, "cuda", speculate=source, **options) as engine:
        guessed = replies(eager(engine), requests)[0] + [replies(engine, [request])[0][0] for request in requests]
        right, wrong = acceptance(engine)
    assert wrong > 20 and (right > 20 or source == "mtp")  # a random head is seldom right

    equal = 0
    for prompt, want, got in zip(prompts * 2, plain * 2, guessed, strict=True):
        same = len(list(takewhile(bool, map(eq, want, got))))
        if want != got:
            logits = case.oracle(prompt + want[:same])[-1]
            assert abs(logits[want[same]] - logits[got[same]]) < MARGIN
        equal += same
    assert equal > 120  # or ties came too early to show anything
