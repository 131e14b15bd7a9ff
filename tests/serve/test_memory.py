"""How memory is divided, at the sizes of real models and at random ones, and what a start then says."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from qrun._cache import Cache
from qrun._pages import divide_memory, pages_needed, sequence_bytes
from qrun._plan import CacheGroup, Plan
from qrun._step import Limits

GB = 10**9
SERVER = Limits(tokens=2048, outputs=256, sequences=256, context=131072)


def make_plan(token_bytes, window=0, window_token_bytes=0, state=0, page_tokens=64):
    caches = {"kv": CacheGroup(page_tokens, (page_tokens * token_bytes,) * bool(token_bytes), "f16")}
    if window:
        caches["window"] = CacheGroup(page_tokens, (page_tokens * window_token_bytes,), "f16", window)
    return Plan("any", 1, 1, {}, {}, caches, {}, state_bytes=(state,) * bool(state))


def divide(plan, limits, room):
    shares = divide_memory(plan, limits, room)
    spent = sum(shares.of(name) * sum(group.page_bytes) for name, group in plan.caches.items())
    return Cache(SimpleNamespace(**shares._asdict()), plan), spent + shares.seats * sum(plan.state_bytes)


QWEN_27B = make_plan(16 * 4096, state=150_000_000)
GEMMA_27B = make_plan(10 * 8192, 1024, 52 * 8192)
MISTRAL_7B = make_plan(0, 4096, 32 * 4096)


def test_large_states_get_fewer_seats_and_leave_a_cache():
    cache, spent = divide(QWEN_27B, replace(SERVER, context=262144), 50 * GB)
    assert 64 < cache.seats.pages < 160 and spent > 49.9 * GB
    assert cache.reach() >= 262144 and cache.reach(cache.seats.pages) >= 4000


def test_a_context_that_cannot_fit_does_not_take_every_seat():
    cache, _ = divide(QWEN_27B, replace(SERVER, context=262144), 8 * GB)
    assert cache.seats.pages == 13 and 90_000 < cache.reach() < 100_000


def test_seats_yield_to_one_whole_context():
    cache, _ = divide(QWEN_27B, replace(SERVER, context=262144), 24 * GB)
    assert cache.seats.pages == 45 and cache.reach() >= 262144


def test_small_states_get_every_seat():
    cache, _ = divide(make_plan(65536, state=1_000_000), SERVER, 4 * GB)
    assert cache.seats.pages == 256


def test_snapshots_get_seats_but_never_from_the_context():
    few = replace(SERVER, sequences=8, context=262144, prefix_caching=True)
    for room, seats in ((50 * GB, 26), (20 * GB, 18), (8 * GB, 8)):
        cache, spent = divide(QWEN_27B, few, room)
        plain, _ = divide(QWEN_27B, replace(few, prefix_caching=False), room)
        assert cache.seats.pages == seats and spent <= room and cache.reach() >= min(plain.reach(), few.context)


def test_a_given_size_caps_the_memory():
    assert 0.99 * GB < divide(GEMMA_27B, replace(SERVER, cache_bytes=GB), 50 * GB)[1] <= GB


def test_windows_hold_far_longer_contexts():
    assert divide(make_plan(62 * 8192), SERVER, 12 * GB)[0].reach() < 24_000
    assert divide(GEMMA_27B, SERVER, 13 * GB)[0].reach() >= 131072
    assert divide(make_plan(32 * 4096), SERVER, GB)[0].reach() < 8000
    assert divide(MISTRAL_7B, SERVER, GB)[0].reach() >= 131072


def test_plenty_of_memory_is_shared_by_both_groups():
    cache, spent = divide(GEMMA_27B, SERVER, 55 * GB)
    assert cache.reach(64) >= 4096 and cache.reach(2) >= 131072 and spent > 54.9 * GB


def test_a_group_with_no_layers_is_not_reported():
    assert divide(MISTRAL_7B, SERVER, 64 * 32 * 4096 * 100)[0].describe() == "window cache 6400 tokens"


def test_one_sequence_needs_its_window_and_a_chunk_not_its_length():
    assert sequence_bytes(QWEN_27B, SERVER) == 150_000_000 + 131072 * 16 * 4096
    assert 4096 + 2047 <= sequence_bytes(MISTRAL_7B, SERVER) / (32 * 4096) <= 4096 + 2048 + 128
    assert sequence_bytes(MISTRAL_7B, replace(SERVER, context=640)) == 640 * 32 * 4096


@pytest.mark.parametrize("window", range(1, 10))
def test_the_window_pages_for_a_batch_cover_any_chunks_at_any_positions(window):
    def touched(count):
        return max(len({at // 4 for at in range(start + 1 - window, start + count)}) for start in range(20, 24))

    group = CacheGroup(4, (1,), "f16", window)
    for tokens in range(2, 14):
        worst = max(touched(count) + touched(tokens - count) for count in range(1, tokens))
        assert pages_needed(group, [100, 100], tokens) >= worst


@pytest.mark.parametrize("seed", range(3))
def test_any_division_fits_and_the_longest_context_is_exactly_what_it_says(seed):
    chooser = random.Random(seed)
    for _ in range(300):
        window, state = chooser.choice([0, 1, 100, 1024, 6000]), chooser.choice([0, 10, 3000, 10**6])
        token_bytes = chooser.choice([1, 8, 50] + [0] * bool(window or state))
        plan = make_plan(token_bytes, window, chooser.choice([1, 8, 50]), state, chooser.choice([1, 16, 64]))
        limits = Limits(chooser.choice([64, 2048]), 64, chooser.choice([1, 3, 64]), chooser.choice([72, 3000, 40000]))
        needed = sequence_bytes(plan, limits)
        room = int(needed * 2 ** chooser.uniform(-4, 8))
        cache, spent = divide(plan, limits, room)
        assert spent <= room
        reach = cache.reach()
        if room >= (needed * 4 // 3 + 1 if state and limits.sequences > 1 else needed):
            assert reach >= limits.context and cache.holds([limits.context], limits.tokens)
        if room >= limits.sequences * needed:
            assert cache.holds([limits.context] * limits.sequences, limits.tokens)
        if 0 < reach < limits.context:
            assert divide(plan, replace(limits, context=reach), room)[0].reach() >= reach
            assert divide(plan, replace(limits, context=reach + 1), room)[0].reach() == reach


@pytest.mark.parametrize("plan", [make_plan(8), QWEN_27B, GEMMA_27B, MISTRAL_7B])
@pytest.mark.parametrize("room", [-GB, 0, 100])
def test_no_room_gives_no_context(plan, room):
    cache, spent = divide(plan, SERVER, room)
    assert cache.reach() == 0 == spent
