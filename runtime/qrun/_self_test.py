"""The start-up check: the device must reproduce the reference's logits, as closely as its rounding allows.

The compiler records the answers with this same module, so both sides summarise logits alike.
"""

import io
import math
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qrun._artifact import SELF_TEST, Artifact
from qrun._errors import RunError
from qrun._step import Indices

Floats = NDArray[np.float32]
Logits = Callable[[list[int], list[int] | None], Floats]

# A step of each size that has kernels of its own. The single tokens cross from one 64-token page to the next.
STEPS = (33, 16, 8, 5, 1, 1, 1, 7)
TOKENS = sum(STEPS)
_MAX_BANDS = 1024

# A limit is its margin times the rounded pass's error, but no less than its floor, which allows for what that pass
# leaves out: the order of sums, and approximate exponentials and sines.
_MEDIAN_MARGIN, _MEDIAN_FLOOR = 3, 0.01
_POSITION_MARGIN, _POSITION_FLOOR = 5, 0.04
_BAND_MARGIN, _BAND_FLOOR = 4, 0.03
_BIAS_MARGIN = 6  # error that all positions share does not average out, and the worst of many bands sees it
_STEADY_POSITIONS = 32  # medians over fewer are noisy, so their limits widen


class Errors(NamedTuple):
    """Relative to the size of the logits."""

    median: float  # over positions
    position: float  # the worst one
    bands: Floats  # each band's median over positions: it shows damage to a few rows of the head

    @staticmethod
    def of(deviations: Floats) -> "Errors":
        by_position = np.sqrt(np.square(deviations).mean(axis=1))
        return Errors(float(_median(by_position)), float(by_position.max()), _median(np.abs(deviations)))


class Route(NamedTuple):
    """What one router did in the reference. Every pass went on with `choices`."""

    choices: Indices  # [tokens, chosen]
    logits: Floats  # [tokens, experts]
    rounded: Mapping[str, tuple[Indices, Floats]]  # by target: what that pass would have chosen, and its logits


@dataclass(frozen=True)
class Answers:
    """Each position's logits, less their mean, times random signs, summed in bands of neighbouring token ids.

    The signs keep distances as they were, on average, and make the sums depend on the order of the logits.
    """

    tokens: list[int]
    signs: NDArray[np.int8]  # [vocabulary]
    sums: Floats  # [tokens, bands]
    noise: Mapping[str, Floats]  # by target: the deviations of a pass that rounds as the target does

    @staticmethod
    def record(
        tokens: Sequence[int], exact: Floats, rounded: Mapping[str, Floats], routes: Sequence[Route] = ()
    ) -> "Answers":
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), exact.shape[1])
        sums = _band_sums(exact, signs)
        noise = {target: _deviations(_band_sums(logits, signs), sums) for target, logits in rounded.items()}
        return Answers(list(tokens), signs, sums, noise)

    def to_bytes(self) -> bytes:
        arrays = {"tokens": np.array(self.tokens, "<i4"), "signs": self.signs, "sums": self.sums}
        arrays |= {f"noise.{target}": noise for target, noise in self.noise.items()}
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:  # a bare ZipInfo has a fixed date
                    np.save(member, array)
        return content.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "Answers":
        with np.load(io.BytesIO(content)) as arrays:
            noise = {name.removeprefix("noise."): arrays[name] for name in arrays if name.startswith("noise.")}
            return Answers(arrays["tokens"].tolist(), arrays["signs"], arrays["sums"], noise)

    def limits(self, target: str) -> Errors:
        noise = Errors.of(self.noise[target])
        widening = max(1, math.sqrt(_STEADY_POSITIONS / len(self.tokens)))
        position = max(_POSITION_MARGIN * noise.position, _POSITION_FLOOR)
        median = max(_MEDIAN_MARGIN * noise.median, _MEDIAN_FLOOR)
        bias = np.sqrt(np.square(self.noise[target].mean(axis=0)).mean())
        bands = _BAND_MARGIN * np.maximum(noise.bands, _median(noise.bands)) + _BIAS_MARGIN * bias
        return Errors(min(widening * median, position), position, widening * np.maximum(bands, _BAND_FLOOR))

    def errors(self, logits: Floats) -> Errors:
        return Errors.of(_deviations(_band_sums(logits, self.signs), self.sums))


@dataclass(frozen=True)
class Result:
    tokens: int
    error: float  # the median over positions, from the worse run
    limit: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.tokens} tokens, error {self.error:.4f} (limit {self.limit:.4f}), {self.seconds:.2f} s"


def run(artifact: Artifact, target: str, logits: Logits) -> Result:
    """Replay the text all at once and in short steps. Raise RunError on a mismatch."""
    start = time.perf_counter()
    answers = Answers.from_bytes(artifact.read(SELF_TEST))
    tokens = answers.tokens
    limits, worst = answers.limits(target), 0.0
    for manner, steps in (("in prefill", None), ("in short steps and decode", _steps(len(tokens)))):
        with np.errstate(all="ignore"):
            errors = answers.errors(logits(tokens, steps))
        if fault := _fault(errors, limits, _band_width(len(answers.signs))):
            raise RunError(
                f"The self-test failed on {target} {manner}: {fault}. This artifact would give wrong answers here. "
                f"Run `qrun {artifact.path} --check` to look for damaged files, and compile it again."
            )
        worst = max(worst, errors.median)
    return Result(len(tokens), worst, limits.median, time.perf_counter() - start)


def _steps(tokens: int) -> list[int]:
    """STEPS, less the longest ones if the model's context cut the text short."""
    steps, excess = [], TOKENS - tokens
    for size in sorted(STEPS, reverse=True) if excess else STEPS:
        if size > excess:
            steps.append(size - excess)
        excess = max(excess - size, 0)
    return steps


def _fault(errors: Errors, limits: Errors, band_width: int) -> str | None:
    if not math.isfinite(errors.position):
        return "the logits are not finite"
    if errors.median > limits.median:
        return f"the logits are {errors.median:.1%} off the reference, and rounding explains {limits.median:.1%}"
    if errors.position > limits.position:
        return f"one position's logits are {errors.position:.1%} off, and rounding explains {limits.position:.1%}"
    band = int(np.argmax(errors.bands / limits.bands))
    if errors.bands[band] > limits.bands[band]:
        where = f"the logits near token id {band * band_width}"
        return f"{where} are {errors.bands[band]:.1%} off, and rounding explains {limits.bands[band]:.1%}"
    return None


def _band_width(vocabulary: int) -> int:
    return -(-vocabulary // _MAX_BANDS)


def _band_sums(logits: Floats, signs: NDArray[np.int8]) -> Floats:
    starts, factors = np.arange(0, len(signs), _band_width(len(signs))), signs.astype(np.float32)
    return np.stack([np.add.reduceat((row - row.mean()) * factors, starts) for row in logits])  # a row stays in cache


def _deviations(sums: Floats, expected: Floats) -> Floats:
    size = np.sqrt(np.square(expected).mean(axis=1, keepdims=True))
    deviations: Floats = (sums - expected) / np.maximum(size, 1e-6)
    return deviations


def _median(values: Floats) -> Floats:
    """Along the first axis. np.median would import numpy.ma, which takes longer than this whole test."""
    middle: Floats = np.sort(values, axis=0)[len(values) // 2]
    return middle
