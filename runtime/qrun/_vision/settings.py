"""How a model takes images, and an image as it reaches the engine. The server's process has no NumPy."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class VisionSettings:
    """Part of the artifact format."""

    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    frames: int  # how many copies of a still image a patch holds
    mean: list[float]  # by channel: a byte b becomes (b / 255 - mean) / deviation
    deviation: list[float]
    resample: Literal["bilinear", "bicubic"]
    side: int  # if set, every image is stretched to a square of this many pixels
    least_pixels: int  # otherwise it keeps its shape, in whole tokens, with an area between these
    most_pixels: int
    width: int  # of an embedding
    token: int  # the id that each of an image's tokens has
    marker: int  # the id that the chat template writes once for each image
    before: str = ""  # the marker's text is replaced by this, the image's tokens, and `after`
    after: str = ""
    axes: bool = False  # whether an image's tokens take positions by row and column, and so use fewer of them
    mutual: bool = False  # whether they all see each other


class Picture(NamedTuple):
    start: int  # where its rows * columns tokens begin in the prompt
    rows: int
    columns: int
    pixels: bytes  # RGB, row by row, already at the size of those tokens
    digest: bytes  # of its size and pixels

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns
