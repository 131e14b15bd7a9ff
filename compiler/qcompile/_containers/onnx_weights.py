"""The weights of an ONNX graph's projections and embedding, as tensors with one row for each output."""

import math
from dataclasses import dataclass, replace

from qcompile._containers import views
from qcompile._containers.onnx_file import Graph, Node
from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._json import DOWNLOAD_AGAIN

PROJECTIONS = ("MatMulNBits", "MatMul")
Parts = dict[str, Tensor]  # by the last part of their names


@dataclass(frozen=True, eq=False, kw_only=True)
class Codes(Tensor):
    """Integers packed from the low end of each byte. Rows may be padded, and `shape` leaves the padding out."""

    packed_as: str  # U8, or the 4-bit types U4 and I4
    bits: int
    group: int
    zero_stride: int  # from one row's zero points to the next's, in fields


@dataclass(frozen=True)
class Projection:
    source: str  # the value that it multiplies
    parts: Parts

    @property
    def width(self) -> int:
        return self.parts["weight"].shape[0]

    def outputs(self, start: int, stop: int) -> "Projection":
        cut = {part: views.cut(tensor, start, stop) for part, tensor in self.parts.items() if part != "block_index"}
        return Projection(self.source, self.parts | cut)


def is_projection(graph: Graph, value: str) -> bool:
    add = graph.maker(value, "Add")
    return any(map(graph.is_stored, add.inputs)) if add else bool(graph.maker(value, *PROJECTIONS))


def projection(graph: Graph, value: str) -> Projection:
    """A product, perhaps with a bias, perhaps one piece of a fused one."""
    if not (split := graph.maker(value, "Split")):
        return _biased(graph, value)
    split.allow(2, axis=(-1, 2), num_outputs=(len(split.outputs),))
    whole = _biased(graph, split.input(0))
    sizes = (
        graph.integers(split.input(1)) if split.input(1) else [whole.width // len(split.outputs)] * len(split.outputs)
    )
    fits = isinstance(sizes, list) and len(sizes) == len(split.outputs) and min(sizes) > 0 and sum(sizes) == whole.width
    if not fits or "axis" not in split.attributes:
        raise split.unsupported(f"a split of {whole.width} outputs into {sizes!s:.60}")
    index = split.outputs.index(value)
    return whole.outputs(sum(sizes[:index]), sum(sizes[: index + 1]))


def embedding(graph: Graph, value: str, tokens: str) -> Parts:
    """`tokens` names the graph's input."""
    if cut := graph.maker(value, "Slice"):  # drops the padding of the last block
        cut.allow(4)
        value = cut.input(0)
    node = graph.expect(value, "Gather", "GatherBlockQuantized")
    if node.input(1) != tokens or tokens not in graph.inputs:
        raise node.unsupported(f"looking up anything but the input {tokens:.100}")
    if node.kind == "Gather":
        node.allow(2, axis=(0,))
        parts = {"weight": _floats(graph, node.input(0), transposed=False)}
    else:
        parts = _gathered(graph, node)
    if cut:
        weight, (starts, ends, axes) = parts["weight"], (graph.integers(cut.input(index)) for index in (1, 2, 3))
        kept = ends[0] if isinstance(ends, list) and len(ends) == 1 else 0
        padding = weight.group if isinstance(weight, Codes) else 1
        if starts != [0] or axes not in ([-1], [2]) or not 0 <= weight.shape[1] - kept < padding:
            raise cut.unsupported("a slice that drops more than padding")
        parts["weight"] = replace(weight, shape=(weight.shape[0], kept))
    return parts


def same(first: Parts, second: Parts) -> bool:
    """Whether both read the same bytes in the same way."""

    def facts(tensor: Tensor) -> tuple[object, ...]:
        packing = (tensor.packed_as, tensor.group) if isinstance(tensor, Codes) else ()
        return type(tensor), tensor.file, tensor.start, tensor.size, tensor.dtype, tensor.shape, packing

    return {part: facts(t) for part, t in first.items()} == {part: facts(t) for part, t in second.items()}


def _biased(graph: Graph, value: str) -> Projection:
    bias = ""
    if is_projection(graph, value) and (add := graph.maker(value, "Add")):
        add.allow(2)
        value, bias = sorted((add.input(0), add.input(1)), key=graph.is_stored)
    node = graph.expect(value, *PROJECTIONS)
    if node.kind == "MatMul":
        node.allow(2)
        parts = {"weight": _floats(graph, node.input(1), transposed=True)}
    else:
        # accuracy_level only lets onnxruntime round the activations.
        node.allow(5 if bias else 6, "K", "N", "bits", "block_size", "accuracy_level", weight_prepacked=(0,))
        parts, bias = _multiplied(graph, node), bias or node.input(5)
    if bias:
        parts["bias"] = shaped(graph.tensor(bias), tuple(FLOATS), parts["weight"].shape[:1])
    return Projection(node.input(0), parts)


def _floats(graph: Graph, value: str, transposed: bool) -> Tensor:
    if turn := graph.maker(value, "Transpose"):  # how a tied head and embedding share one tensor
        turn.allow(1, perm=([1, 0],))
        value, transposed = turn.input(0), not transposed
    stored = graph.tensor(value)
    stored.expect(tuple(FLOATS), stored.matrix_shape())
    return views.transposed(stored) if transposed else stored


def _multiplied(graph: Graph, node: Node) -> Parts:
    rows, columns = node.attributes.integer("N"), node.attributes.integer("K")
    bits, group = _packing(node)
    blocks = -(-columns // group)
    stored = shaped(graph.tensor(node.input(1)), ("U8",), (rows, blocks * group * bits // 8))
    parts = _quantized(graph, node, stored, columns, bits, group)
    if node.input(4):
        index = graph.tensor(node.input(4))
        padded = index.shape == (blocks * group,)
        parts["block_index"] = shaped(views.cut(index, 0, columns) if padded else index, ("I32",), (columns,))
    return parts


def _gathered(graph: Graph, node: Node) -> Parts:
    node.allow(4, "bits", "block_size", gather_axis=(0,), quantize_axis=(1, -1))
    if reshape := graph.maker(node.input(0), "Reshape"):  # of the head's codes
        reshape.allow(2, allowzero=(0,))
        shape = graph.integers(reshape.input(1))
        if not isinstance(shape, list) or len(shape) != 2 or min(shape) < 1:
            raise reshape.unsupported(f"the shape {shape!s:.60}")
        stored = shaped(graph.tensor(reshape.input(0)), ("U8",), tuple(shape))
    else:
        stored = graph.tensor(node.input(0))
    stored.expect(("U8", "U4", "I4"), stored.matrix_shape())
    bits, group = _packing(node, 128)
    if stored.dtype != "U8" and (bits != 4 or stored.shape[1] % 2):
        raise node.unsupported(f"{stored.dtype} {list(stored.shape)} with bits = {bits}")
    return _quantized(graph, node, stored, stored.size // stored.shape[0] * 8 // bits, bits, group)


def _packing(node: Node, default_group: int | None = None) -> tuple[int, int]:
    bits, group = node.attributes.integer("bits", 4), node.attributes.integer("block_size", default_group)
    if bits not in (2, 4, 8):
        raise node.unsupported(f"bits = {bits}")
    if group % 16 or group > 1 << 16:
        raise node.unsupported(f"block_size = {group}")
    return bits, group


def _quantized(graph: Graph, node: Node, stored: Tensor, columns: int, bits: int, group: int) -> Parts:
    """Both quantized operations take scales as input 2, and perhaps zero points as input 3."""
    rows, blocks = stored.shape[0], -(-columns // group)
    row_bytes = -(-blocks * bits // 8)
    parts = {"block_scales": shaped(graph.tensor(node.input(2)), tuple(FLOATS), (rows, blocks))}
    if node.input(3):
        zeros = graph.tensor(node.input(3))
        if zeros.dtype == stored.dtype == "U8":
            parts["block_zeros"] = shaped(zeros, ("U8",), (rows, row_bytes))
        else:
            dtypes = tuple(FLOATS) if stored.dtype == "U8" else (stored.dtype,)
            parts["block_zeros"] = shaped(zeros, dtypes, (rows, blocks))
    parts["weight"] = Codes(
        *(stored.name, f"NBITS{bits}", (rows, columns), stored.file, stored.start, stored.size),
        packed_as=stored.dtype,
        bits=bits,
        group=group,
        zero_stride=row_bytes * 8 // bits if stored.dtype == "U8" else blocks,
    )
    return parts


def shaped(tensor: Tensor, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
    """Exporters differ in which axes they flatten."""
    if tensor.dtype not in dtypes or math.prod(tensor.shape) != math.prod(shape):
        raise CompileError(
            f"{tensor} is {tensor.dtype} {list(tensor.shape)}, "
            f"but its node needs {' or '.join(dtypes)} {list(shape)}. {DOWNLOAD_AGAIN}"
        )
    return replace(tensor, shape=shape)
