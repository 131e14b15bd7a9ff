"""Speculation's scheduling, on a device that notices any stale page, seat or tally."""

import itertools
import os
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from qrun._request import Request, Sampling
from qrun._speculation.budget import MOST_GUESSES, Costs, allot
from qrun._speculation.lookup import Echo
from qrun._speculation.rehearsal import logits_past_wrong_guesses
from qrun._speculation.speculator import Speculator
from qrun._step import Limits
from support.clients import Client, check_random_load, oracle
from support.fake_device import POISON, fake_runner, logits_after
from support.loads import both_modes, every_kind, random_runner, run_all

LIMITS = Limits(tokens=64, outputs=64, sequences=16, context=512, guesses=15)
FREE = Costs(0.001, 0.0)
SEEDS = 300 if os.environ.get("QCOMPILE_SLOW_TESTS") else 12


class Informed(Speculator):
    """Knows each reply, and spoils some of its guesses."""

    def __init__(self, runner, reply_of, chooser, errors=0.2):
        super().__init__(runner.scheduler, runner.device, runner.limits, FREE)
        self.reply_of, self.chooser, self.errors = reply_of, chooser, errors
        runner.speculator = self

    def waits(self):
        return self.chooser.random() < 0.7

    def _chances(self, sequence):
        return [0.9] * self.chooser.randint(0, MOST_GUESSES)

    def _guess(self, counts):
        def spoiled(token):
            return self.chooser.randint(-1, POISON) if self.chooser.random() < self.errors else token

        guesses = {}
        for sequence, count in counts.items():
            rest = self.reply_of(sequence.request)[len(sequence.tokens) - len(sequence.request.prompt) :]
            guesses[sequence] = [spoiled(token or 0) for token in (rest + [0] * count)[:count]]
        return guesses


def greedy_reply(long_rope):
    return lambda request: [token for token, *_ in oracle(request, long_rope)[0]]


@both_modes
@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        *(("informed", kinds) for kinds in ("dense", "window", "state", "window state longrope")),
        *(("mtp", kinds) for kinds in ("dense", "state")),
        ("ngram", "dense"),
    ],
)
def test_any_guesses_under_any_load_leave_each_reply_as_it_was(overlaps, source, kinds):
    seen = Counter()
    for seed in range(SEEDS):
        chooser = random.Random(f"{seed} {kinds} {overlaps} {source}")
        runner = random_runner(chooser, overlaps, kinds, crowded=seed % 2, caching=seed % 4 > 0, speculate=source)
        if source == "informed":
            Informed(runner, greedy_reply(runner.cache.long_rope), chooser)
        runner.speculator.costs, runner.device.head_misses = FREE, 3
        check_random_load(Client(runner), chooser, seed)
        guesses = runner.scheduler.stats().guesses
        seen.update(right=sum(guesses.accepted), wrong=guesses.made - sum(guesses.accepted))
    assert seen["wrong"] and (seen["right"] or source == "ngram")  # these replies are too random to repeat


@both_modes
def test_a_seeded_reply_is_the_same_with_and_without_guesses(overlaps):
    request = Request([3, 1, 4], 200, Sampling(0.8, 0.9, 5, seed=7))
    (want,) = run_all(fake_runner(LIMITS, 64, 16, overlaps, seats=9), [request])
    runner = fake_runner(LIMITS, 64, 16, overlaps, seats=9)
    Informed(runner, lambda _: [token for token, _ in want], random.Random(0), errors=0.05)
    assert run_all(runner, [request]) == [want] and len(runner.device.steps) < 120


def test_a_wrong_guess_that_is_not_finite_fails_nobody():
    runner, request = fake_runner(LIMITS, 64, 16, False, seats=9), Request([3, 1, 4], 30)
    Informed(runner, lambda _: [POISON] * 30, random.Random(0), errors=0)
    Client(runner).run(request)
    assert sum(POISON in step.tokens for step in runner.device.steps) == 1


def test_wrong_guesses_give_their_pages_and_seats_back():
    runner, request = fake_runner(LIMITS, 64, 1, False, seats=9), Request([3, 1, 4], 30)
    Informed(runner, lambda _: [(token + 1) % POISON for token in greedy_reply(0)(request)], random.Random(0), errors=0)
    runner.scheduler.add(0, request)
    for cached in range(3, 20):
        runner.advance()
        assert (runner.cache.kv.free, runner.cache.seats.free) == (64 - cached, 8)
    assert runner.scheduler.stats().guesses.made > 30


@both_modes
@pytest.mark.parametrize("caching", [False, True])
def test_a_head_that_is_fed_rightly_is_always_right(overlaps, caching):
    limits = replace(LIMITS, tokens=16, prefix_caching=caching)
    runner = fake_runner(limits, 200, 4, overlaps, seats=30, speculate="mtp")
    runner.speculator.costs = FREE
    prompts = [random.Random(seed).choices(range(POISON), k=length) for seed, length in ((0, 50), (1, 3), (0, 41))]
    Client(runner).run(*(Request(prompt, 60, prompt_logprobs=len(prompt) % 2 or None) for prompt in prompts))
    guesses = runner.scheduler.stats().guesses
    assert sum(guesses.accepted) == guesses.made > 100 and len(guesses.accepted) == 3


@both_modes
def test_a_head_that_is_wrong_is_seldom_asked_and_the_overlap_returns(overlaps):
    runner = fake_runner(LIMITS, 64, 16, overlaps, speculate="mtp")
    runner.device.head_misses = 10
    Client(runner).run(Request([3, 1, 4], 400))
    assert 5 < runner.scheduler.stats().guesses.trials < 40
    assert not overlaps or runner.device.idle_submits < 80


@both_modes
@pytest.mark.parametrize("source", ["ngram", "mtp"])
def test_a_large_batch_guesses_nothing(overlaps, source):
    runner = fake_runner(LIMITS, 200, 16, overlaps, speculate=source)
    runner.speculator.costs = FREE
    Client(runner).run(*(Request([key], 100) for key in range(9)))
    assert not runner.scheduler.stats().guesses.made and (not overlaps or runner.device.idle_submits == 1)


def test_a_guess_must_be_likelier_in_a_larger_batch():
    costs = Costs(0.2, 0.0)
    assert allot([[0.5, 0.5], [0.1], []], costs, 13) == [1, 0, 0]
    assert allot([[0.5, 0.5]] + [[]] * 7, costs, 8) == [0] * 8
    assert allot([[0.9] * 7, [0.95] * 7], Costs(0.01, 0.0), 3) == [1, 2]
    assert allot([[0.25]], costs, 15) == [1] and allot([[0.25]], costs._replace(pause=0.1), 15) == [0]


def test_no_other_counts_give_more_tokens_for_the_time():
    for seed in range(200):
        chooser = random.Random(seed)
        chances = [[chooser.random() for _ in range(chooser.randint(0, 4))] for _ in range(chooser.randint(1, 3))]
        cost, most = chooser.uniform(0.01, 0.6), chooser.randint(0, 8)
        rates = {
            counts: sum(np.cumprod([1, *each[:count]]).sum() for each, count in zip(chances, counts, strict=True))
            / (1 + cost * (len(chances) - 1 + sum(counts)))
            for counts in itertools.product(*(range(len(each) + 1) for each in chances))
            if sum(counts) <= most
        }
        assert tuple(allot(chances, Costs(cost, 0.0), most)) == max(rates, key=rates.get), seed


def test_the_echo_is_the_latest_of_the_longest_matches():
    def shared(tokens, stop):
        return next((n for n in range(stop) if n == 32 or tokens[stop - 1 - n] != tokens[-1 - n]), stop)

    for seed in range(300):
        chooser = random.Random(seed)
        tokens = chooser.choices([0, 0xD800, 255, 256, 200_000][: chooser.randint(1, 5)], k=chooser.randint(1, 60))
        length, stop = max((shared(tokens, stop), stop) for stop in range(len(tokens)))
        echo = Echo(tokens)
        assert bool(echo.chances(3)) == (length >= 2), seed
        if length >= 2:
            grown = list(tokens)
            for index in range(5):
                grown.append(grown[stop + index])
            assert echo.guess(5) == grown[-5:], seed


def test_an_echo_that_keeps_failing_loses_trust():
    tokens = [1, 2]
    echo = Echo(tokens)
    trust = []
    for index in range(40):
        tokens += [100 + index, 1, 2]
        trust.append(echo.chances(1)[0])
    assert trust[0] > 0.25 and trust[-1] < 0.05


@every_kind
def test_the_self_tests_rehearsal_gives_plain_logits_in_any_pool(kinds):
    for seed in range(8):
        runner = random_runner(chooser := random.Random(f"{seed} {kinds}"), False, kinds)
        tokens = chooser.choices(range(POISON), k=runner.context)
        got = logits_past_wrong_guesses(runner.device, runner.cache, runner.limits, tokens)
        rope = 0 < runner.cache.long_rope < len(tokens)
        assert np.array_equal(got, [logits_after(tokens[: end + 1], rope) for end in range(len(tokens))]), seed
        assert runner.cache.idle
