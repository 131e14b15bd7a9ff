"""onnxruntime's fused mixture of experts, in the form that gpt-oss has."""

import math
from dataclasses import replace
from typing import Any

from qcompile._containers import views
from qcompile._containers.onnx_file import Graph, Node
from qcompile._containers.onnx_weights import Codes, Parts, projection, shaped
from qcompile._containers.tensor import FLOATS, Tensor

MIXTURES = ("MoE", "QMoE")
# The inputs that hold the weight, bias, scales and zero points of each projection.
INPUTS: dict[str, dict[str, tuple[int, ...]]] = {
    "MoE": {"gate_up_proj": (2, 3), "down_proj": (4, 5)},
    "QMoE": {"gate_up_proj": (2, 4, 3, 11), "down_proj": (5, 7, 6, 12)},
}
REQUIRED = {"activation_type": b"swiglu", "activation_beta": 1, "normalize_routing_weights": 1, "swiglu_fusion": 1}
READ = (*REQUIRED, "k", "activation_alpha", "swiglu_limit", "expert_weight_bits", "block_size", "accuracy_level")
IDLE = {"use_sparse_mixer": (0,), "swiglu_limit_after_activation": (0,), "quant_type": (b"int",)}
MAX_EXPERTS = 1024


def mixture(graph: Graph, node: Node, layer: dict[str, Parts], for_cpu: bool) -> dict[str, Any]:
    """Fills in the layer, and returns keys of the config. Exports that are not `for_cpu` may shuffle their codes."""
    settings, places = node.attributes, INPUTS[node.kind]
    node.allow(len(node.inputs), *READ, weights_prepacked=(-1, 0), **IDLE)
    for index in set(range(2, len(node.inputs))).difference(*places.values()):
        if node.input(index):
            raise node.unsupported(f"its input {index} ({node.input(index):.100})")
    for key, wanted in REQUIRED.items():
        if settings.values.get(key) != wanted:
            raise node.unsupported(f"{key} = {settings.values.get(key)!r:.60}")
    if node.kind == "QMoE" and not for_cpu and settings.values.get("weights_prepacked") != 0:
        raise node.unsupported("a GPU's prepacked layout (export with qmoe_weights_prepacked=0)")

    flatten = graph.expect(node.input(1), "Reshape")
    flatten.allow(2, allowzero=(0,))
    router = projection(graph, flatten.input(0))
    count, hidden = router.parts["weight"].shape
    if graph.integers(flatten.input(1)) != [-1, count] or router.source != node.input(0):
        raise flatten.unsupported("routing by anything but the experts' own input")
    if count > MAX_EXPERTS:
        raise node.unsupported(f"having {count} experts")
    layer["mlp.gate"] = router.parts
    both = math.prod(graph.tensor(node.input(2)).shape[1:2])
    for name, sizes in (("gate_up_proj", (both, hidden)), ("down_proj", (hidden, both // 2))):
        for index, parts in enumerate(_members(graph, node, places[name], count, *sizes)):
            layer[f"mlp.experts.{index}.{name}"] = parts
    return {
        "num_local_experts": count,
        "num_experts_per_tok": settings.integer("k", 1),
        "swiglu_alpha": float(f"{settings.number('activation_alpha', 1):.7g}"),
        "swiglu_limit": settings.number("swiglu_limit"),
    }


def _members(graph: Graph, node: Node, places: tuple[int, ...], count: int, rows: int, columns: int) -> list[Parts]:
    weight, bias, *tables = map(node.input, places)
    stacks = {"weight": graph.tensor(weight), "bias": shaped(graph.tensor(bias), tuple(FLOATS), (count, rows))}
    if node.kind == "MoE":
        stacks["weight"].expect(tuple(FLOATS), (count, rows, columns))
        return [{part: views.member(stack, index) for part, stack in stacks.items()} for index in range(count)]

    bits, group = node.attributes.integer("expert_weight_bits", 4), node.attributes.integer("block_size", 0, least=0)
    group = group or columns
    if bits not in (2, 4, 8) or not columns or group % 16 or columns % group:
        raise node.unsupported(f"{bits} bits in blocks of {group}, in rows of {columns},")
    if stacks["weight"].shape != (count, rows, columns * bits // 8):  # a prepacked one has its axes swapped
        raise node.unsupported(f"the layout {list(stacks['weight'].shape)} for {count} experts of {rows} x {columns}")
    stacks["weight"].expect(("U8",), stacks["weight"].shape)
    blocks = columns // group
    zero_bytes = -(-blocks * bits // 8)
    stacks["block_scales"] = shaped(graph.tensor(tables[0]), tuple(FLOATS), (count, rows, blocks))
    if tables[1]:
        stacks["block_zeros"] = shaped(graph.tensor(tables[1]), ("U8",), (count, rows, zero_bytes))

    def member(part: str, index: int) -> Tensor:
        view = views.member(stacks[part], index)
        if part != "weight":
            return view
        fields = vars(replace(view, dtype=f"NBITS{bits}", shape=(rows, columns)))
        return Codes(**fields, packed_as="U8", bits=bits, group=group, zero_stride=zero_bytes * 8 // bits)

    return [{part: member(part, index) for part in stacks} for index in range(count)]
