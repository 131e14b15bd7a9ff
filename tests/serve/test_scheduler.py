import random

import numpy as np
import pytest

from qrun import RunError
from qrun._request import Request, Sampling
from qrun._sequence import draw_seed
from qrun._step import NOT_FINITE, Limits
from support.fake_device import POISON, VOCABULARY, fake_runner, logits_after, next_token
from support.loads import both_modes, every_kind, random_runner, run_all

ROOMY = Limits(tokens=64, outputs=64, sequences=8, context=256)
SEEDS = 30


def greedy_oracle(request, long_rope=0):
    history, events = list(request.prompt), []
    while not events or not events[-1][1]:
        token = next_token(history, 0 < long_rope < len(history))
        history.append(token)
        finish = "length" if len(events) + 1 == request.max_tokens else None
        finish = "not_finite" if token == NOT_FINITE else "stop" if token in request.stop_ids else finish
        events.append((token, finish))
    return events


def random_request(chooser, context, crowded):
    prompt = chooser.choices(
        range(POISON), k=chooser.randint(1, min(chooser.choice([3, 8 if crowded else 48]), context - 1))
    )
    if chooser.random() < 0.05:
        prompt[-1] = POISON
    room = context - len(prompt)
    warm = Sampling(0.7, 0.9, 5, chooser.getrandbits(64))
    stop_ids = frozenset(chooser.sample(range(POISON), chooser.choice([0, 0, 0, 1] if crowded else [0, 0, 1, 4])))
    return Request(
        prompt, chooser.choice([room, chooser.randint(1, room)]), chooser.choice([Sampling(), warm]), stop_ids
    )


@both_modes
@every_kind
def test_any_mix_of_arrivals_and_cancellations_gives_each_request_its_lone_reply(overlaps, kinds):
    preemptions = 0
    for seed in range(SEEDS):
        chooser = random.Random(f"{seed} {kinds} {overlaps}")
        runner = random_runner(chooser, overlaps, kinds, crowded := seed % 2)
        long_rope = runner.device.plan.long_rope
        requests = [random_request(chooser, runner.context, crowded) for _ in range(chooser.randint(1 + crowded, 8))]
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
        assert not runner.scheduler.busy and runner.cache.idle, seed
        for key, request in enumerate(requests):
            if request.sampling.temperature:
                alone = run_all(fake_runner(ROOMY, 16, 16, False, long_rope=long_rope), [request])[0]
            else:
                alone = greedy_oracle(request, long_rope)
            assert replies[key] == alone[: cancelled.get(key)], (seed, key)
        preemptions += runner.scheduler.preemptions
    assert preemptions > 5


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
    assert runner.cache.kv.free == 13
    runner.scheduler.cancel(0)
    assert runner.cache.kv.free == 16
    assert runner.advance() == [] and not runner.scheduler.busy


@both_modes
def test_a_prompt_far_longer_than_the_window_pool_is_prefilled_in_whole_chunks(overlaps):
    runner = fake_runner(Limits(16, 16, 4, 256), 64, 4, overlaps, window=9, window_pages=6)
    request = Request([3, 1, 4, 1, 5] * 32, 40)
    assert run_all(runner, [request]) == [greedy_oracle(request)]
    assert [len(step.tokens) for step in runner.device.steps] == [16] * 10 + [1] * 39


def test_a_chunk_shrinks_to_the_free_window_pages_and_nobody_is_preempted():
    runner = fake_runner(Limits(64, 64, 4, 256), 64, 4, False, window=4, window_pages=6)
    requests = [Request([1], 60), Request([2] * 100, 1)]
    assert run_all(runner, requests) == [greedy_oracle(request) for request in requests]
    assert [np.diff(step.starts).tolist() for step in runner.device.steps[:2]] == [[1, 20], [1, 16]]
    assert runner.scheduler.preemptions == 0


@both_modes
def test_requests_wait_for_a_seat_and_take_a_cancelled_one(overlaps):
    runner = fake_runner(ROOMY, 64, 16, overlaps, seats=2)
    for key in range(3):
        runner.scheduler.add(key, Request([key], 50))
    runner.advance()
    runner.scheduler.cancel(0)
    runner.advance()
    assert [step.seats.tolist() for step in runner.device.steps] == [[0, 1], [1, 0]]


@both_modes
@pytest.mark.parametrize(
    ("prompt", "new", "short", "long"),
    [(8, 6, [8, 1, 1], [11, 1, 1]), (10, 2, [10], [11]), (11, 2, [], [11, 1]), (8, 3, [8, 1, 1], [])],
)
def test_a_generation_is_recomputed_once_when_it_needs_the_long_rope(overlaps, prompt, new, short, long):
    runner, request = fake_runner(ROOMY, 16, 4, overlaps, long_rope=10), Request([5] * prompt, new)
    assert run_all(runner, [request]) == [greedy_oracle(request, 10)]
    ropes = [step.long_ropes.tolist() for step in runner.device.steps]
    assert ropes == [[0] * count for count in short] + [[1] * count for count in long]


def test_draws_differ_by_position_and_by_request_seed():
    assert len({draw_seed(7, position) for position in range(100_000)}) == 100_000
    runner = fake_runner(ROOMY, 64, 16, False)
    run_all(runner, [Request([1], 50, Sampling(1.0, seed=seed)) for seed in (0, 1, 2, 2**32, -1)])
    seeds = np.concatenate([step.sampling["seed"] for step in runner.device.steps])
    assert len(set(seeds.tolist())) == 250


@every_kind
def test_logits_do_not_depend_on_chunks_limits_or_neighbours(kinds):
    for seed in range(SEEDS):
        chooser = random.Random(f"{seed} {kinds}")
        runner = random_runner(chooser, seed % 2, kinds)
        lengths = [chooser.randint(0, runner.context) for _ in range(chooser.randint(0, 5))]
        batch = [chooser.choices(range(VOCABULARY), k=length) for length in lengths]
        results = runner.logits_batch(batch, chooser.choice([None, 1, 7, [3, 1, 1], [100]]))
        for tokens, got in zip(batch, results, strict=True):
            long_rope = 0 < runner.device.plan.long_rope < len(tokens)
            want = [logits_after(tokens[: end + 1], long_rope) for end in range(len(tokens))]
            assert np.array_equal(got, np.reshape(want, (-1, VOCABULARY))), seed
        assert runner.cache.idle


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
