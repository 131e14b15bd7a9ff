"""Find the language model inside a multimodal checkpoint: its part of the config, and its tensors' usual names."""

import re
from collections.abc import Collection
from typing import Any

from qcompile._architectures import rope
from qcompile._architectures.decoder import FOREIGN_OPTIONS
from qcompile._errors import CompileError
from qcompile._json import Settings

SECTIONS = ("text_config", "llm_config")
INHERITED = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "auto_map", *FOREIGN_OPTIONS)
GENERATES = re.compile(r".*(ForConditionalGeneration|ForCausalLM|ChatModel)")
# These split the rope among three axes. A text token has the same position on all three, which is the plain rope.
# Each is listed as the architecture that it then equals, with the defaults in which its class differs.
_QWEN2_VL = {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
_QWEN2_VL |= {"num_hidden_layers": 80, "num_attention_heads": 64}
THREE_AXES: dict[str, dict[str, Any]] = {
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": {"model_type": "qwen3", "rope_theta": 5e5, "max_position_embeddings": 128000},
}
DEFAULT_TEXT_TYPES = {"llava": "llama", "llava_next": "llama", "idefics3": "llama", "smolvlm": "llama"}
DEFAULT_TEXT_TYPES |= {"mistral3": "mistral", "gemma3": "gemma3", "qwen3_5": "qwen3_5", "qwen3_5_moe": "qwen3_5_moe"}
NOT_CAUSAL = ("paligemma",)  # the wrapper lets a prompt's tokens see those after them
DRAFTING = r"((language_)?model\.)*mtp(_layers)?\..*"
DRAFTS = "drafts further tokens for speculative decoding, in a head that is not used"
TOWER, PROJECTOR = "vision_tower", "multi_modal_projector"
WITHOUT_TOWER = "To compile the model without its vision tower, pass --text-only."
UNSEEN = "for images or sound, which are not taken"
OTHER_SENSES = (
    r"((language_)?model\.)*(visual|vision_(tower|model|encoder|resampler)|audio_tower"
    r"|(multi_modal|mm)_projector|connector|mlp1|image_newline)(\..*)?"
)
_OUTER = r"(_orig_mod\.)?((language_)?model\.)*"
_TOWER_PART = re.compile(rf"{_OUTER}(visual|{TOWER})\.(vision_model\.)?(?P<rest>.*)")
_PROJECTOR_PART = re.compile(rf"{_OUTER}{PROJECTOR}\.(?P<rest>.*)")
_HEAD_PARTS = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
    "embed_tokens.": "embed_tokens.",
}
_HEAD_PART = re.compile(rf"{_OUTER}mtp\.(?P<module>{'|'.join(map(re.escape, _HEAD_PARTS))})(?P<rest>.*)")


def unwrap(config: Settings) -> Settings:
    """The language model's own config. A plain one is returned as it is."""
    outer, classes = config.text("model_type", ""), config.items("architectures", str, [])
    section = next((name for name in SECTIONS if name in config), None)
    flat = outer.removesuffix("_text") in THREE_AXES
    if not flat and (section is None or _is_plain(config, section)):
        return config
    if outer in NOT_CAUSAL:
        raise config.unsupported(f"{outer}, which attends over its prompt in both directions,", "causal attention")
    inner = config.section(section) if section else config
    values = dict.fromkeys(inner.nulls) | {key: config.values[key] for key in INHERITED if key in config} | inner.values
    values["architectures"] = None if all(map(GENERATES.fullmatch, classes)) else classes
    if "tie_word_embeddings" in config:  # older files say so inside, and leave the wrapper's at false
        values["tie_word_embeddings"] = config.flag("tie_word_embeddings") or inner.flag("tie_word_embeddings")
    if not (kind := inner.text("model_type", outer if flat else DEFAULT_TEXT_TYPES.get(outer, ""))):
        raise CompileError(f"{config.origin}: {section} has no model_type. Add the type of the language model.")
    values["model_type"] = kind

    family = THREE_AXES.get(kind.removesuffix("_text"))
    parameters, outside = (_one_axis(each) if family else rope.parameters(each) for each in (inner, config))
    if differing := [key for key, value in outside.items() if parameters.get(key, "default") != value]:
        raise CompileError(
            f"{config.origin}: the rope's {differing[0][:60]} differs between {section} and the top of the file. "
            f"State the rope in {section} alone."
        )
    if family:
        values |= {key: value for key, value in family.items() if values.get(key) is None}
        values["model_type"] = family["model_type"]
    return Settings(values | {"rope_parameters": parameters, "rope_scaling": None}, config.origin)


def usual_names(names: Collection[str], where: str) -> dict[str, str]:
    """For each tensor that lies under another prefix, its name in a plain model, or under TOWER or PROJECTOR."""
    # A name that is taken stays with its owner, and the other tensor is then reported as having no place.
    taken, unique = set(names), {}
    for name, usual in (_language_names(names, where) | _tower_names(names)).items():
        if usual not in taken:
            taken.add(usual)
            unique[name] = usual
    return unique


def head_names(names: Collection[str], layer: int) -> dict[str, str]:
    """Qwen's multi-token head as this layer, which is where DeepSeek and llama.cpp have theirs."""
    own = f"model.layers.{layer}."
    found = {name: match for name in names if "mtp." in name and (match := _HEAD_PART.fullmatch(name))}
    if not found or any(name.startswith(own) for name in names):
        return {}
    usual = {own + _HEAD_PARTS[match["module"]] + match["rest"]: name for name, match in found.items()}
    return {name: new for new, name in usual.items()}


def _tower_names(names: Collection[str]) -> dict[str, str]:
    renamed = {}
    for name in (name for name in names if "vis" in name or PROJECTOR in name):
        if match := _TOWER_PART.fullmatch(name):
            renamed[name] = f"{TOWER}.{match['rest']}"
        elif match := _PROJECTOR_PART.fullmatch(name):
            renamed[name] = f"{PROJECTOR}.{match['rest'].replace('projection_weight', 'projection.weight')}"
    return renamed


def _language_names(names: Collection[str], where: str) -> dict[str, str]:
    others = rf"{OTHER_SENSES}|{DRAFTING}|.*layers\.\d+\..*"
    tables = (name for name in names if "embed_tokens" in name and not re.fullmatch(others, name))
    found = (re.fullmatch(r"(|.*\.)embed_tokens\.\w+", name) for name in tables)
    bodies = sorted({match[1] for match in found if match})
    if not bodies or "model." in bodies:
        return {}
    if len(bodies) > 1:
        listed = " and ".join(f"{body[:100]}embed_tokens" for body in bodies[:2])
        raise CompileError(f"{where} holds several language models, with {listed}. Save the one that you want alone.")
    own = re.compile(rf"{re.escape(bodies[0])}((embed_tokens|layers|norm|rotary_emb)\..*)")
    renamed = {name: f"model.{match[1]}" for name in names if (match := own.fullmatch(name))}
    for name in names:
        prefix, head, part = name.partition("lm_head.")
        if head and prefix and bodies[0].startswith(prefix):
            renamed[name] = head + part
    return renamed


def _is_plain(config: Settings, section: str) -> bool:
    """Whether the section is a leftover. A wrapper's class reads only the section, whatever sizes stand beside it."""
    is_wrapper = config.text("model_type", "") in DEFAULT_TEXT_TYPES
    return "num_hidden_layers" in config and not (is_wrapper and "num_hidden_layers" in config.section(section))


def _one_axis(config: Settings) -> dict[str, Any]:
    parameters = {key: value for key, value in rope.parameters(config).items() if not key.startswith("mrope_")}
    return parameters | ({"rope_type": "default"} if parameters.get("rope_type") == "mrope" else {})
