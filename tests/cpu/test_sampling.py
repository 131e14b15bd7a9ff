import numpy as np
import pytest
import torch

from cpu.rig import INSTRUCTION_SETS, feed, lone_step, make_image, open_device, run
from qrun._step import NOT_FINITE, SAMPLING

VOCABULARY, DRAWS = 1001, 8192
PEAKED, TIED, NEGATIVE, EXTREME, NAN, INFINITE, MINUS_INFINITE = range(7)


@pytest.fixture(scope="module")
def logits():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((7, VOCABULARY), np.float32) * 3
    rows[TIED] = np.minimum(np.round(rows[TIED]), 7)
    rows[NEGATIVE] = rows[NEGATIVE] / 3 - 50  # all below the zeros that pad a row
    rows[EXTREME, [5, 700]] = -3e38, 3e38
    rows[NAN, 0], rows[INFINITE, 500], rows[MINUS_INFINITE, -1] = np.nan, np.inf, -np.inf
    return rows


@pytest.fixture(scope="module", params=INSTRUCTION_SETS)
def device(request, logits, tmp_path_factory):
    image = make_image([feed(logits, "logits")], tmp_path_factory.mktemp("sampling"))
    return open_device(image, request.param, tokens=DRAWS, context=DRAWS)


def draw(device, rows, temperature, top_p=1.0, top_k=0, first_seed=0):
    sampling = np.array([(temperature, top_p, top_k, first_seed + i) for i in range(len(rows))], SAMPLING)
    return run(device, lone_step(rows, sampling=sampling))[0]


def probabilities(row, temperature, top_p, top_k):
    """The rule of qrun._step.SAMPLING, word for word."""
    odds = np.exp((row.astype(np.float64) - row.max()) / temperature)
    better = row[None, :] > row[:, None]
    odds *= better.sum(axis=1) < (top_k or len(row))
    kept = (better @ odds < top_p * odds.sum()) | (top_p == 1)
    return odds * kept / (odds * kept).sum()


def test_the_rule_is_that_of_transformers(logits):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    scores = TopPLogitsWarper(0.5)(None, TopKLogitsWarper(5)(None, torch.tensor(logits[[PEAKED]]) / 1.5))
    np.testing.assert_allclose(probabilities(logits[PEAKED], 1.5, 0.5, 5), scores.softmax(1)[0], atol=1e-6)


def test_greedy_takes_the_lowest_id_among_the_best(device, logits):
    assert (logits[TIED] == 7).sum() > 1
    assert draw(device, range(4), 0).tolist() == logits[:4].argmax(axis=1).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_reported(device, temperature):
    assert draw(device, [NAN, INFINITE, MINUS_INFINITE], temperature, 0.9).tolist() == [NOT_FINITE] * 3


@pytest.mark.parametrize(
    ("row", "temperature", "top_p", "top_k"),
    [
        (PEAKED, 1, 1, 0),
        (PEAKED, 0.6, 0.9, 0),
        (PEAKED, 2, 1, 12),
        (PEAKED, 2, 0.3, 500),
        (PEAKED, 1.5, 0.5, 5),  # top-p counts only what top-k left
        (TIED, 1, 1, 1),
        (TIED, 3, 0.2, 0),
        (NEGATIVE, 1, 1, 5000),
        (NEGATIVE, 3e38, 1, 0),
    ],
)
def test_draws_follow_the_distribution_and_its_cuts(device, logits, row, temperature, top_p, top_k):
    expected = DRAWS * probabilities(logits[row], temperature, top_p, top_k)
    counts = np.bincount(draw(device, [row] * DRAWS, temperature, top_p, top_k), minlength=VOCABULARY)
    assert len(counts) == VOCABULARY
    assert not counts[expected == 0].any()
    assert counts[expected > 20].all()
    common = expected >= 5
    seen, due = (np.append(a[common], a[~common].sum()) for a in (counts, expected))
    chi_square = ((seen - due) ** 2 / np.maximum(due, 1)).sum()
    assert chi_square < len(due) + 5 * np.sqrt(2 * len(due))


@pytest.mark.parametrize("options", [(1e-45, 1, 0), (1, 0, 0), (1, 1e-30, 0), (100, 1, 1)])
def test_extreme_settings_leave_the_best_token(device, logits, options):
    rows = [PEAKED, NEGATIVE, EXTREME] * 20
    assert draw(device, rows, *options).tolist() == logits[rows].argmax(axis=1).tolist()


def test_a_seed_gives_its_token_in_any_row(device):
    together = draw(device, [NEGATIVE] * 50, 1, 0.95)
    assert [draw(device, [NEGATIVE], 1, 0.95, first_seed=seed)[0] for seed in range(50)] == together.tolist()
