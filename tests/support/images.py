"""Images, and the settings, templates and reference processors of the two families that take them."""

import base64
import io
from dataclasses import replace

import numpy as np
from PIL import Image
from tokenizers import pre_tokenizers

from qrun._vision.settings import VisionSettings
from support.chat_templates import TEMPLATES, byte_level, make_codec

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


def _parts(image, text="part.text"):
    return (
        "{% macro shown(content) %}{% if content is string %}{{ content | trim }}{% else %}{% for part in content %}"
        f"{{% if part.type == 'image' %}}{image}{{% else %}}{{{{ {text} }}}}{{% endif %}}"
        "{% endfor %}{% endif %}{% endmacro %}"
    )


# With the habits of the real ones. Qwen's shows a tool's images, numbers images on request and trims a whole message.
QWEN_TEMPLATE = (
    "{% set seen = namespace(images=0) %}"
    + _parts(
        "{% set seen.images = seen.images + 1 %}{% if add_vision_id %}Picture {{ seen.images }}: {% endif %}"
        "<|vision_start|><|image_pad|><|vision_end|>"
    )
    + TEMPLATES["qwen_xml"].replace("{{ m.content }}", "{{ shown(m.content) | trim }}")
)
# Gemma's trims each part, and wants turns to alternate.
GEMMA_TEMPLATE = _parts("<start_of_image>", "part.text | trim") + (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "<{{ m.role }}>\n{{ shown(m.content) }}</s>\n{% endfor %}{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
_MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_MARKERS += ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]


def seeing_codec(folder, family, template=None):
    """Of QWEN or GEMMA. Its tokenizer has a token for two newlines, and one for three, as Gemma's has."""
    tokenizer = byte_level(_MARKERS)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.add_tokens(["\n\n", "\n\n\n"])
    names = ("<image_soft_token>", "<start_of_image>") if family.side else ("<|image_pad|>",) * 2
    vision = replace(family, **dict(zip(("token", "marker"), map(tokenizer.token_to_id, names), strict=True)))
    if family.side:
        vision = replace(vision, before="\n\n<start_of_image>", after="<end_of_image>\n\n")
    return make_codec(folder, template or (GEMMA_TEMPLATE if family.side else QWEN_TEMPLATE), tokenizer, vision)
