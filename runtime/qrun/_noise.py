"""How far a device's numbers are from the reference's, and how much of that its rounding explains."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A limit is its margin times the rounded pass's error, but no less than its floor, which allows for what that pass
# leaves out: the order of sums, and approximate exponentials and sines.
_MEDIAN_MARGIN, _MEDIAN_FLOOR = 3, 0.01
_POSITION_MARGIN, _POSITION_FLOOR = 5, 0.04
_BAND_MARGIN, _BAND_FLOOR = 4, 0.03
_BIAS_MARGIN = 6  # error that all positions share does not average out, and the worst of many bands sees it
_STEADY_POSITIONS = 32  # medians over fewer are noisy, so their limits widen


class Errors(NamedTuple):
    """Relative to the size of the logits. Deviations are [positions, bands]."""

    median: float  # over positions
    position: float  # the worst one
    bands: Floats  # each band's median over positions: it shows damage to a few rows of a matrix

    @staticmethod
    def of(deviations: Floats) -> "Errors":
        by_position = np.sqrt(np.square(deviations).mean(axis=1))
        return Errors(float(_median(by_position)), float(by_position.max()), _median(np.abs(deviations)))

    @staticmethod
    def allowed(deviations: Floats) -> "Errors":
        """The limits, given the deviations of a pass that rounds as the device does."""
        noise = Errors.of(deviations)
        widening = max(1, math.sqrt(_STEADY_POSITIONS / len(deviations)))
        position = max(_POSITION_MARGIN * noise.position, _POSITION_FLOOR)
        median = max(_MEDIAN_MARGIN * noise.median, _MEDIAN_FLOOR)
        bias = np.sqrt(np.square(deviations.mean(axis=0)).mean())
        bands = _BAND_MARGIN * np.maximum(noise.bands, _median(noise.bands)) + _BIAS_MARGIN * bias
        return Errors(min(widening * median, position), position, widening * np.maximum(bands, _BAND_FLOOR))

    def fault(self, limits: "Errors", item: str, band_width: int, what: str = "logits") -> str | None:
        """`item` is what each of them stands for."""
        if not math.isfinite(self.position):
            return f"the {what} are not finite"
        if self.median > limits.median:
            return f"the {what} are {self.median:.1%} off the reference, and rounding explains {limits.median:.1%}"
        if self.position > limits.position:
            return f"one position's {what} are {self.position:.1%} off, and rounding explains {limits.position:.1%}"
        band = int(np.argmax(self.bands / limits.bands))
        if self.bands[band] > limits.bands[band]:
            where = f"the {what} near {item} {band * band_width}"
            return f"{where} are {self.bands[band]:.1%} off, and rounding explains {limits.bands[band]:.1%}"
        return None


def _median(values: Floats) -> Floats:
    """Along the first axis. np.median would import numpy.ma, which takes longer than the whole self-test."""
    middle: Floats = np.sort(values, axis=0)[len(values) // 2]
    return middle
