"""Divides a step's sequences between the decode and the prefill kernels of recurrent layers."""

import numpy as np

from qrun._plan import Plan
from qrun._step import Indices, Step

CHUNK_TOKENS = 64  # compiled kernels rely on it, so it is part of the artifact format


def divide(step: Step, plan: Plan) -> dict[str, Indices]:
    """Each of these arrays is the step input of its name, and its length is the Count of that name.

    short_spans, long_spans  for each sequence: first token, tokens, seat, and 1 if it continues from its seat
    chunks                   for each run of a long span: first token, tokens, the span's row, and the tokens before it
    """
    starts = step.starts.tolist()
    short: list[int] = []
    long: list[tuple[int, int, int, int]] = []
    for start, stop, seat in zip(starts, starts[1:], step.seats.tolist(), strict=False):
        span = (start, stop - start, seat, int(step.lengths.item(start) > 1))
        if stop - start <= plan.short_limit:
            short += span
        else:
            long.append(span)
    long.sort(key=lambda span: -span[1])  # the longest start first, so the short fill the tail
    chunks = [
        (start + before, min(CHUNK_TOKENS, count - before), row, before)
        for row, (start, count, _, _) in enumerate(long)
        for before in range(0, count, CHUNK_TOKENS)
    ]
    return {
        "short_spans": np.array(short, np.int32).reshape(-1, 4),
        "long_spans": np.array(long, np.int32).reshape(-1, 4),
        "chunks": np.array(chunks, np.int32).reshape(-1, 4),
    }
