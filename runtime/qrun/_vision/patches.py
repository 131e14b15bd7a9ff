"""A picture as the tower reads it."""

import numpy as np
from numpy.typing import NDArray

from qrun._vision.settings import Picture, VisionSettings


def patches(picture: Picture, settings: VisionSettings) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Each patch's normalized pixels as [channel, frame, row, column], and its (row, column, rows, columns).

    Tokens come row by row, and so do the patches of each.
    """
    rows, columns, merge, side = picture.rows, picture.columns, settings.merge, settings.patch
    image = np.frombuffer(picture.pixels, np.uint8).reshape(rows, merge, side, columns, merge, side, 3)
    by_patch = image.transpose(6, 0, 3, 1, 4, 2, 5).reshape(3, -1, 1, side * side)
    levels = (np.arange(256) * (1 / 255)).astype(np.float32)  # rounded as the reference rounds them
    pixels = np.empty((by_patch.shape[1], 3, settings.frames, side * side), np.float32)
    for channel, (mean, deviation) in enumerate(zip(settings.mean, settings.deviation, strict=True)):
        pixels[:, channel] = ((levels - np.float32(mean)) / np.float32(deviation))[by_patch[channel]]

    row, column, inner_row, inner_column = np.indices((rows, columns, merge, merge)).reshape(4, -1)
    places = np.empty((len(pixels), 4), np.int32)
    places[:, 0], places[:, 1] = row * merge + inner_row, column * merge + inner_column
    places[:, 2:] = rows * merge, columns * merge
    return pixels.reshape(len(pixels), -1), places
