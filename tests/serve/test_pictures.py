"""Images through the scheduler and the prefix cache, on a device whose tokens hash every embedding and position."""

import hashlib
import random
from dataclasses import replace

import numpy as np
import pytest

from qrun._request import Request
from qrun._step import Limits
from qrun._vision.settings import Picture, VisionSettings
from support.clients import Client
from support.fake_device import POISON, fake_runner, logits_after, next_token
from support.loads import both_modes, run_all

TOKEN, LARGEST = 5, 12
# A token is one pixel, and the fake tower gives the sum of its bytes.
PLAIN = VisionSettings(1, 1, 1, [0] * 3, [1 / 255] * 3, "bilinear", 0, 1, LARGEST, 1, TOKEN, TOKEN)
KINDS = {"axes": replace(PLAIN, axes=True), "mutual": replace(PLAIN, mutual=True)}
every_family = pytest.mark.parametrize("settings", KINDS.values(), ids=KINDS)


def compose(*parts):
    """From tokens, and images as (rows, columns, seed)."""
    tokens, pictures = [], []
    for part in parts:
        if isinstance(part, tuple):
            rows, columns, seed = part
            pixels = random.Random(seed).randbytes(3 * rows * columns)
            pictures.append(Picture(len(tokens), rows, columns, pixels, hashlib.sha256(repr(part).encode()).digest()))
        tokens += [TOKEN] * (rows * columns) if isinstance(part, tuple) else [part]
    return tokens, tuple(pictures)


def history_of(tokens, pictures, settings):
    """What the fake device must be shown, walking the sequence as the reference's position rule does."""
    history, position, starts = [], 0, {picture.start: picture for picture in pictures}
    while (index := len(history)) < len(tokens):
        if not (picture := starts.get(index)):
            history.append(tokens[index] if position == index else (tokens[index], position))
            position += 1
            continue
        for at, (row, column) in enumerate(np.ndindex(picture.rows, picture.columns)):
            places = (position, position + row, position + column) if settings.axes else (position + at,) * 3
            sight = picture.stop if settings.mutual else index + at + 1
            history.append((sum(picture.pixels[3 * at : 3 * at + 3]), *places, sight))
        position += max(picture.rows, picture.columns) if settings.axes else picture.rows * picture.columns
    return history


def reply_to(request, settings):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(history_of(tokens, request.pictures, settings)))
    return tokens[len(request.prompt) :]


def random_prompt(chooser):
    def part():
        return chooser.choice([1, 2, TOKEN, (1, 1, 0), (3, 4, chooser.randrange(2)), (4, 3, 0), (2, 2, 0)])

    return compose(*(part() for _ in range(chooser.randint(1, 4))))


def tight_runner(chooser, settings, overlaps, **options):
    sequences, size = chooser.randint(1, 5), chooser.choice([1, 2, 4, 16])
    tokens = chooser.choice([LARGEST + sequences - 1, 20, 64] if settings.mutual else [1, 5, 64])
    limits = Limits(tokens, tokens, sequences, 64, prefix_caching=chooser.random() < 0.8, image_tokens=LARGEST)
    if settings.mutual:
        window = options["window"] = chooser.choice([3, 9, 30])
        options["window_pages"] = chooser.choice([(window + LARGEST) // size + 2, 500])
    else:
        options["seats"] = sequences + chooser.choice([0, 8])
    pages = 64 // size * chooser.choice([1, 1, 9])
    return fake_runner(replace(limits, guesses=15), pages, size, overlaps, vision=settings, **options)


@both_modes
@every_family
def test_any_mix_of_prompts_with_images_gives_each_its_lone_reply(overlaps, settings):
    preemptions = hits = 0
    for seed in range(25):
        chooser = random.Random(f"{seed} {overlaps}")
        runner = tight_runner(chooser, settings, overlaps, speculate=chooser.choice(["off", "ngram"]))
        prompts = [random_prompt(chooser) for _ in range(8)]
        requests = [Request(tokens, chooser.randint(1, 16), pictures=pictures) for tokens, pictures in prompts]
        for request, events in zip(requests, run_all(runner, requests), strict=True):
            assert [token for token, _ in events] == reply_to(request, settings), seed
        assert runner.cache.idle
        preemptions, hits = preemptions + runner.scheduler.preemptions, hits + runner.scheduler.stats().prefix_hits
    assert preemptions and hits


@every_family
def test_logits_with_images_do_not_depend_on_chunks(settings):
    for seed in range(15):
        chooser = random.Random(seed)
        runner = tight_runner(chooser, settings, False)
        batch, pictures = zip(*(random_prompt(chooser) for _ in range(3)), strict=True)
        results = runner.logits_batch(batch, chooser.choice([None, 1, 7]), pictures=pictures)
        for tokens, shown, got in zip(batch, pictures, results, strict=True):
            history = history_of(tokens, shown, settings)
            assert np.array_equal(got, [logits_after(history[: end + 1]) for end in range(len(tokens))]), seed


@every_family
def test_only_the_same_image_hits_the_prefix_cache_and_the_tower_sees_it_once(settings):
    limits = Limits(16, 16, 2, 64, prefix_caching=True, image_tokens=LARGEST)
    client = Client(fake_runner(limits, 200, 4, False, vision=settings))
    before, after = [1] * 6, list(range(POISON))[:7]
    for image in ([(3, 4, 0)], [(3, 4, 1)], [(4, 3, 0)], [TOKEN] * 12, [(3, 4, 0)]):
        tokens, pictures = compose(*before, *image, *after)
        client.add(Request(tokens, 1, pictures=pictures))
        while client.runner.scheduler.busy:
            client.advance()
    assert [prefill.cached_tokens for prefill in client.prefills.values()] == [0, 4, 4, 4, 24]
    assert client.runner.device.embedded == 3
