"""Random runners on the fake device, for the scheduler's and the prefix cache's tests."""

import itertools
from dataclasses import replace

import pytest

from qrun._step import Limits
from support.fake_device import fake_runner

both_modes = pytest.mark.parametrize("overlaps", [False, True])
every_kind = pytest.mark.parametrize(
    "kinds",
    [kinds for count in range(4) for kinds in itertools.combinations(("window", "state", "longrope"), count)],
    ids=lambda kinds: "-".join(kinds) or "dense",
)


def run_all(runner, requests):
    replies = [[] for _ in requests]
    for key, request in enumerate(requests):
        runner.scheduler.add(key, request)
    while runner.scheduler.busy:
        for key, *event in runner.advance():
            replies[key].append(tuple(event))
    return replies


def random_runner(chooser, overlaps, kinds, crowded=False, caching=False, **options):
    """Each pool is often the smallest that can work. A crowded runner admits many sequences, which outgrow it."""
    page_tokens, context = chooser.choice([1, 2, 4, 16]), chooser.randint(16 if caching else 4, 48)
    tokens, outputs = chooser.choice([1, 2, 5, 5, 16, 16, 64]), chooser.choice([1, 3, 64, 64, 64])
    limits = Limits(tokens, outputs, chooser.randint(1, 9), context)
    if crowded:
        page_tokens, limits = chooser.choice([1, 2, 4]), Limits(chooser.choice([5, 16]), 5, 5, context)
    if "window" in kinds:
        window = options["window"] = chooser.choice([1, 2, 3, 4, 9, 16, 17, 50])
        touched = max(len({(at + back) // page_tokens for back in range(window)}) for at in range(page_tokens))
        options["window_pages"] = chooser.choice(
            [touched, touched, touched + 1, 2 * touched + 1, 2 * touched + 1, 4, 500]
        )
    if "state" in kinds:
        options["seats"] = min(chooser.choice([2, 3, 9] if crowded else [1, 2, 9]), limits.sequences)
        options["seats"] += chooser.choice([0, 2, 6, 20]) if caching else 0
    if "longrope" in kinds:
        options["long_rope"] = chooser.randint(1, context // 2 + 2)
    pages = -(-context // page_tokens) * chooser.choice([1, 1, 2] if crowded else [1, 2, 9])
    limits = replace(limits, prefix_caching=caching, guesses=15 * ("speculate" in options))
    return fake_runner(limits, pages, page_tokens, overlaps, **options)
