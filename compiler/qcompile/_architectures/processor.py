"""How pixels are resized and normalized, from the settings of transformers' image processors."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal

from qcompile._architectures.vision import CHANNELS
from qcompile._json import Settings, read_json

FILES = ("processor_config.json", "preprocessor_config.json")
NESTED = "image_processor"
BILINEAR, BICUBIC = 2, 3  # as Pillow numbers its filters
MAX_PIXELS = 1 << 40


def files(names: Collection[str]) -> list[str]:
    return [name for name in FILES if name in names]


def read(folder: Path) -> Settings:
    """transformers 5 nests the settings in the first file, which outranks the second."""
    newer, older = (folder / name for name in FILES)
    nested = Settings(read_json(newer, optional=True), str(newer)).section(NESTED)
    return nested if nested.values else Settings(read_json(older, optional=True), str(older))


def normalization(processor: Settings) -> tuple[list[float], list[float]]:
    """The mean and deviation of each channel, for bytes that are divided by 255."""
    mean, deviation = [0.0] * CHANNELS, [1.0] * CHANNELS
    if processor.flag("do_normalize", True):
        mean, deviation = _by_channel(processor, "image_mean", -1e4), _by_channel(processor, "image_std", 1e-4)
    factor = processor.number("rescale_factor", 1 / 255, least=1e-6) if processor.flag("do_rescale", True) else 1
    return [each / (255 * factor) for each in mean], [each / (255 * factor) for each in deviation]


def resampling(processor: Settings, notes: list[str]) -> Literal["bilinear", "bicubic"]:
    if (number := processor.integer("resample", least=0, most=5)) not in (BILINEAR, BICUBIC):
        notes.append(f"Images are resized bicubically, and not with the processor's filter (resample = {number}).")
    return "bilinear" if number == BILINEAR else "bicubic"


def areas(processor: Settings, least: int, most: int) -> tuple[int, int]:
    """The bounds on an image's pixels, with these defaults. The oldest spelling outranks the others."""
    size = processor.section("size")

    def bound(old: str, new: str, default: int) -> int:
        places = ((processor, old), (size, new), (size, old))
        return next((settings.integer(key, most=MAX_PIXELS) for settings, key in places if key in settings), default)

    most = bound("max_pixels", "longest_edge", most)
    return min(bound("min_pixels", "shortest_edge", least), most), most


def _by_channel(processor: Settings, key: str, least: float) -> list[float]:
    stated = processor.values[key]
    listed = stated if isinstance(stated, list) else [stated] * CHANNELS
    if len(listed) != CHANNELS or not all(type(each) in (int, float) and least <= each <= 1e4 for each in listed):
        raise processor.invalid(key, f"{CHANNELS} numbers from {least:g} to 10000")
    return [float(each) for each in listed]
