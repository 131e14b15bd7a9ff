"""Uploads the bulky parts of a step's Choices, which go straight to their buffers and so do not shape its graph."""

from functools import cached_property

import numpy as np

from qrun._choices import Choices, Words, mask_words
from qrun._devices.cuda_driver import Driver
from qrun._devices.cuda_memory import Memory
from qrun._plan import Plan

_RECOUNTS = 8  # a step with more than about this many waits for the GPU


class Staging:
    """Pinned memory for one step in flight."""

    def __init__(self, driver: Driver, plan: Plan, memory: Memory) -> None:
        self._driver, self._plan, self._memory = driver, plan, memory
        self._used = 0

    def upload(self, choices: Choices) -> None:
        """The last step that used this memory must be done."""
        self._used, pitch, buffers = 0, self._plan.logits_pitch, self._memory.buffers
        if choices.masks:
            masks = self._take(len(choices.masks) * mask_words(self._plan.vocabulary))
            self._driver.upload(buffers["masks"], np.concatenate(choices.masks, out=masks))
        for recount in choices.recounts:
            row = self._take(recount.words(pitch))
            recount.write(row, pitch)
            self._driver.upload(buffers["tallies"] + recount.row * 8 * pitch, row)

    def _take(self, words: int) -> Words:
        if self._used + words > len(self._pinned):
            self._driver.wait()
            self._used = 0
        self._used += words
        return self._pinned[self._used - words : self._used]

    @cached_property
    def _pinned(self) -> Words:
        """Pinning is slow, so it is left until a step needs it."""
        masks = self._memory.rows["masks"] * mask_words(self._plan.vocabulary)
        return self._driver.allocate_pinned(4 * max(masks, _RECOUNTS * self._plan.logits_pitch)).view(np.uint32)
