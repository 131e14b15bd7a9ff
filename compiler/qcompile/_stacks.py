"""The other names and shapes under which checkpoints hold experts and per-head matrices, made into the usual ones.

An architecture asks for model.layers.L.mlp.gate and model.layers.L.mlp.experts.N.{gate,up,gate_up,down}_proj.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from qcompile._containers import views
from qcompile._containers.tensor import FLOATS, MAX_TENSORS, Tensor

_LAYER = r"(?P<layer>model\.layers\.\d+)"
_ROUTER = re.compile(rf"{_LAYER}\.(block_sparse_moe\.gate|mlp\.router(\.linear)?)\.(?P<part>.*)")
# Unsloth's gpt-oss has a list of modules for each projection.
_LISTED = re.compile(rf"{_LAYER}\.mlp\.experts\.(?P<matrix>(gate_up|down)_proj)s\.(?P<index>\d+)\.(?P<part>.*)")
_MIXTRAL = re.compile(rf"{_LAYER}\.(block_sparse_moe|mlp)\.experts\.(?P<index>\d+)\.(?P<matrix>w[123])\.(?P<part>.*)")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
# MLX stacks each tensor of a module. transformers and gpt-oss have no module, and mark the parts with suffixes.
# Some fine-tunes of gpt-oss were saved with a spare _blocks before those.
_STACK = re.compile(
    rf"{_LAYER}\.(block_sparse_moe|mlp)\.(switch_mlp|experts)\.(?P<matrix>(gate|up|gate_up|down)_proj)"
    r"(\.(?P<part>\w+)|(_blocks)?_(?P<suffix>bias|blocks|scales|scale_inv|activation_scale))?"
)
_PER_HEAD = re.compile(rf"{_LAYER}\.self_attn\.(?P<matrix>embed_q|unembed_out)\.(?P<part>\w+)")  # MLX's kv_b_proj
_PER_HEAD_NAMES = {"embed_q": "k_b_proj", "unembed_out": "v_b_proj"}
_HINT = re.compile(r"block_sparse_moe|router|switch_mlp|experts\.\D|\.w[123]\.|embed_q|unembed_out")


def usual_tensors(name: str, tensor: Tensor, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """What a tensor holds, under the usual names. `names` are all the checkpoint's."""
    if not _HINT.search(name):  # far quicker than the patterns, and there may be 300,000 tensors
        yield name, tensor
    elif match := _ROUTER.fullmatch(name):
        yield f"{match['layer']}.mlp.gate.{match['part']}", tensor
    elif match := _MIXTRAL.fullmatch(name):
        yield f"{match['layer']}.mlp.experts.{match['index']}.{_MIXTRAL_NAMES[match['matrix']]}.{match['part']}", tensor
    elif match := _LISTED.fullmatch(name):
        yield f"{match['layer']}.mlp.experts.{match['index']}.{match['matrix']}.{match['part']}", tensor
    elif (match := _PER_HEAD.fullmatch(name)) and len(tensor.shape) == 3:
        heads, rows, columns = tensor.shape
        flat = replace(tensor, shape=(heads * rows, columns))
        yield f"{match['layer']}.self_attn.{_PER_HEAD_NAMES[match['matrix']]}.{match['part']}", flat
    elif (match := _STACK.fullmatch(name)) and tensor.shape and 0 < tensor.shape[0] <= min(tensor.size, MAX_TENSORS):
        part = match["part"] or (match["suffix"] or "weight").replace("scale_inv", "weight_scale_inv")
        # Only gpt-oss has these biases, and its unquantized experts are [inputs, outputs].
        flipped = f"{name}_bias" in names and tensor.dtype in FLOATS
        for index in range(tensor.shape[0]):
            member = views.member(tensor, index)
            usual = f"{match['layer']}.mlp.experts.{index}.{match['matrix']}.{part}"
            yield usual, views.transposed(member) if flipped else member
    else:
        yield name, tensor
