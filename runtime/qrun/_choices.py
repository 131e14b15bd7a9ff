"""What a step asks of its outputs beyond SAMPLING, and the log-probabilities that come back.

Before SAMPLING's rule applies, a row's logits are adjusted in this order: bias, repetition penalty, frequency and
presence penalties, ban and mask, min-p. A row with a logit that is not finite, or with no token left, gives NOT_FINITE.
"""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qrun._plan import Buffer
from qrun._request import MOST_LOGPROBS, Logprobs

Words = NDArray[np.uint32]

# A CHOICE's flags. The kernels have these numbers compiled in, so they are part of the artifact format.
PENALIZED = 1  # by `repetition`, `frequency` and `presence`, going by row `tally` of buffer "tallies"
BIASED = 2  # by that row
BANS = 4  # the stop ids that the row marks
COUNTS = 8  # first add `last`, which is a token as in Step.tokens, to the row's reply
MASKED = 16  # only the ids whose bit is set in the step's mask number `mask` remain
MIN_P = 32  # only the logits that are at most `reach` below the best remain
ADJUSTED = 63
SCORED = 64  # report a token's log-probability and the `listed` best, all from the logits before any adjustment
GIVEN = 128  # that token is `given`, and not the sampled one

CHOICE = np.dtype(
    [(name, "<i4") for name in ("flags", "tally", "last", "mask", "listed", "given")]
    + [(name, "<f4") for name in ("repetition", "frequency", "presence", "reach")]
)
pack_choice = struct.Struct("<6i4f").pack
# `listed` is -1 for a row that was not scored or is not finite. Among equals the lowest id comes first.
SCORES = np.dtype(
    [("listed", "<i4"), ("chosen", "<f4"), ("ids", "<i4", MOST_LOGPROBS), ("logprobs", "<f4", MOST_LOGPROBS)]
)

# A row of "tallies" has a word for each id, and then a float32 bias for each. Both parts are as long as a logits row.
IS_STOP, IN_PROMPT, ONCE_IN_REPLY = 1, 2, 4


class Recount(NamedTuple):
    """What to put in a row of "tallies" before the step runs."""

    row: int
    prompt: list[int]
    reply: list[int]
    stop_ids: list[int]
    bias: tuple[tuple[int, float], ...]

    def words(self, pitch: int) -> int:
        return 2 * pitch if self.bias else pitch

    def write(self, row: Words, pitch: int) -> None:
        row[: self.words(pitch)] = 0
        row[self.prompt] = IN_PROMPT
        row[self.stop_ids] |= IS_STOP
        np.add.at(row, np.array(self.reply, np.intp), np.uint32(ONCE_IN_REPLY))
        if self.bias:
            ids, amounts = zip(*self.bias, strict=True)
            np.add.at(row[pitch:].view(np.float32), np.array(ids), np.array(amounts, np.float32))


@dataclass
class Choices:
    records: bytearray = field(default_factory=bytearray)  # [outputs] of CHOICE; zeros ask for nothing
    flags: int = 0  # all that any record has
    masks: list[Words] = field(default_factory=list)  # bit t % 32 of word t // 32 allows id t
    recounts: list[Recount] = field(default_factory=list)

    def reach(self, outputs: int) -> None:
        """Give the outputs so far that have no record an empty one."""
        self.records += bytes(outputs * CHOICE.itemsize - len(self.records))

    def counts(self, outputs: int) -> tuple[int, int]:
        """The Counts "adjusted" and "scored". They are all or nothing, so that steps have few shapes."""
        return outputs if self.flags & ADJUSTED else 0, outputs if self.flags & SCORED else 0


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def buffers(vocabulary: int, pitch: int) -> dict[str, Buffer]:
    """What every plan has for Choices. "unadjusted" keeps the logits of rows that are both adjusted and scored."""
    sizes = {"masks": 4 * mask_words(vocabulary), "tallies": 8 * pitch, "unadjusted": 4 * pitch}
    return {name: Buffer(size, "outputs") for name, size in (sizes | {"scores": SCORES.itemsize}).items()}


def read_scores(scores: NDArray[np.void]) -> list[Logprobs | None]:
    most = max(int(scores["listed"].max()), 0)
    columns = scores["listed"], scores["chosen"], scores["ids"][:, :most], scores["logprobs"][:, :most]
    return [
        None if listed < 0 else Logprobs(chosen, tuple(zip(ids[:listed], logprobs, strict=False)))
        for listed, chosen, ids, logprobs in zip(*(column.tolist() for column in columns), strict=True)
    ]
