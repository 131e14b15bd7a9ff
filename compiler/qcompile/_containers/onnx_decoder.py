"""Follow an ONNX graph back from its logits, naming each weight by the place where it is used.

Every node on the way must be the one that a decoder of a known family has there, with no input or attribute that is not
understood. Nodes that are never reached cannot affect the logits. Names of nodes and tensors play no part.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from qcompile._containers import onnx_rope, onnx_weights
from qcompile._containers.onnx_experts import MIXTURES, mixture
from qcompile._containers.onnx_file import Graph, Node
from qcompile._containers.onnx_rope import Tables
from qcompile._containers.onnx_weights import Parts, Projection, is_projection, projection
from qcompile._containers.tensor import Tensor
from qcompile._json import Settings

NORM, SKIP_NORM = "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"
UNSUPPORTED_INPUTS = {10: "attention_bias", 12: "k_scale", 13: "v_scale"}  # of the attention
SINKS = 11
ATTENTION_SETTINGS = (
    "softcap",
    "num_heads",
    "kv_num_heads",
    "scale",
    "do_rotary",
    "qk_norm_epsilon",
    "local_window_size",
)
IDLE_ATTENTION: dict[str, tuple[object, ...]] = {
    "causal": (1,),
    "k_quant_type": (b"NONE",),
    "qk_output": (0,),
    "rotary_interleaved": (0,),
    "sliding_window_cache": (0, 1),  # only how onnxruntime stores the cache
    "smooth_softmax": (-1, 0),
    "v_quant_type": (b"NONE",),
}
COUNTING = ("Cast", "Gather", "ReduceMax", "ReduceSum", "Shape", "Squeeze", "Sub")  # what makes lengths from the mask

_Fact = TypeVar("_Fact")
Stream = tuple[str, ...]  # the embedding's output, or the two terms of a sum: the earlier stream and an update


@dataclass(frozen=True)
class Decoder:
    tensors: dict[str, Tensor]  # by their Hugging Face names
    layers: list[tuple[int, Tables]]  # each one's window, or 0, and its rope
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the attention's scores
    embedding_scale: float
    tied: bool
    options: dict[str, Any]  # keys of config.json


def follow(graph: Graph, names: Settings, for_cpu: bool) -> Decoder:
    """`names` gives the graph's own names for input_ids, attention_mask, position_ids and logits."""
    return _Walk(graph, names, for_cpu).decoder()


class _Walk:
    def __init__(self, graph: Graph, names: Settings, for_cpu: bool) -> None:
        self.graph, self.names, self.for_cpu = graph, names, for_cpu
        self.caches: set[str] = set()
        self.options: dict[str, Any] = {}
        self.heads: tuple[int, int, int] | None = None
        self.scale: float | None = None
        self.tables: Tables | None = None  # of the layer that is being followed
        self.layers: list[tuple[int, Tables]] = []

    def name(self, role: str) -> str:
        return self.names.text(role, role)

    def decoder(self) -> Decoder:
        graph = self.graph
        if self.name("logits") not in graph.outputs:
            raise graph.unsupported(f"a graph without the output {self.name('logits'):.100}")
        head = projection(graph, self.uncapped(graph.outputs[self.name("logits")]))
        final_norm, stream = self.norm(self.every_position(head.source))
        layers: list[dict[str, Parts]] = []
        while len(stream) == 2:
            layers.append({})
            stream = self.layer(stream, layers[-1])
        rows, embedding_scale = self.unscaled(stream[0])
        table = onnx_weights.embedding(graph, rows, self.name("input_ids"))
        if not (self.heads and self.scale):
            raise graph.unsupported("a graph with no layers")

        tied = onnx_weights.same(table, head.parts)
        modules = {"model.embed_tokens": table, "model.norm": final_norm} | ({} if tied else {"lm_head": head.parts})
        for index, layer in enumerate(reversed(layers)):
            modules |= {f"model.layers.{index}.{name}": parts for name, parts in layer.items()}
        tensors = {f"{name}.{part}": tensor for name, parts in modules.items() for part, tensor in parts.items()}
        return Decoder(tensors, self.layers[::-1], *self.heads, self.scale, embedding_scale, tied, self.options)

    def layer(self, stream: Stream, layer: dict[str, Parts]) -> Stream:
        """Fills in the layer, and returns the stream before it. Gemma 2 has a norm after each block too."""
        sandwich = bool(self.graph.maker(stream[1], NORM))

        def block_result(value: str, norm: str) -> str:
            if not sandwich:
                return value
            node = self.graph.expect(value, NORM)
            layer[norm] = self.plain_norm(node)
            return node.input(0)

        normed = self.mlp(block_result(stream[1], "post_feedforward_layernorm"), layer)
        layer["pre_feedforward_layernorm" if sandwich else "post_attention_layernorm"], stream = self.branch(
            stream, normed
        )
        normed = self.attention(block_result(stream[-1], "post_attention_layernorm"), layer)
        layer["input_layernorm"], stream = self.branch(stream, normed)
        return stream

    def note(self, node: Node, **options: Any) -> None:
        for key, value in options.items():
            if self.options.setdefault(key, value) != value:
                raise node.unsupported(f"{key} that differs between nodes ({value} and {self.options[key]})")

    def unscaled(self, value: str) -> tuple[str, float]:
        """The value that is multiplied by a constant to make this one, and that constant."""
        if not (product := self.graph.maker(value, "Mul")):
            return value, 1.0
        product.allow(2)
        value, constant = sorted((product.input(0), product.input(1)), key=self.graph.is_stored)
        if (factor := self.graph.number(constant)) is None:
            raise product.unsupported("multiplying by anything but one number")
        return value, factor

    def uncapped(self, logits: str) -> str:
        self.options["final_logit_softcapping"] = None
        if not self.graph.maker(logits, "Mul"):
            return logits
        value, cap = self.unscaled(logits)
        tanh = self.graph.expect(value, "Tanh")
        quotient = self.graph.expect(tanh.input(0), "Div")
        tanh.allow(1)
        quotient.allow(2)
        if self.graph.number(quotient.input(1)) != cap or not cap > 0:
            raise quotient.unsupported("a soft cap that is not c * tanh(x / c)")
        self.options["final_logit_softcapping"] = cap
        return quotient.input(0)

    def every_position(self, value: str) -> str:
        """An export may keep only the last position for its head."""
        if not (restore := self.graph.maker(value, "Unsqueeze")):
            return value
        pick = self.graph.expect(restore.input(0), "Gather")
        restore.allow(2)
        pick.allow(2, "axis")
        axis, index = pick.attributes.values.get("axis"), self.graph.integers(pick.input(1))
        if (axis, index, self.graph.integers(restore.input(1))) != (1, -1, [1]):
            raise pick.unsupported("picking anything but the last position")
        return pick.input(0)

    def stream(self, value: str) -> Stream:
        node = self.graph.maker(value, SKIP_NORM, "Add")
        if not node or node.outputs.index(value) != (0 if node.kind == "Add" else 3):
            return (value,)
        if node.kind == "Add":
            node.allow(2)
        else:
            node.allow(3, "epsilon")
        return self.terms(node)

    def terms(self, node: Node) -> Stream:
        first, second = node.input(0), node.input(1)
        swapped = self.is_update(first) and not self.is_update(second)
        return (second, first) if swapped else (first, second)

    def is_update(self, value: str) -> bool:
        return is_projection(self.graph, value) or bool(self.graph.maker(value, NORM, *MIXTURES))

    def branch(self, stream: Stream, normed: str) -> tuple[Parts, Stream]:
        """The norm that begins the update of `stream`, and the stream before that update."""
        weight, before = self.norm(normed)
        if len(stream) != 2 or before != self.stream(stream[0]):
            other = self.graph.maker(stream[0]) if len(self.stream(stream[0])) == 1 else None
            raise (other or self.graph.expect(normed, NORM, SKIP_NORM)).unsupported("this wiring of the residual")
        return weight, before

    def norm(self, value: str) -> tuple[Parts, Stream]:
        node = self.graph.expect(value, NORM, SKIP_NORM)
        if node.kind == NORM:
            return self.plain_norm(node), self.stream(node.input(0))
        node.allow(3, "epsilon")
        self.note_epsilon(node, "epsilon", 1e-12)
        return {"weight": self.graph.tensor(node.input(2))}, self.terms(node)

    def plain_norm(self, node: Node) -> Parts:
        node.allow(2, "epsilon", "stash_type", axis=(-1, 2))
        self.note_epsilon(node, "epsilon", 1e-5)
        return {"weight": self.graph.tensor(node.input(1))}

    def note_epsilon(self, node: Node, key: str, default: float) -> None:
        epsilon = float(f"{node.attributes.number(key, default):.7g}")  # as it was before it became a float32
        self.options["rms_norm_eps"] = _agreed(node, f"an {key}", self.options.get("rms_norm_eps"), epsilon)

    def mlp(self, value: str, layer: dict[str, Parts]) -> str:
        """Fills in the layer, and returns the value that the MLP reads."""
        graph = self.graph
        if graph.maker(value, *MIXTURES):
            node = graph.expect(value, *MIXTURES)
            self.note(node, **mixture(graph, node, layer, self.for_cpu))
            return node.input(0)
        down = projection(graph, value)
        product = graph.expect(down.source, "Mul")
        product.allow(2)
        up, activated = sorted((product.input(0), product.input(1)), key=lambda factor: not self.projected(factor))
        gate, activation = self.activation(activated)
        self.note(product, hidden_act=activation, hidden_activation=activation)
        layer["mlp.down_proj"] = down.parts
        found = {"mlp.gate_proj": projection(graph, gate), "mlp.up_proj": projection(graph, up)}
        return _shared_source(product, found, layer)

    def activation(self, value: str) -> tuple[str, str]:
        """Its input, and its name in a config."""
        node = self.graph.expect(value, "Mul", "Gelu", "FastGelu")
        if node.kind != "Mul":
            node.allow(1, approximate=(b"tanh",))
            if node.kind == "Gelu" and "approximate" not in node.attributes:
                raise node.unsupported("the exact GELU")
            return node.input(0), "gelu_pytorch_tanh"
        gate, squashed = sorted((node.input(0), node.input(1)), key=lambda factor: not self.projected(factor))
        sigmoid = self.graph.expect(squashed, "Sigmoid")
        node.allow(2)
        sigmoid.allow(1)
        if sigmoid.input(0) != gate:
            raise sigmoid.unsupported("an activation other than SiLU or GELU")
        return gate, "silu"

    def projected(self, value: str) -> bool:
        return is_projection(self.graph, value) or bool(self.graph.maker(value, "Split"))

    def attention(self, value: str, layer: dict[str, Parts]) -> str:
        output = projection(self.graph, value)
        layer["self_attn.o_proj"] = output.parts
        node = self.graph.expect(output.source, "GroupQueryAttention")
        self.check_attention(node)
        heads, kv_heads = node.attributes.integer("num_heads"), node.attributes.integer("kv_num_heads")
        size = output.parts["weight"].shape[1] // heads
        self.heads = _agreed(node, "a count or size of heads", self.heads, (heads, kv_heads, size))
        scale = node.attributes.number("scale", 0, least=0) or float(np.float32(max(size, 1) ** -0.5))
        self.scale, self.tables = _agreed(node, "a scale", self.scale, scale), None
        self.note(node, attn_logit_softcapping=node.attributes.number("softcap", 0, least=0) or None)
        if node.input(SINKS):
            layer["self_attn"] = {"sinks": self.graph.tensor(node.input(SINKS))}

        rotates = node.attributes.flag("do_rotary")
        if rotates:
            self.note_rope(node, node.input(9) or None, node.input(7), node.input(8))
        widths = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
        if node.input(1) or not rotates:
            found = {
                "q": self.query_or_key(node.input(0), "q", rotates, layer),
                "k": self.query_or_key(node.input(1), "k", rotates, layer),
                "v": projection(self.graph, node.input(2)),
            }
        else:
            packed, key, end = projection(self.graph, node.input(0)), widths["q"], sum(widths.values())
            if not size or packed.width != end or node.input(2):
                raise node.unsupported(f"a packed input of width {packed.width}, where {end} is needed,")
            edges = (0, key, key + widths["k"], end)
            found = {name: packed.outputs(*edges[index : index + 2]) for index, name in enumerate("qkv")}
        for name, index in (("q", 14), ("k", 15)):
            if node.input(index):
                if not rotates or f"self_attn.{name}_norm" in layer:
                    raise node.unsupported(f"a {name} norm after a rope or another norm")
                self.note_epsilon(node, "qk_norm_epsilon", 1e-6)
                layer[f"self_attn.{name}_norm"] = {"weight": self.graph.tensor(node.input(index))}
        if wrong := [name for name in widths if found[name].width != widths[name]]:
            raise node.unsupported(f"a {wrong[0]} input of width {found[wrong[0]].width}, not {widths[wrong[0]]},")
        assert self.tables
        self.layers.append((max(node.attributes.integer("local_window_size", -1, least=-1), 0), self.tables))
        return _shared_source(node, {f"self_attn.{name}_proj": part for name, part in found.items()}, layer)

    def check_attention(self, node: Node) -> None:
        for index, name in UNSUPPORTED_INPUTS.items():
            if node.input(index):
                raise node.unsupported(f"its input {name}")
        node.allow(16, *ATTENTION_SETTINGS, **IDLE_ATTENTION)
        if node.attributes.values.get("local_window_size") == 0:
            raise node.unsupported("local_window_size = 0")
        for cache in filter(None, (node.input(3), node.input(4))):
            if cache in self.caches or cache not in self.graph.inputs:
                raise node.unsupported(f"a computed or shared cache ({cache:.100})")
            self.caches.add(cache)
        for length in (node.input(5), node.input(6)):
            while step := self.graph.maker(length, *COUNTING):
                if any(self.graph.integers(other) not in (1, [1]) for other in step.inputs[1:]):
                    raise step.unsupported("this way to count the tokens")
                length = step.input(0)
            if length not in self.graph.inputs:
                raise (self.graph.maker(length) or node).unsupported("a length that does not come from the mask")

    def query_or_key(self, value: str, name: str, rotated_later: bool, layer: dict[str, Parts]) -> Projection:
        graph = self.graph
        assert self.heads
        count, size = self.heads[name == "k"], self.heads[2]
        if not rotated_later:
            rope = graph.expect(value, "RotaryEmbedding")
            rope.allow(4, "rotary_embedding_dim", interleaved=(0,), num_heads=(0, count), scale=(1,))
            tables = self.note_rope(rope, rope.input(1), rope.input(2), rope.input(3))
            turned = rope.attributes.integer("rotary_embedding_dim", 0, least=0) or size
            if turned != 2 * tables.short[0].shape[-1]:
                raise rope.unsupported(f"turning {turned} values by a table of {tables.short[0].shape[-1]} columns")
            value = rope.input(0)
        if graph.maker(value, "Reshape"):
            norm = graph.expect(self.reshaped(value, count * size), NORM)
            layer[f"self_attn.{name}_norm"] = self.plain_norm(norm)
            value = self.reshaped(norm.input(0), size)
        return projection(graph, value)

    def reshaped(self, value: str, width: int) -> str:
        node = self.graph.expect(value, "Reshape")
        node.allow(2, allowzero=(0,))
        if (shape := self.graph.integers(node.input(1))) != [0, -1, width]:
            raise node.unsupported(f"the shape {shape!s:.60}")
        return node.input(0)

    def note_rope(self, node: Node, positions: str | None, cos: str, sin: str) -> Tables:
        inputs = self.name("attention_mask"), self.name("position_ids")
        found = onnx_rope.tables(self.graph, node, (cos, sin), positions, inputs)
        if self.tables not in (None, found):
            raise node.unsupported("a rope table that differs between the queries and the keys")
        self.tables = found
        return found


def _agreed(node: Node, what: str, known: _Fact | None, found: _Fact) -> _Fact:
    if known not in (None, found):
        raise node.unsupported(f"{what} that differs between nodes ({found!s:.100} and {known!s:.100})")
    return found


def _shared_source(node: Node, projections: dict[str, Projection], layer: dict[str, Parts]) -> str:
    sources = {found.source for found in projections.values()}
    if len(sources) > 1:
        raise node.unsupported("joining projections of different values")
    layer |= {name: found.parts for name, found in projections.items()}
    return sources.pop()
