"""The vision tower of Qwen3.5 and Qwen3.6. An image keeps its shape, and its tokens take a position on three axes."""

import math

import numpy as np
from numpy.typing import NDArray

from qcompile._architectures import processor, rope, vision
from qcompile._architectures.builder import COLUMNS, Builder
from qcompile._architectures.decoder import MAX_LAYERS
from qcompile._architectures.vision import CHANNELS, Images, Layer, Unimplemented
from qcompile._architectures.wrappers import TOWER
from qcompile._errors import CompileError
from qcompile._graph import Merge, Value
from qcompile._json import Settings
from qrun._vision.settings import VisionSettings

DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "num_heads": 16,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "num_position_embeddings": 2304,
}
LAYER = Layer("norm1", ("attn.qkv",), "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
# What the published models state, for a checkpoint without a processor. The bounds are in tokens.
PUBLISHED = {"image_mean": 0.5, "image_std": 0.5}
PUBLISHED_TOKENS = (64, 16384)
# What a processor that leaves a key out gets from its class, which is Qwen2-VL's.
CLASS_DEFAULTS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": processor.BICUBIC,
}
CLASS_PIXELS = (56 * 56, 28 * 28 * 1280)
SECTIONS = [11, 11, 10]


def describe(tower: Builder, images: Images, text_width: int) -> VisionSettings:
    config = tower.config
    if config.items("deepstack_visual_indexes", int, []):
        raise Unimplemented("its vision tower also feeds later layers (deepstack), which is not supported")
    if config.integer("in_channels", CHANNELS) != CHANNELS:
        raise Unimplemented("its vision tower does not take RGB")
    settings = _settings(tower, images, text_width)
    side = math.isqrt(config.integer("num_position_embeddings"))
    width = tower.size("hidden_size", (f"{TOWER}.blocks.0.attn.qkv", COLUMNS))
    stream = vision.patches(tower, f"{TOWER}.patch_embed.proj", width, (settings.frames, *[settings.patch] * 2))
    stream = vision.placed(tower, f"{TOWER}.pos_embed", stream, side)

    size = vision.head_size(tower, width, "num_heads")
    turning = Settings(rope.parameters(config), config.origin)
    if size % 4 or turning.text("rope_type", "axial") not in ("axial", "default"):
        raise Unimplemented("its vision tower's rope is not supported")
    turns = turning.number("rope_theta", 10000, least=1.001) ** -(np.arange(size // 4) / (size // 4))
    for index in range(config.integer("depth", most=MAX_LAYERS)):
        stream = vision.layer(tower, f"{TOWER}.blocks.{index}", LAYER, stream, size, turns.astype(np.float32))

    name, merged_width = f"{TOWER}.merger", width * settings.merge**2
    merged = tower.emit(Merge(Value(name, merged_width), vision.layer_norm(tower, f"{name}.norm", stream)))
    hidden = vision.activated(tower, tower.linear(f"{name}.linear_fc1", merged, merged_width, bias=True), "gelu")
    tower.linear(f"{name}.linear_fc2", hidden, text_width, bias=True)
    return settings


def axes(text_rope: Settings, count: int) -> NDArray[np.int32]:
    """The frequencies are dealt to the three axes in turn. The first takes the places that the others do not fill."""
    sections = text_rope.items("mrope_section", int, SECTIONS)
    if len(sections) < 3 or min(sections) < 0:
        raise text_rope.invalid("mrope_section", "a list of three counts")
    dealt = np.zeros(count, np.int32)
    for axis in (1, 2):
        dealt[axis : 3 * min(sections[axis], count) : 3] = axis
    return dealt


def _settings(tower: Builder, images: Images, text_width: int) -> VisionSettings:
    stated, sizes = images.processor, []
    for own, key in (("patch_size",) * 2, ("spatial_merge_size", "merge_size"), ("temporal_patch_size",) * 2):
        sizes.append(size := tower.config.integer(own, most=256))
        if stated.integer(key, size) != size:
            raise CompileError(f"{stated.origin}: {key} is not the vision tower's {own}, {size}. Correct it.")
    patch, merge, frames = sizes
    if "image_processor_type" in stated:
        filled, (least, most) = CLASS_DEFAULTS | stated.values, CLASS_PIXELS
    else:
        filled = CLASS_DEFAULTS | PUBLISHED | stated.values
        least, most = (tokens * (patch * merge) ** 2 for tokens in PUBLISHED_TOKENS)
    options = Settings(filled, stated.origin)
    mean, deviation = processor.normalization(options)
    least, most = processor.areas(options, least, most)
    resample = processor.resampling(options, tower.notes)
    _, token = images.marker("<|image_pad|>", "image_token_id")
    return VisionSettings(
        patch, merge, frames, mean, deviation, resample, 0, least, most, text_width, token, token, axes=True
    )
