"""Logits for the self-test through the kernels that check guesses and roll state back."""

import numpy as np

from qrun._batch import Batch
from qrun._cache import Cache, Lease
from qrun._pages import empty_table
from qrun._speculation.budget import MOST_GUESSES
from qrun._step import Device, Floats, Limits


def logits_past_wrong_guesses(device: Device, cache: Cache, limits: Limits, tokens: list[int]) -> Floats:
    """Each step brings a few of the tokens and then a wrong one, and the next goes on from before that."""
    lease, spare, rows = Lease(), empty_table(), list[Floats]()
    most = min(limits.tokens, limits.outputs, cache.longest_chunk(len(tokens)), 1 + MOST_GUESSES)
    guesses = min(most, cache.seats.pages if cache.seats else most) - 1
    try:
        for start in range(0, len(tokens), size := max(guesses, 1)):
            right = tokens[start : start + size]
            wrong = right[:1] if guesses and start + size < len(tokens) else []
            stop, batch = start + len(right + wrong), Batch(cache)
            cache.take(lease, stop)
            batch.add_tokens(right + wrong, start, lease.table)
            batch.describe(lease, None, start, stop, len(tokens))
            if wrong:
                if cache.seats:
                    cache.seats.grow(spare, guesses)
                batch.mark_guesses(guesses, spare)
            batch.output_all()
            device.submit(batch.step())
            device.collect()
            rows.append(device.logits(len(batch))[: len(right)])
            if wrong and spare:
                lease.seat[0], spare[-1] = spare[-1], lease.seat[0]
            if cache.window:
                cache.window.slide(lease, start + size)
    finally:
        cache.release(lease)
        if cache.seats:
            cache.seats.release(spare)
    return np.concatenate(rows)
