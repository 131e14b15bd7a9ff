"""The start-up check of a vision tower: the device must reproduce the reference's embeddings of one small image."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrun._artifact import VISION_TEST, Artifact
from qrun._errors import RunError
from qrun._self_test import Answers, Result
from qrun._step import Floats, Indices, Step
from qrun._vision.patches import patches
from qrun._vision.settings import Picture, VisionSettings

_ROWS, _COLUMNS = 2, 3  # not square, so that swapped axes show
TOKENS = _ROWS * _COLUMNS


def image(settings: VisionSettings) -> tuple[Floats, Indices]:
    """Part of the artifact format. Some of it is flat, some graded and some rough, as a photograph is."""
    side = settings.patch * settings.merge
    row, column, channel = np.indices((_ROWS * side, _COLUMNS * side, 3))
    graded = (row * (3 - channel) + column * (1 + channel)) * 60 // side
    rough = (row * 7919 + column * 104729 + channel * 1299709) ** 2 % 251
    levels = np.where(row + column < side, 250 - 90 * channel, graded + rough * (column // side) // 2)
    return patches(Picture(0, _ROWS, _COLUMNS, (levels % 256).astype(np.uint8).tobytes(), b""), settings)


def beside_an_image(step: Step, width: int) -> Step:
    """The same step of text, for a GPU to run through the kernels that it has for steps with images."""
    nowhere, places = np.full_like(step.tokens, -1), step.positions.repeat(2)
    return replace(step, spliced=np.zeros((1, width), np.float32), splices=nowhere, places=places, sights=step.lengths)


def run(artifact: Artifact, target: str, embed: Callable[[Floats, Indices], Floats]) -> Result:
    """Raise RunError on a mismatch."""
    start, settings = time.perf_counter(), artifact.vision_settings()
    assert settings
    answers = Answers.from_bytes(artifact.read(VISION_TEST))
    embeddings, limits = embed(*image(settings))[:, : settings.width], answers.limits(target)
    with np.errstate(all="ignore"):
        errors = answers.errors(embeddings)
        fault = errors.fault(limits, "column", answers.band_width, "embeddings")
    if fault:
        raise RunError(
            f"The self-test failed on {target} in the vision tower: {fault}. This artifact would misread images here. "
            f"Run `qrun {artifact.path} --check` to look for damaged files, and compile it again. "
            "With --text-only it needs no tower."
        )
    return Result(TOKENS, errors.median, limits.median, time.perf_counter() - start)
