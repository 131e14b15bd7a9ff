"""The qrun command on a CPU device that is slow, overlaps steps as a GPU does, and fails on cue."""

import dataclasses
import time
from collections import deque

import numpy as np

from qrun import RunError, _devices
from qrun._cli import main
from qrun._step import NOT_FINITE

SECONDS_A_STEP = 0.01
# A prompt of just this token makes the device fail, or gives logits that are not finite from a position on.
FAULT, NAN_AT_ONCE, NAN_LATER = 317, 318, 319


class PacedDevice:
    overlaps = True

    def __init__(self, device):
        self._device, self._results, self._sampled = device, deque(), np.zeros(1, np.int32)
        self._first_tokens = {}  # by a sequence's first page

    def __getattr__(self, name):
        return getattr(self._device, name)

    def submit(self, step):
        tokens = np.array([max(self._sampled[-1 - t], 0) if t < 0 else t for t in step.tokens], np.int32)
        owners = step.pages[step.page_starts]
        self._first_tokens |= dict(zip(owners[step.positions == 0], tokens[step.positions == 0], strict=True))
        self._device.submit(dataclasses.replace(step, tokens=tokens))
        self._sampled = self._device.collect().copy()
        for output, row in enumerate(step.output_rows):
            cue = self._first_tokens[owners[row]]
            if cue == FAULT:
                raise RunError("The device fell over.")
            if cue == NAN_AT_ONCE or (cue == NAN_LATER and step.positions[row] >= 5):
                self._sampled[output] = NOT_FINITE
        self._results.append(self._sampled)

    def collect(self):
        time.sleep(SECONDS_A_STEP)
        return self._results.popleft()


if __name__ == "__main__":
    open_device = _devices.open_device
    _devices.open_device = lambda *arguments: PacedDevice(open_device(*arguments))
    main()
