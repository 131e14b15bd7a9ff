"""Images, and the settings, templates and reference processors of the two families that take them."""

import base64
import io

import numpy as np
from PIL import Image

from qrun._vision.settings import VisionSettings

QWEN = VisionSettings(
    16, 2, 2, [0.48, 0.46, 0.41], [0.27, 0.26, 0.28], "bicubic", 0, 64 * 64, 1 << 24, 8, 0, 0, axes=True
)
GEMMA = VisionSettings(7, 4, 1, [0.5] * 3, [0.5] * 3, "bilinear", 56, 0, 0, 8, 0, 0, mutual=True)


def noise(height, width, seed=0, channels=3):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8).squeeze())


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def image_part(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def reference_processor(settings, most_tokens=1 << 16):
    from transformers import Gemma3ImageProcessorPil, Qwen2VLImageProcessorPil

    common = {"image_mean": settings.mean, "image_std": settings.deviation}
    if settings.side:
        return Gemma3ImageProcessorPil(size={"height": settings.side, "width": settings.side}, **common)
    most = min(settings.most_pixels, most_tokens * (settings.patch * settings.merge) ** 2)
    return Qwen2VLImageProcessorPil(
        size={"shortest_edge": settings.least_pixels, "longest_edge": most},
        patch_size=settings.patch,
        merge_size=settings.merge,
        temporal_patch_size=settings.frames,
        **common,
    )
