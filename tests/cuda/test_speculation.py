"""Speculation through a GPU's graphs, where tokens and hidden states stay on the device."""

import pytest

import qcompile
import qrun
from qrun._request import Request, Sampling
from support import heads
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
