"""An ONNX file, as nodes that can be followed from outputs to inputs and tensors that stay on disk."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from qcompile._containers.tensor import FLOATS, File, Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile_kernels.encoding import STORAGE, widen

MAX_BYTES = 2 << 30  # protobuf's own limit
MAX_NODES = 1 << 17
INT32, INT64 = 6, 7
FLOAT_TYPES = {1: "F32", 10: "F16", 16: "BF16"}
TYPES = FLOAT_TYPES | {2: "U8", INT32: "I32", 21: "U4", 22: "I4"}
BITS = {"F32": 32, "F16": 16, "BF16": 16, "U8": 8, "I32": 32, "U4": 4, "I4": 4}
DOMAINS = ("", "ai.onnx", "com.microsoft")
REMEDY = "Use a plain export from onnxruntime-genai's model builder, or the model as safetensors or GGUF."


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Settings  # its origin names the file and the node

    def input(self, index: int) -> str:
        """Empty if it is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def allow(self, inputs: int, /, *read: str, **idle: Collection[Any]) -> None:
        """Refuse any further input, and any attribute that is neither read by the caller nor at an idle value."""
        for index in range(inputs, len(self.inputs)):
            if self.inputs[index]:
                raise self.unsupported(f"its input {index} ({self.inputs[index][:100]})")
        for name, value in self.attributes.values.items():
            if name not in read and value not in idle.get(name, ()):
                raise self.unsupported(f"{name[:100]} = {value!r:.60}")

    def unsupported(self, what: str) -> CompileError:
        return CompileError(f"{self.attributes.origin}: {what} is not supported. {REMEDY}")


class Graph:
    """Values go by name. Identities and casts between floats are left out, so their inputs appear in their place."""

    def __init__(self, path: Path) -> None:
        self.file = File(path)
        self.files = {path.name: self.file}
        if self.file.size > MAX_BYTES:
            raise self.file.damaged(f"it is over ONNX's limit of {MAX_BYTES >> 30} GB")
        self._bytes = self.file.read(0, self.file.size).tobytes()
        graph = self._parse()
        self._stored = {str(tensor.name): tensor for tensor in graph.initializer}
        sizes = (len(tensor.raw_data) for tensor in graph.initializer)
        self._earliest = dict(zip((str(t.name) for t in graph.initializer), accumulate(sizes, initial=0), strict=False))
        self._tensors: dict[str, Tensor] = {}
        self._makers: dict[str, Node] = {}
        self._branches: dict[tuple[str, str], str] = {}
        self.inputs = {str(value.name) for value in graph.input} - self._stored.keys()
        names = {name: name for name in ("", *self.inputs, *self._stored)}
        for proto in _in_order(graph.node, names):
            node = self._node(proto, names)
            for name in filter(None, node.outputs):
                if name in names:
                    raise self.file.damaged(f"it defines {name[:200]} twice")
                names[name] = name
                values = node.attributes.values
                if node.kind == "Identity" or (node.kind == "Cast" and values.get("to") in tuple(FLOAT_TYPES)):
                    names[name] = node.input(0)
                elif node.kind == "Constant" and "value" in values:
                    self._stored[name] = proto.attribute[0].t
                else:
                    self._makers[name] = node
            if node.kind == "If":
                self._open_branches(proto, names)
        self.outputs = {str(value.name): names.get(str(value.name), "") for value in graph.output}

    def maker(self, value: str, *kinds: str) -> Node | None:
        """The node that has this value as an output, if it is of one of these kinds."""
        node = self._makers.get(value)
        return node if node and (not kinds or node.kind in kinds) else None

    def expect(self, value: str, *kinds: str) -> Node:
        """The same, for a first output. Anything else there is refused."""
        node, wanted = self._makers.get(value), " or ".join(kinds)
        if not node:
            raise self.unsupported(f"{value[:200] or 'an absent input'} in place of the result of {wanted}")
        if node.kind not in kinds:
            raise node.unsupported(f"this operation, in place of {wanted},")
        if value != node.outputs[0]:
            raise node.unsupported(f"this use of its output {node.outputs.index(value)}")
        return node

    def is_stored(self, value: str) -> bool:
        return value in self._stored

    def integers(self, value: str) -> Any:
        """A small constant, as a number or a list of them. None for anything else."""
        proto = self._stored.get(value)
        if proto is None or proto.data_type not in (INT32, INT64) or len(proto.dims) > 1:
            return None
        dtype, listed = ("<i4", proto.int32_data) if proto.data_type == INT32 else ("<i8", proto.int64_data)
        raw = proto.raw_data
        if len(raw) % np.dtype(dtype).itemsize or max(len(raw), len(listed)) > 1024:
            return None
        numbers = np.frombuffer(raw, dtype).tolist() or list(listed)
        return numbers[0] if numbers and not proto.dims else numbers

    def number(self, value: str) -> float | None:
        """A constant of one float. None for anything else."""
        proto = self._stored.get(value)
        if proto is None or proto.data_type not in FLOAT_TYPES or list(proto.dims) not in ([], [1]):
            return None
        dtype = FLOATS[FLOAT_TYPES[proto.data_type]]
        listed = (
            np.array(proto.float_data[:2], "<f4") if dtype == "f32" else np.array(proto.int32_data[:2]).astype("<u2")
        )
        raw = proto.raw_data or listed.tobytes()
        return (
            float(widen(np.frombuffer(raw, STORAGE[dtype]), dtype)[0]) if len(raw) == STORAGE[dtype].itemsize else None
        )

    def branch(self, value: str, side: str) -> str:
        """The stored tensor that an If gives as this value in its then_branch or else_branch."""
        if not self.is_stored(found := self._branches.get((value, side), "")):
            raise self._makers[value].unsupported(f"a {side} that gives anything but stored tensors")
        return found

    def tensor(self, value: str) -> Tensor:
        """The same object each time."""
        if value not in self._stored:
            if node := self._makers.get(value):
                raise node.unsupported("this operation, in place of a stored tensor,")
            raise self.unsupported(f"{value[:200] or 'an absent input'} in place of a stored tensor")
        if value not in self._tensors:
            self._tensors[value] = self._locate(value[:200], self._stored[value])
        return self._tensors[value]

    def data_files(self) -> set[str]:
        """The files that hold the tensors, from this file's folder."""
        return {self._location(name, proto) for name, proto in self._stored.items() if proto.data_location}

    def unsupported(self, what: str) -> CompileError:
        return CompileError(f"{self.file.path}: {what} is not supported. {REMEDY}")

    def _parse(self) -> Any:
        try:
            from google.protobuf.message import DecodeError
            from onnx import ModelProto
        except ImportError:
            raise CompileError(f"Reading {self.file.path} needs the onnx package. Run `pip install onnx`.") from None
        try:
            model = ModelProto.FromString(self._bytes)
        except (DecodeError, UnicodeDecodeError):
            raise self.file.damaged("it is cut short, or is not an ONNX model") from None
        if not 0 < len(model.graph.node) <= MAX_NODES:
            raise self.file.damaged(f"it has {len(model.graph.node):,} nodes, and must have 1 to {MAX_NODES:,}")
        if model.functions:  # one could redefine an operation
            raise self.unsupported(f"the local function {model.functions[0].name!r:.100}")
        return model.graph

    def _node(self, proto: Any, names: dict[str, str]) -> Node:
        kind = str(proto.op_type if proto.domain in DOMAINS else f"{proto.domain}.{proto.op_type}")[:100]
        label = f"the {kind} node {proto.name!s:.200}"
        # Nodes come after their inputs, unless one is absent or there is a loop.
        if undefined := [name for name in map(str, proto.input) if name not in names]:
            raise self.file.damaged(f"{label} reads {undefined[0][:200]}, which nothing before it makes")
        attributes = {str(attribute.name): _value(attribute) for attribute in proto.attribute}
        inputs, outputs = tuple(names[str(name)] for name in proto.input), tuple(map(str, proto.output))
        return Node(kind, inputs, outputs, Settings(attributes, f"{self.file.path}, {label}"))

    def _open_branches(self, proto: Any, names: dict[str, str]) -> None:
        for side in proto.attribute:
            constants = {tensor.name: tensor for tensor in side.g.initializer}
            copies = {}
            for inner in side.g.node:
                if inner.domain not in DOMAINS or len(inner.output) != 1:
                    continue
                if inner.op_type == "Constant" and [attribute.name for attribute in inner.attribute] == ["value"]:
                    constants[inner.output[0]] = inner.attribute[0].t
                elif inner.op_type == "Identity" and inner.input:
                    copies[inner.output[0]] = inner.input[0]
            for outer, result in zip(proto.output, side.g.output, strict=False):
                source = copies.get(result.name, result.name)
                if source in constants:
                    if (name := f"{outer} ({side.name})") in names:
                        raise self.file.damaged(f"it defines {name[:200]} twice")
                    names[name], self._stored[name], source = name, constants[source], name
                self._branches[str(outer), str(side.name)] = names.get(source, "")

    def _locate(self, name: str, proto: Any) -> Tensor:
        if proto.data_type not in TYPES:
            raise self.unsupported(f"the tensor {name}, of ONNX type {proto.data_type},")
        dtype, shape = TYPES[proto.data_type], tuple(proto.dims)
        if not 1 <= len(shape) <= 3 or min(shape) < 1:
            raise self.file.damaged(f"{name} has the shape {list(shape)!s:.100}")
        size = -(-math.prod(shape) * BITS[dtype] // 8)
        if not proto.data_location:
            return Tensor(name, dtype, shape, self.file, self._find(name, proto, size), size)
        location, entries = self._location(name, proto), {entry.key: str(entry.value) for entry in proto.external_data}
        start, length = entries.get("offset", "0"), entries.get("length", str(size))
        if not re.fullmatch("[0-9]{1,19}", start) or length != str(size):
            raise self.file.damaged(f"the offset or length of {name} does not fit its shape")
        if location not in self.files:
            self.files[location] = File(self.file.path.parent / location)
        self.files[location].require(int(start) + size)
        return Tensor(name, dtype, shape, self.files[location], int(start), size)

    def _location(self, name: str, proto: Any) -> str:
        location = next((str(entry.value) for entry in proto.external_data if entry.key == "location"), "")
        return inside(location, f"{self.file.path}: the data of {name[:200]}")

    def _find(self, name: str, proto: Any, size: int) -> int:
        """Where a tensor's bytes are in this file. Protobuf does not say, but any equal run of bytes will do."""
        content = proto.raw_data or np.array(proto.float_data, "<f4").tobytes()
        if proto.int32_data:
            raise self.unsupported(f"the tensor {name}, stored as a list of numbers instead of raw data,")
        start = self._bytes.find(content, self._earliest.get(name, 0))
        if len(content) != size or start < 0:
            raise self.file.damaged(f"the data of {name} does not fit its shape")
        return start


def _in_order(nodes: Iterable[Any], defined: Container[str]) -> Iterator[Any]:
    """Each node once the caller has `defined` its inputs, and then any others. Older builders do not sort them."""
    waiting: dict[str, list[tuple[Any, Iterator[str]]]] = defaultdict(list)
    for listed in nodes:
        ready: list[tuple[Any, Iterator[str]]] = [(listed, map(str, listed.input))]
        while ready:
            proto, unchecked = ready.pop()
            if missing := next((name for name in unchecked if name not in defined), None):
                waiting[missing].append((proto, unchecked))
                continue
            yield proto
            for name in map(str, proto.output):
                ready += waiting.pop(name, [])
    yield from (proto for stuck in waiting.values() for proto, _ in stuck)


def _value(attribute: Any) -> Any:
    plain = {attribute.FLOAT: attribute.f, attribute.INT: attribute.i, attribute.STRING: attribute.s}
    return list(attribute.ints) if attribute.type == attribute.INTS else plain.get(attribute.type, "...")


def inside(location: str, what: str) -> str:
    """A path that stays in the model's folder. It may be a link, as all files in the Hugging Face cache are."""
    path = PurePosixPath(location.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or not path.parts or not location.isprintable() or len(location) > 255:
        raise CompileError(f"{what} is at {location!r:.200}, which is not a file in that folder. Use another copy.")
    return str(path)
