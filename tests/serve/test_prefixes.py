"""The prefix cache and every field of a Request, on a device that notices any foreign, stale or spoiled read."""

import random
from collections import Counter

import numpy as np
import pytest

from qrun._pool import PagePool
from qrun._request import Request
from qrun._step import Limits
from support.clients import Client, check_random_load, oracle
from support.fake_device import POISON, fake_runner, logits_after
from support.loads import both_modes, every_kind, random_runner

LIMITS = Limits(tokens=32, outputs=32, sequences=8, context=512, prefix_caching=True)
PLANS = {
    "dense": {},
    "window": {"window": 10, "window_pages": 40},
    "state": {"seats": 26},
    "both": {"window": 10, "window_pages": 40, "seats": 26},
}
every_plan = pytest.mark.parametrize("plan", PLANS)
SEEDS = 20


def runner_for(plan, overlaps, pages=400, **options):
    return fake_runner(LIMITS, pages, 4, overlaps, **PLANS[plan] | options)


def text(seed, length):
    return random.Random(seed).choices(range(POISON), k=length)


@both_modes
@every_kind
def test_any_mix_of_related_requests_gives_each_its_lone_reply_and_frees_everything(overlaps, kinds):
    seen = Counter()
    for seed in range(SEEDS):
        chooser = random.Random(f"{seed} {kinds} {overlaps}")
        runner = random_runner(chooser, overlaps, kinds, crowded=seed % 3, caching=seed % 8 > 0)
        client, scheduler = Client(runner), runner.scheduler
        check_random_load(client, chooser, seed)
        seen.update(preemptions=scheduler.preemptions, hits=sum(p.cached_tokens > 0 for p in client.prefills.values()))
    assert seen["preemptions"] and seen["hits"] > 10


@both_modes
@every_plan
def test_a_second_turn_starts_at_the_last_page_of_the_reply(overlaps, plan):
    client = Client(runner_for(plan, overlaps))
    first = client.run(Request(text(0, 70), 41))
    second = client.run(Request(first.text + text(1, 9), 3))
    assert first.cached == [0] and second.cached == [108] and second.fed == 12 + 2
    assert client.runner.scheduler.stats()[3:5] == (70 + 120, 108)


@both_modes
@every_plan
def test_a_turn_that_rewrites_a_long_reply_starts_near_the_end_of_the_prompt(overlaps, plan):
    few = {"window_pages": 12, "seats": 3}
    client = Client(runner_for(plan, overlaps, **{name: few[name] for name in PLANS[plan].keys() & few.keys()}))
    client.run(Request(text(0, 70), 200))
    assert client.run(Request(text(0, 66) + [POISON - 1] * 30, 3)).cached[0] >= 60


@both_modes
@every_plan
def test_a_system_prompt_is_shared_by_the_third_request_at_the_latest(overlaps, plan):
    client = Client(runner_for(plan, overlaps))
    cached = [client.run(Request(text(0, 40) + [turn] * 200, 2)).cached[0] for turn in range(4)]
    assert cached[2:] == [40, 40] and (cached[1] == 40 or plan != "dense")


@both_modes
@every_plan
@pytest.mark.parametrize("max_tokens", [1, 5])
def test_equal_requests_prefill_once(overlaps, plan, max_tokens):
    result = Client(runner_for(plan, overlaps)).run(*[Request(text(0, 103), max_tokens)] * 6)
    assert result.cached[0] == 0 and min(result.cached[1:]) >= 92
    assert result.fed <= 103 + 5 * 11 + 6 * (max_tokens - 1)


def test_a_request_passes_those_that_wait_for_a_prefill():
    client = Client(runner_for("dense", True))
    client.run(*[Request(text(seed, 9), 1) for seed in (0, 0, 1, 1, 2, 2)])
    assert [np.diff(step.starts).tolist() for step in client.runner.device.steps] == [[9, 9, 9], [1, 1, 1]]


def test_stopping_for_a_snapshot_does_not_hold_up_others():
    client = Client(runner_for("state", True))
    client.run(*[Request(text(seed, 18), 1) for seed in range(3)])
    assert [np.diff(step.starts).tolist() for step in client.runner.device.steps] == [[8, 8, 8], [10, 10, 10]]


def test_only_equal_salts_and_ropes_share():
    client = Client(runner_for("dense", False, long_rope=30))
    salts = ["", "a", "b", "a", "\ud800", ""]
    assert [client.run(Request(text(0, 21), 1, cache_salt=s)).cached[0] for s in salts] == [0, 0, 0, 20, 0, 20]
    assert [client.run(Request(text(0, length), 1)).cached[0] for length in (31, 35, 30)] == [0, 28, 20]


def test_what_was_used_least_recently_is_evicted_from_its_end():
    client = Client(runner_for("dense", False, pages=12))
    for seed in (0, 1, 0):
        client.run(Request(text(seed, 17), 1))
    client.run(Request(text(2, 21), 1))
    assert client.run(Request(text(0, 17), 1), Request(text(1, 17), 1)).cached == [16, 8]


def test_a_pool_evicts_rather_than_keep_too_much():
    pool, used = PagePool(1000, 1, most_idle=5), set()
    for key in range(100):
        pool.grow(table := [], 1)
        pool.name(table[0], bytes([key]), proven=True)
        used.add(table[0])
        pool.release(table)
    assert len(used) == 6 and pool.free == 1000


@both_modes
@every_plan
def test_a_request_that_fails_leaves_nothing_behind(overlaps, plan):
    client = Client(runner_for(plan, overlaps))
    result = client.run(Request([*text(0, 50), POISON], 5), Request(text(0, 50), 5))
    assert result.cached == [0, 0]
    client.run(Request([*text(0, 50), POISON], 5))
    assert client.run(Request(text(0, 50), 5)).cached == [0]


@both_modes
@every_plan
def test_logits_neither_use_nor_spoil_the_cache(overlaps, plan):
    client = Client(runner := runner_for(plan, overlaps, pages=20))
    client.run(request := Request(text(0, 41), 1))
    assert np.array_equal(runner.logits(text(0, 30)), [logits_after(text(0, end + 1)) for end in range(30)])
    assert client.run(request).cached[0] >= 32
    runner.logits(text(1, 80))
    assert client.run(request, Request(text(1, 30), 1)).cached == [0, 0]


@both_modes
def test_a_scored_prompt_is_computed_whole_but_feeds_the_cache(overlaps):
    client = Client(runner_for("dense", overlaps))
    scored = Request(text(0, 90), 0, prompt_logprobs=1)
    assert client.run(scored, scored, Request(text(0, 90), 1)).cached == [0, 0, 88]
    assert client.runner.scheduler.stats()[3:5] == (90, 88)


@both_modes
def test_a_paused_sequence_holds_nothing_and_resumes_from_the_cache(overlaps):
    client = Client(runner := runner_for("dense", overlaps))
    client.add(request := Request(text(0, 30), 40))
    for _ in range(20):
        client.advance()
    runner.scheduler.pause(0)
    client.advance()
    assert runner.cache.idle and not runner.scheduler.busy and runner.scheduler.waiting == 1
    runner.scheduler.resume(0)
    while runner.scheduler.busy:
        client.advance()
    assert client.events[0] == oracle(request, 0)[0]
    assert sum(len(step.tokens) for step in runner.device.steps) <= 69 + 4


def test_a_grammar_costs_no_steps_and_the_overlap_returns_after_it():
    client = Client(runner := runner_for("dense", True))
    client.run(Request([1], 30), Request([2], 30, grammar="end 10"))
    assert [len(step.tokens) for step in runner.device.steps] == [2] * 10 + [1] * 20
    assert runner.device.idle_submits == 11
