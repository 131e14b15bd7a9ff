import random

import numpy as np
import pytest

from qrun import RunError
from qrun._request import Request, Sampling
from qrun._scheduler import draw_seed
from qrun._step import NOT_FINITE, Limits
from support.fake_device import POISON, VOCABULARY, fake_runner, logits_after, next_token

both_modes = pytest.mark.parametrize("overlaps", [False, True])
ROOMY = Limits(tokens=64, outputs=64, sequences=8, context=256)


def greedy_oracle(request):
    history, events = list(request.prompt), []
    while not events or not events[-1][1]:
        token = next_token(history)
        history.append(token)
        finish = "length" if len(events) + 1 == request.max_tokens else None
        finish = "not_finite" if token == NOT_FINITE else "stop" if token in request.stop_ids else finish
        events.append((token, finish))
    return events


def run_all(runner, requests):
    replies = [[] for _ in requests]
    for key, request in enumerate(requests):
        runner.scheduler.add(key, request)
    while runner.scheduler.busy:
        for key, *event in runner.advance():
            replies[key].append(tuple(event))
    return replies


def random_runner(chooser, overlaps):
    page_tokens, context = chooser.choice([1, 2, 4, 16]), chooser.randint(4, 48)
    limits = Limits(chooser.choice([1, 2, 5, 16, 64]), chooser.choice([1, 3, 64]), chooser.randint(1, 9), context)
    return fake_runner(limits, -(-context // page_tokens) * chooser.choice([1, 1, 2, 9]), page_tokens, overlaps)


def random_request(chooser, context):
    prompt = chooser.choices(range(POISON), k=chooser.randint(1, chooser.choice([3, context - 1])))
    if chooser.random() < 0.05:
        prompt[-1] = POISON
    room = context - len(prompt)
    warm = Sampling(0.7, 0.9, 5, chooser.getrandbits(64))
    stop_ids = frozenset(chooser.sample(range(POISON), chooser.choice([0, 0, 1, 4])))
    return Request(
        prompt, chooser.choice([room, chooser.randint(1, room)]), chooser.choice([Sampling(), warm]), stop_ids
    )


@both_modes
def test_any_mix_of_arrivals_and_cancellations_gives_each_request_its_lone_reply(overlaps):
    preemptions = 0
    for seed in range(400):
        chooser = random.Random(seed)
        runner = random_runner(chooser, overlaps)
        requests = [random_request(chooser, runner.context) for _ in range(chooser.randint(1, 12))]
        replies, cancelled = [], {}
        for _ in range(5000):
            while len(replies) < len(requests) and chooser.random() < 0.5:
                runner.scheduler.add(len(replies), requests[len(replies)])
                replies.append([])
            if replies and chooser.random() < 0.03:
                key = chooser.randrange(len(replies))
                runner.scheduler.cancel(key)
                cancelled.setdefault(key, len(replies[key]))
            for key, *event in runner.advance():
                replies[key].append(tuple(event))
            if len(replies) == len(requests) and not runner.scheduler.busy:
                break
        assert not runner.scheduler.busy and runner.pool.free == runner.pool.pages, seed
        for key, request in enumerate(requests):
            warm = request.sampling.temperature
            alone = run_all(fake_runner(ROOMY, 16, 16, False), [request])[0] if warm else greedy_oracle(request)
            assert replies[key] == alone[: cancelled.get(key)], (seed, key)
        preemptions += runner.scheduler.preemptions
    assert preemptions > 100


@both_modes
def test_decodes_run_in_every_step_of_a_long_prefill(overlaps):
    runner = fake_runner(Limits(8, 8, 4, 256), 64, 16, overlaps)
    run_all(runner, [Request([1], 30), Request([2] * 71, 1)])
    assert [np.diff(step.starts).tolist() for step in runner.device.steps[:12]] == [[1, 7]] * 10 + [[1, 1], [1]]


def test_an_overlapping_device_always_has_a_step_in_flight():
    runner = fake_runner(ROOMY, 64, 16, overlaps=True)
    run_all(runner, [Request([1, 2, 3], 20)])
    assert runner.device.idle_submits == 1
    assert [step.tokens.tolist() for step in runner.device.steps] == [[1, 2, 3]] + [[-1]] * 19


@both_modes
def test_cancelling_frees_pages_before_the_next_step(overlaps):
    runner = fake_runner(ROOMY, 16, 16, overlaps)
    runner.scheduler.add(0, Request([1] * 40, 100))
    runner.advance()
    assert runner.pool.free == 13
    runner.scheduler.cancel(0)
    assert runner.pool.free == 16
    assert runner.advance() == [] and not runner.scheduler.busy


def test_draws_differ_by_position_and_by_request_seed():
    assert len({draw_seed(7, position) for position in range(100_000)}) == 100_000
    runner = fake_runner(ROOMY, 64, 16, False)
    run_all(runner, [Request([1], 50, Sampling(1.0, seed=seed)) for seed in (0, 1, 2, 2**32, -1)])
    seeds = np.concatenate([step.sampling["seed"] for step in runner.device.steps])
    assert len(set(seeds.tolist())) == 250


@both_modes
def test_logits_do_not_depend_on_chunks_limits_or_neighbours(overlaps):
    for seed in range(100):
        chooser = random.Random(seed)
        runner = random_runner(chooser, overlaps)
        lengths = [chooser.randint(0, runner.context) for _ in range(chooser.randint(0, 5))]
        batch = [chooser.choices(range(VOCABULARY), k=length) for length in lengths]
        results = runner.logits_batch(batch, chooser.choice([None, 1, 7, [3, 1, 1], [100]]))
        for tokens, got in zip(batch, results, strict=True):
            want = [logits_after(tokens[: end + 1]) for end in range(len(tokens))]
            assert np.array_equal(got, np.reshape(want, (-1, VOCABULARY))), seed
        assert runner.pool.free == runner.pool.pages


@pytest.mark.parametrize(
    ("step", "sizes"),
    [
        (None, [[9, 4]]),
        (4, [[4, 4], [4], [1]]),
        ([3, 1, 2], [[3, 3], [1, 1], [2], [3]]),
    ],
)
def test_logits_are_fed_in_the_chunks_asked_for(step, sizes):
    runner = fake_runner(ROOMY, 16, 16, False)
    runner.logits_batch([[1] * 9, [2] * 4], step)
    assert [np.diff(each.starts).tolist() for each in runner.device.steps] == sizes


@pytest.mark.parametrize(
    ("tokens", "step"),
    [
        *(([1, bad], None) for bad in (-1, VOCABULARY, 2**40, 1.5, "1", None, True)),
        *(([1, 2], bad) for bad in (0, -1, 1.5, [1, 0], "2")),
        ("text", None),
        (5, None),
        ([1] * 257, None),
    ],
)
def test_bad_tokens_and_steps_never_reach_the_device(tokens, step):
    runner = fake_runner(ROOMY, 32, 16, False)
    with pytest.raises(RunError):
        runner.logits(tokens, step)
    assert runner.device.steps == []


def test_a_device_that_failed_is_not_used_again():
    def fail():
        raise RunError("the device fell over")

    runner = fake_runner(ROOMY, 16, 16, False)
    runner.device.collect = fail
    with pytest.raises(RunError, match="fell over"):
        runner.logits([1])
    with pytest.raises(RunError, match="load the artifact again"):
        runner.logits([1])
    assert len(runner.device.steps) == 1
