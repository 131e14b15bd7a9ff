"""The qrun command on a CPU device that says what a file tells it to, and notes the prompt that it got.

Run it with one sequence at a time and no prefix cache. Past a script's end, the model itself speaks.
"""

import json
import os
from collections import deque
from pathlib import Path

from qrun import _devices
from qrun._cli import main
from qrun._server import running

FOLDER = "QRUN_TEST_SCRIPTS"


class ScriptedDevice:
    def __init__(self, device):
        self._device, self._folder = device, Path(os.environ[FOLDER])
        self._script, self._prompt = deque(), None

    def __getattr__(self, name):
        return getattr(self._device, name)

    def submit(self, step):
        if step.positions[0] == 0:
            self._script, self._prompt = deque(json.loads((self._folder / "script").read_text())), []
        if self._prompt is not None:
            self._prompt += step.tokens.tolist()
            if len(step.output_rows):
                (self._folder / "prompt").write_text(json.dumps(self._prompt))
                self._prompt = None
        self._device.submit(step)

    def collect(self):
        sampled = self._device.collect().copy()
        if len(sampled) and self._script:
            sampled[0] = self._script.popleft()
        return sampled


if __name__ == "__main__":
    running.STALL_SECONDS = 2
    open_device = _devices.open_device
    _devices.open_device = lambda *arguments: ScriptedDevice(open_device(*arguments))
    main()
