"""Follow an ONNX graph back from its logits, naming each weight by the place where it is used.

Every node on the way must be the one that a Llama-like decoder has there, with no input or attribute that is not
understood. Nodes that are never reached cannot affect the logits. Names of nodes and tensors play no part.
"""

import math
from dataclasses import dataclass
from typing import TypeVar

from qcompile._containers import onnx_weights
from qcompile._containers.onnx_file import Graph, Node
from qcompile._containers.onnx_weights import Parts, Projection, is_projection, projection
from qcompile._containers.tensor import Tensor
from qcompile._json import Settings

NORM, SKIP_NORM = "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"
UNSUPPORTED_INPUTS = {10: "attention_bias", 11: "head_sink", 12: "k_scale", 13: "v_scale"}  # of the attention
ATTENTION_SETTINGS = ("num_heads", "kv_num_heads", "scale", "do_rotary", "qk_norm_epsilon", "local_window_size")
IDLE_ATTENTION: dict[str, tuple[object, ...]] = {
    "causal": (1,),
    "k_quant_type": (b"NONE",),
    "qk_output": (0,),
    "rotary_interleaved": (0,),
    "smooth_softmax": (-1, 0),
    "softcap": (0,),
    "v_quant_type": (b"NONE",),
}
COUNTING = ("Cast", "Gather", "ReduceMax", "ReduceSum", "Shape", "Squeeze", "Sub")  # what makes lengths from the mask

_Fact = TypeVar("_Fact")
Stream = tuple[str, ...]  # the embedding's output, or the two terms of a sum: the earlier stream and an update


@dataclass(frozen=True)
class Decoder:
    tensors: dict[str, Tensor]  # by their Hugging Face names
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    cos: Tensor
    sin: Tensor
    tied: bool


def follow(graph: Graph, names: Settings, context: int) -> Decoder:
    """`names` gives the graph's own names for input_ids, attention_mask, position_ids and logits."""
    return _Walk(graph, names, context).decoder()


class _Walk:
    def __init__(self, graph: Graph, names: Settings, context: int) -> None:
        self.graph, self.names, self.context = graph, names, context
        self.caches: set[str] = set()
        self.epsilon: float | None = None
        self.heads: tuple[int, int, int] | None = None
        self.tables: tuple[str, str] | None = None

    def name(self, role: str) -> str:
        return self.names.text(role, role)

    def decoder(self) -> Decoder:
        graph = self.graph
        if self.name("logits") not in graph.outputs:
            raise graph.unsupported(f"a graph without the output {self.name('logits'):.100}")
        head = projection(graph, graph.outputs[self.name("logits")])
        final_norm, stream = self.norm(self.every_position(head.source))
        layers: list[dict[str, Parts]] = []
        while len(stream) == 2:
            layer: dict[str, Parts] = {}
            layer["post_attention_layernorm"], stream = self.branch(stream, self.mlp(stream[1], layer))
            layer["input_layernorm"], stream = self.branch(stream, self.attention(stream[-1], layer))
            layers.append(layer)
        table = onnx_weights.embedding(graph, stream[0], self.name("input_ids"))
        if not (self.heads and self.tables and self.epsilon):
            raise graph.unsupported("a graph with no layers")

        tied = onnx_weights.same(table, head.parts)
        modules = {"model.embed_tokens": table, "model.norm": final_norm} | ({} if tied else {"lm_head": head.parts})
        for index, layer in enumerate(reversed(layers)):
            modules |= {f"model.layers.{index}.{name}": parts for name, parts in layer.items()}
        tensors = {f"{name}.{part}": tensor for name, parts in modules.items() for part, tensor in parts.items()}
        cos, sin = map(graph.tensor, self.tables)
        return Decoder(tensors, len(layers), *self.heads, self.epsilon, cos, sin, tied)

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
        swapped = is_projection(self.graph, first) and not is_projection(self.graph, second)
        return (second, first) if swapped else (first, second)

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
        self.epsilon = _agreed(node, f"an {key}", self.epsilon, epsilon)

    def mlp(self, value: str, layer: dict[str, Parts]) -> str:
        """Fills in the layer, and returns the value that the MLP reads."""
        graph = self.graph
        down = projection(graph, value)
        product = graph.expect(down.source, "Mul")
        up, activated = sorted((product.input(0), product.input(1)), key=lambda factor: not self.projected(factor))
        silu = graph.expect(activated, "Mul")
        gate, squashed = sorted((silu.input(0), silu.input(1)), key=lambda factor: not self.projected(factor))
        sigmoid = graph.expect(squashed, "Sigmoid")
        for node, inputs in ((product, 2), (silu, 2), (sigmoid, 1)):
            node.allow(inputs)
        if sigmoid.input(0) != gate:
            raise sigmoid.unsupported("an activation other than SiLU")
        layer["mlp.down_proj"] = down.parts
        found = {"mlp.gate_proj": projection(graph, gate), "mlp.up_proj": projection(graph, up)}
        return _shared_source(product, found, layer)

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
        scale = node.attributes.values.get("scale", 0)
        if scale != 0 and not math.isclose(node.attributes.number("scale") ** 2 * size, 1, rel_tol=1e-6):
            raise node.unsupported(f"scale = {scale:.6g} with heads of size {size}")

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
        return _shared_source(node, {f"self_attn.{name}_proj": part for name, part in found.items()}, layer)

    def check_attention(self, node: Node) -> None:
        for index, name in UNSUPPORTED_INPUTS.items():
            if node.input(index):
                raise node.unsupported(f"its input {name}")
        node.allow(16, *ATTENTION_SETTINGS, **IDLE_ATTENTION)
        if 0 <= (window := node.attributes.integer("local_window_size", -1, least=-1)) < self.context:
            raise node.unsupported(f"a sliding window (local_window_size = {window})")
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
            rope.allow(4, interleaved=(0,), num_heads=(0, count), rotary_embedding_dim=(0, size), scale=(1,))
            self.note_rope(rope, rope.input(1), rope.input(2), rope.input(3))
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

    def note_rope(self, node: Node, positions: str | None, cos: str, sin: str) -> None:
        if positions is not None:
            while step := self.graph.maker(positions, "Reshape", "Cast"):
                positions = step.input(0)
            if positions != self.name("position_ids"):
                raise (self.graph.maker(positions) or node).unsupported("a rope at positions other than position_ids")
        self.tables = _agreed(node, "a rope table", self.tables, (cos, sin))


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
