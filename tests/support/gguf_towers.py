"""A multimodal case from `towers` as llama.cpp's converter writes it: a GGUF model, and an mmproj file beside it."""

import json
import re
from pathlib import Path

import gguf

from support import checkpoints, gguf_models, towers

NORMAL, CONTROL, UNUSED = 1, 3, 5


def language_model(case, folder, name="tiny-F32.gguf", markers=3):
    """`markers` counts the image tokens that the vocabulary keeps. Gemma's often lacks the last."""
    config = case.model.config.text_config
    text = checkpoints.random_model(config.model_type, **_arguments(config))
    text.model.load_state_dict(case.model.model.language_model.state_dict())
    text.lm_head.load_state_dict(case.model.lm_head.state_dict())

    def edit(keys, tensors):
        count = towers.OPENING + markers
        words = [case.tokenizer.id_to_token(i) if i < count else f"[PAD{i}]" for i in range(config.vocab_size)]
        kinds = [NORMAL if i < checkpoints.BOS else CONTROL if i < count else UNUSED for i in range(len(words))]
        keys |= {".tokenizer.ggml.tokens": words, ".tokenizer.ggml.token_type": kinds}
        options = json.loads((case.path / "tokenizer_config.json").read_text())
        keys[".tokenizer.chat_template"] = options["chat_template"]
        if case.is_gemma:
            keys["attention.sliding_window_pattern"] = [kind != "full_attention" for kind in config.layer_types]
        else:
            keys["attention.recurrent_layers"] = [kind != "full_attention" for kind in config.layer_types]
            keys["rope.dimension_sections"] = [*keys["rope.dimension_sections"], 0]

    written = gguf_models.convert(folder, config.model_type, model=text, edit=edit).path
    return written.rename(Path(folder) / name)


def mmproj(case, path, *, kind="F32", swapped=False, edit=None):
    """Matrices whose width allows it take the type `kind`, and the case's model gets the values that they then hold."""
    config, vision = case.model.config, case.model.config.vision_config
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers), {}
    for name, parameter in case.model.model.state_dict().items():
        if name.startswith("language_model."):
            continue
        for stored, values in _converted(name, parameter.numpy(), names):
            if swapped:
                stored = re.sub("ffn_(up|down)", lambda found: "ffn_down" if found[1] == "up" else "ffn_up", stored)
            tensors[stored] = values
            if kind != "F32" and values.ndim == 2 and values.shape[1] % 32 == 0 and "embd" not in stored:
                tensors |= gguf_models._quantized(stored, values, kind)
    side = getattr(vision, "image_size", None) or int(vision.num_position_embeddings**0.5) * vision.patch_size
    sizes = {"image_size": side, "patch_size": vision.patch_size, "embedding_length": vision.hidden_size}
    sizes |= {"feed_forward_length": vision.intermediate_size, "block_count": vision.num_hidden_layers}
    sizes |= {"attention.head_count": vision.num_attention_heads, "projection_dim": config.text_config.hidden_size}
    sizes |= {"image_mean": list(case.processor.image_mean), "image_std": list(case.processor.image_std)}
    if case.is_gemma:
        sizes["projector.scale_factor"] = case.model.model.multi_modal_projector.kernel_size
        sizes["attention.layer_norm_epsilon"] = vision.layer_norm_eps
    else:
        sizes |= {"spatial_merge_size": vision.spatial_merge_size, "is_deepstack_layers": [False] * vision.depth}
        sizes["attention.layer_norm_epsilon"] = config.text_config.rms_norm_eps
    keys = {".general.type": "mmproj", "has_vision_encoder": True, "use_gelu": True}
    keys["projector_type"] = "gemma3" if case.is_gemma else "qwen3vl_merger"
    keys |= {f"vision.{key}": value for key, value in sizes.items()}
    if edit:
        edit(keys, tensors)
    return gguf_models.write(Path(path), "clip", keys, tensors)


def _arguments(config):
    return {key: value for key, value in config.to_dict().items() if key not in ("model_type", "dtype")}


def _converted(name, values, names):
    merger = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
    if name.startswith("visual.merger."):
        return [(f"{merger[name.split('.')[2]]}.{name.split('.')[3]}", values)]
    if name == "visual.patch_embed.proj.weight":
        return [("v.patch_embd.weight", values[:, :, 0]), ("v.patch_embd.weight.1", values[:, :, 1])]
    name = name.replace("_weight", ".weight").replace("vision_tower.", "vision_tower.vision_model.")
    return [(names.get_name(name, try_suffixes=(".weight", ".bias")), values + 1 if "soft_emb" in name else values)]
