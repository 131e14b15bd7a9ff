"""A GGUF file's tensors under their Hugging Face names, with what the converter joined or reordered put back."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from qcompile._architectures.wrappers import DRAFTS, UNSEEN
from qcompile._containers import views
from qcompile._containers.gguf_families import Family
from qcompile._containers.tensor import MAX_TENSORS, Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings

Named = Iterator[tuple[str, Tensor]]
LAYER = re.compile(r"blk\.([0-9]{1,9})\.(.*)")
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs": "model.rotary_emb.divisors",
}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_k_b": "self_attn.k_b_proj",
    "attn_v_b": "self_attn.v_b_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",  # in a recurrent layer; any other's is split
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    **{f"nextn.{part}": part for part in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("head", "norm")},
}
LAYER_VECTORS = {
    "attn_sinks.weight": "self_attn.sinks",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ssm_a": "linear_attn.A",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
AS_MATRICES = ("attn_k_b.weight", "attn_v_b.weight", "ffn_gate_inp_shexp.weight")  # stored with more or fewer axes
SPLIT_COPY = "a part of attn_kv_b, which is used instead"


def arrange(
    stored: list[Tensor], family: Family, config: Settings, drafts: int
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the reasons for leaving some out. `drafts` layers follow those of the model itself."""
    tensors: dict[str, Tensor] = {}
    ignored: dict[str, str] = {}
    names, layers = {tensor.name for tensor in stored}, config.integer("num_hidden_layers")
    modules, recurrent = LAYER_MODULES | dict(family.modules), config.items("layer_types", str, [])
    first_unused = layers + any(f"blk.{layers}.nextn.{part}.weight" in names for part in ("eh_proj", "enorm", "hnorm"))
    for tensor in stored:
        if tensor.name.startswith(("v.", "mm.")):
            ignored[tensor.name] = UNSEEN
            continue
        if not (layer := LAYER.fullmatch(tensor.name)):
            module, _, part = tensor.name.rpartition(".")
            found = iter([(f"{MODULES[module]}.{part}" if module in MODULES else tensor.name, tensor)])
        elif first_unused <= (index := int(layer[1])) < layers + drafts:
            ignored[tensor.name] = DRAFTS
            continue
        elif layer[2].startswith(("attn_k_b.", "attn_v_b.")) and f"blk.{index}.attn_kv_b.weight" in names:
            ignored[tensor.name] = SPLIT_COPY
            continue
        else:
            parts = _in_layer(layer[2], tensor, modules, config, recurrent[index : index + 1] == ["linear_attention"])
            found = ((f"model.layers.{index}.{name}", part) for name, part in parts)
        try:
            _add(tensors, found, tensor)
        except CompileError:
            if not (drafts and tensor.name.startswith(f"blk.{layers}.")):
                raise
            ignored[tensor.name] = DRAFTS  # the head will miss it, and be left out
    if family.paired:
        _unpair(tensors, config.integer("num_attention_heads"))
    return tensors, ignored


def _add(tensors: dict[str, Tensor], found: Named, tensor: Tensor) -> None:
    for name, view in found:
        if name in tensors:
            raise tensor.file.damaged(f"it has two tensors for {name}: {tensors[name].name} and {tensor.name}")
        if len(tensors) >= MAX_TENSORS:
            raise tensor.file.damaged(f"its experts make more than {MAX_TENSORS:,} tensors")
        tensors[name] = view


def _in_layer(name: str, tensor: Tensor, modules: dict[str, str], config: Settings, recurrent: bool) -> Named:
    module, _, part = name.rpartition(".")
    if name in AS_MATRICES:
        tensor = replace(tensor, shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
    if name in LAYER_VECTORS:
        yield LAYER_VECTORS[name], tensor
    elif part not in ("weight", "bias", "scale"):
        yield name, tensor  # never part of a weight: the scale of an input or a cache, or else unknown
    elif stacked := re.fullmatch("ffn_(gate|up|down|gate_up)_exps", module):
        yield from _experts(tensor, stacked[1].split("_"), part, config)
    elif single := re.fullmatch(r"ffn_(gate|up|down)\.([0-9]+)", module):  # the first Mixtral files
        yield f"mlp.experts.{single[2]}.{single[1]}_proj.{part}", tensor
    elif joined := _joined(module, config, recurrent):
        for piece, view in zip(joined, _split(tensor, list(joined.values()), part), strict=True):
            yield f"{modules[piece]}.{part}", view
    else:
        yield f"{modules.get(module, module)}.{part}", tensor


def _joined(module: str, config: Settings, recurrent: bool) -> dict[str, int]:
    """The modules whose rows this one holds, and the shares of the rows that they have."""
    hybrid = "linear_num_value_heads" in config
    if module == "attn_qkv" and not recurrent:
        heads, kv_heads = config.integer("num_attention_heads"), config.integer("num_key_value_heads")
        return {"attn_q": heads * (2 if hybrid else 1), "attn_k": kv_heads, "attn_v": kv_heads}  # a hybrid's has gates
    if module == "attn_qkv_gate" and recurrent:
        keys = config.integer("linear_num_key_heads") * config.integer("linear_key_head_dim")
        values = config.integer("linear_num_value_heads") * config.integer("linear_value_head_dim")
        return {"attn_qkv": 2 * keys + values, "attn_gate": values}
    return {"ssm_beta": 1, "ssm_alpha": 1} if module == "ssm_beta_alpha" else {}


def _split(tensor: Tensor, shares: list[int], part: str) -> list[Tensor]:
    if part == "scale" or len(shares) == 1:  # one factor serves all the rows
        return [tensor] * len(shares)
    unit, left_over = divmod(tensor.shape[0], sum(shares))
    if left_over:
        ratio = " : ".join(map(str, shares))
        raise tensor.file.damaged(f"the {tensor.shape[0]} rows of {tensor.name} do not divide as {ratio}")
    return [views.cut(tensor, unit * start, unit * stop) for start, stop in pairwise(accumulate(shares, initial=0))]


def _experts(tensor: Tensor, projections: list[str], part: str, config: Settings) -> Named:
    """Nothing is read: each expert's tensor is a range of the stacked one's bytes."""
    counts = (config.integer(key, 0, least=0) for key in ("num_local_experts", "num_experts", "n_routed_experts"))
    count, rank = max(counts), {"weight": 3, "bias": 2, "scale": 1}[part]
    if (tensor.shape[0], len(tensor.shape)) != (count, rank):
        raise tensor.file.damaged(f"{tensor.name} has the shape {list(tensor.shape)}, but expert_count is {count}")
    size = tensor.size // count
    first = replace(tensor, shape=tensor.shape[1:] or (1,), size=size)
    for projection, piece in zip(projections, _split(first, [1] * len(projections), part), strict=True):
        for index in range(count):
            view = Tensor(piece.name, piece.dtype, piece.shape, piece.file, piece.start + index * size, piece.size)
            yield f"mlp.experts.{index}.{projection}_proj.{part}", view


def _unpair(tensors: dict[str, Tensor], heads: int) -> None:
    """Within a head, stored row 2j is row j, and stored row 2j + 1 is row j + size / 2."""
    query = tensors.get("model.layers.0.self_attn.q_proj.weight")
    size = query.shape[0] // heads if query else 0
    for name, tensor in tensors.items():
        # A shape that does not divide is left for the architecture to refuse.
        moved = re.search(r"\.[qk]_proj\.(weight|bias)$", name) and tensor.size
        if moved and size and size % 2 == 0 and tensor.shape[0] % size == 0:
            order = np.arange(tensor.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
            tensors[name] = replace(tensor, order=order)
