"""Speculation through a GPU's graphs, where tokens and hidden states stay on the device."""

import pytest

import qcompile
import qrun
from qrun._request import Request, Sampling
from support import heads
from support.marks import slow
from support.speculation import acceptance, eager, replies


@slow
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_a_trained_head_is_right_and_wrong_guesses_are_rolled_back(cache, drivers, tmp_path):
    path = qcompile.compile(heads.trained(tmp_path / "model").path, target="sm90", output=tmp_path / "out")
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "kv_cache_dtype": cache}
    with qrun.load(path, "cuda", speculate="mtp", **options) as engine:
        (tokens,), _ = replies(engine, [Request(heads.toy_text(50), 30)])
        assert tokens == heads.toy_text(80)[50:] and acceptance(engine)[0] > 18

        # A bias that the head knows nothing of makes it wrong, and leaves no near-ties.
        barred = heads.LETTERS[::3]
        sampling = Sampling(bias=((heads.LETTERS[1], 2.5), *((token, -100.0) for token in barred)))
        prompts = [heads.toy_text(8, first) for first in heads.LETTERS[2:4]]
        for text, reply in zip(
            prompts, replies(eager(engine), [Request(p, 20, sampling) for p in prompts])[0], strict=True
        ):
            for token in reply:
                text.append(heads.LETTERS[1] if (usual := heads.following(*text[-2:])) in barred else usual)
                assert token == text[-1]
        assert acceptance(engine)[1] > 10
    assert all(driver.replays for driver in drivers)
