"""What the tuner may choose for a projection. They are launch arguments, and none changes a bit of a result."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from qcompile_kernels.cpu.layout import PANEL
from qcompile_kernels.encoding import Encoding
from qcompile_kernels.tuning import Card

DECODE_TOKENS, PREFILL_TOKENS = 1, 192
MOST_ABREAST = 4
LEAST_TASKS = 2  # for each core, so that reading abreast leaves none idle
ANY_CPU = Card("any", 1)  # what a plan is for, unless it is tuned to one machine


class Reading(NamedTuple):
    """How decode gets its weights from memory."""

    prefetch: int = 8192  # bytes ahead; 0 leaves it to the hardware
    abreast: int = 1  # panels that a lone token reads at once; 0 leaves both to the kernel's instruction set

    def __str__(self) -> str:
        return f"prefetch {self.prefetch}, {self.abreast} abreast" if self.abreast else "by instruction set"


AVX2_READING = Reading(1024, 3)  # only there is reading abreast known to be faster


class Run(NamedTuple):
    """How prefill is cut into tasks."""

    tokens: int = 96  # that one task multiplies by its panel

    def __str__(self) -> str:
        return f"run {self.tokens}"


@dataclass(frozen=True)
class Scheduling:
    family: ClassVar[str] = "cpu projection"
    templates: ClassVar[tuple[str, ...]] = tuple(
        f"cpu/{name}" for name in ("project.h", "dot.h", "decode.h", "quantized.c.jinja", "dense.c.jinja")
    )

    rows: int
    columns: int
    encoding: Encoding

    @property
    def shape(self) -> str:
        return f"{self.rows}x{self.kin}"

    @property
    def kin(self) -> str:
        return f"{self.columns} {self.encoding}"

    def space(self, tokens: int, card: Card) -> list[Reading] | list[Run]:
        if tokens > DECODE_TOKENS:
            return [Run(), Run(48), Run(192), Run(24)]  # multiples of every set's largest tile
        if card == ANY_CPU:
            return [Reading(abreast=0)]
        alone = [Reading(), Reading(4096), Reading(0)]
        abreast = [AVX2_READING, Reading(0, 4), Reading(0, 3), Reading(4096, 3), Reading(4096, 2), Reading(0, 2)]
        abreast = [each for each in abreast if self.rows >= PANEL * each.abreast * LEAST_TASKS * card.processors]
        return abreast + alone if card.capability.endswith("avx2") else alone + abreast
