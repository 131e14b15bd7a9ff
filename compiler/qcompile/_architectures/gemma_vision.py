"""The vision tower of Gemma 3: SigLIP on a square of fixed size, then a pool, an RMS norm and a projection."""

import math
from dataclasses import replace

import numpy as np

from qcompile._architectures import processor, vision
from qcompile._architectures.builder import COLUMNS, Builder
from qcompile._architectures.decoder import MAX_LAYERS
from qcompile._architectures.vision import CHANNELS, Images, Layer, Unimplemented
from qcompile._architectures.wrappers import PROJECTOR, TOWER
from qcompile._graph import Linear, Pool, Value
from qcompile._json import Settings
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Block, Encoding
from qrun._vision.settings import VisionSettings

DEFAULTS = {
    "model_type": "siglip_vision_model",
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "hidden_act": "gelu_pytorch_tanh",
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
}
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
LAYER = Layer("layer_norm1", QKV, "self_attn.out_proj", "layer_norm2", "mlp.fc1", "mlp.fc2")
PROCESSOR_DEFAULTS = {"image_mean": 0.5, "image_std": 0.5, "resample": processor.BILINEAR}
PAD = 0


def describe(tower: Builder, images: Images, text_width: int) -> VisionSettings:
    config = tower.config
    if config.text("model_type") != DEFAULTS["model_type"] or config.integer("num_channels", CHANNELS) != CHANNELS:
        raise Unimplemented("its vision tower is not SigLIP on RGB")
    settings = _settings(tower, images, text_width)
    tower.epsilon = config.number("layer_norm_eps", 1e-6)
    width = tower.size("hidden_size", (f"{TOWER}.encoder.layers.0.self_attn.q_proj", COLUMNS))
    stream = vision.patches(tower, f"{TOWER}.embeddings.patch_embedding", width, (settings.patch,) * 2)
    stream = vision.placed(tower, f"{TOWER}.embeddings.position_embedding", stream, settings.side // settings.patch)
    size = vision.head_size(tower, width, "num_attention_heads")
    for index in range(config.integer("num_hidden_layers", most=MAX_LAYERS)):
        stream = vision.layer(tower, f"{TOWER}.encoder.layers.{index}", LAYER, stream, size)

    normed = vision.layer_norm(tower, f"{TOWER}.post_layernorm", stream)
    pooled = tower.emit(Pool(Value(PROJECTOR, width), normed, settings.merge**2))
    name = f"{PROJECTOR}.mm_input_projection"
    weight = _transposed(tower.weights.matrix(name, width, text_width))
    tower.emit(Linear(Value(name, text_width), tower.norm(f"{PROJECTOR}.mm_soft_emb_norm", pooled), weight))
    return settings


def _settings(tower: Builder, images: Images, text_width: int) -> VisionSettings:
    side, patch = tower.config.integer("image_size", most=1 << 14), tower.config.integer("patch_size", most=256)
    tokens = images.wrapper.integer("mm_tokens_per_image", 256)
    merge, left_over = divmod(side, patch * math.isqrt(tokens))
    if left_over or math.isqrt(tokens) ** 2 != tokens:
        raise Unimplemented(f"its {tokens} tokens (mm_tokens_per_image) do not divide an image into whole patches")
    options = Settings(PROCESSOR_DEFAULTS | images.processor.values, images.processor.origin)
    if options.flag("do_pan_and_scan"):
        tower.notes.append("Each image is taken whole, without the further crops of the processor's do_pan_and_scan.")
    mean, deviation = processor.normalization(options)
    resample = processor.resampling(options, tower.notes)
    opening, marker = images.marker("<start_of_image>", "boi_token_index", "boi_token_id")
    closing, _ = images.marker("<end_of_image>", "eoi_token_index", "eoi_token_id")
    try:
        _, token = images.marker("<image_soft_token>", "image_token_index", "image_token_id")
    except Unimplemented:  # most GGUF files end just before it, and its embedding is replaced anyway
        token = PAD
    pixels = (patch, merge, 1, mean, deviation, resample, side, side * side, side * side)
    return VisionSettings(*pixels, text_width, token, marker, f"\n\n{opening}", f"{closing}\n\n", mutual=True)


def _transposed(matrix: Matrix) -> Matrix:
    """Groups cannot be turned, so a quantized matrix gives its values in float32."""
    plain = not matrix.encoding.quantized
    encoding = matrix.encoding if plain else Encoding.dense("f32")
    places = np.arange(matrix.columns) if matrix.order is None else np.argsort(matrix.order)

    def read(start: int, stop: int) -> Block:
        blocks = (matrix.read(*span) for span in matrix.spans())
        columns = [(block.codes if plain else block.weights())[:, places[start:stop]] for block in blocks]
        return Block(encoding, np.ascontiguousarray(np.concatenate(columns).T))

    return replace(matrix, rows=matrix.columns, columns=matrix.rows, encoding=encoding, read=read, order=None)
