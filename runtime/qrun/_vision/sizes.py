"""How many tokens an image becomes."""

import math

from qrun._vision.settings import VisionSettings


def token_grid(height: int, width: int, settings: VisionSettings, most_tokens: int) -> tuple[int, int]:
    """Rows and columns of tokens, as the reference chooses them with `most_tokens` for its max_pixels.

    Swapping the sides never changes their product, so an image can be counted before its rotation is known.
    """
    unit = settings.patch * settings.merge
    if settings.side:
        return settings.side // unit, settings.side // unit
    most = min(settings.most_pixels, most_tokens * unit * unit)
    least = min(settings.least_pixels, most)
    sides = height, width
    rows, columns = (round(side / unit) for side in sides)
    if rows * columns * unit * unit > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = (max(1, math.floor(side / shrink / unit)) for side in sides)
    elif rows * columns * unit * unit < max(least, 1):
        grow = math.sqrt(max(least, 1) / (height * width))
        rows, columns = (math.ceil(side * grow / unit) for side in sides)
    if rows * columns <= most_tokens:
        return rows, columns
    # The reference rounds a thin or a small image up past its own limit, but the tower's buffers end there.
    short = min(rows, columns, math.isqrt(most_tokens))
    long = min(max(rows, columns), most_tokens // short)
    return (short, long) if rows <= columns else (long, short)
