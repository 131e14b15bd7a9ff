"""The GGUF file layout. gguf-py's reader makes an array for every token, which takes seconds on a real vocabulary."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from qcompile._containers.tensor import MAX_TENSORS, SHARD, File, Tensor, shard_names
from qcompile._errors import CompileError
from qcompile._json import Settings

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 << 20
MAX_ITEMS = 1 << 23  # in all the metadata's arrays together
MAX_KEYS = 1 << 16
STRING, ARRAY = 8, 9
SCALARS = {0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d"}
# Each type's name, and the weights and bytes in one of its blocks.
TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("E4M3", 1, 1),  # F8_E4M3, named apart from the safetensors type, whose scales are found another way
}
# Known only by name. Writers disagree on Q8_1's size, and llama.cpp has dropped the others.
UNREAD = {4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
UNREAD |= {36: "IQ4_NL_4_4", 37: "IQ4_NL_4_8", 38: "IQ4_NL_8_8"}
BLOCK_BYTES = {name: size for name, _, size in TYPES.values()}


def read_split(path: Path) -> tuple[list[File], Settings, list[Tensor]]:
    """The files, metadata and tensors of a whole model, given any one of its shards."""
    files = [File(path.with_name(name)) for name in shard_names(path.name)]
    parts = [read_file(file) for file in files]
    for number, (file, (metadata, _)) in enumerate(zip(files, parts, strict=True)):
        stored = metadata.integer("split.no", 0, least=0), max(metadata.integer("split.count", 1, least=0), 1)
        if stored != (number, len(files)):
            named = "" if SHARD.fullmatch(path.name) else ", which end like -00001-of-00003.gguf"
            raise CompileError(
                f"{file.path} is shard {stored[0] + 1} of {stored[1]}, which its name does not say. "
                f"Keep the shards together under their original names{named}."
            )
    metadata, tensors = parts[0][0], [tensor for _, part in parts for tensor in part]
    if len(files) > 1 and len(tensors) != metadata.integer("split.tensors.count", len(tensors), least=0):
        raise CompileError(f"The shards of {path} do not come from one model. Download them all again.")
    return files, metadata, tensors


def read_file(file: File) -> tuple[Settings, list[Tensor]]:
    header = _Header(file)
    if header.take(4) != MAGIC:
        raise file.damaged("it does not start with the GGUF signature")
    if (version := header.scalar("<I")) not in (2, 3):
        what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
        raise CompileError(f"{file.path} {what}. Use a little-endian file of version 2 or 3.")
    tensor_count, key_count = header.count(MAX_TENSORS, "tensors"), header.count(MAX_KEYS, "metadata keys")
    values = {header.string(): header.value(header.scalar("<I")) for _ in range(key_count)}
    metadata = Settings(values, str(file.path))
    entries = [header.entry() for _ in range(tensor_count)]
    alignment = metadata.integer("general.alignment", 32)
    data_start, end, tensors = -(-header.position // alignment) * alignment, 0, []
    for name, shape, kind, offset in sorted(entries, key=lambda entry: entry[3]):
        unread = UNREAD.get(kind, f"GGUF type {kind}")  # refused by name once it is needed
        dtype, weights, size = TYPES.get(kind, (unread, 1, 0))
        if not all(shape) or shape[-1] % weights:
            raise file.damaged(f"{name} cannot be {dtype} with the shape {list(shape)}")
        if offset < end or offset % alignment:
            raise file.damaged(f"{name} is misaligned, or overlaps another tensor")
        tensors.append(Tensor(name, dtype, shape, file, data_start + offset, math.prod(shape) // weights * size))
        end = offset + tensors[-1].size
    if tensors:
        file.require(data_start + end)
    return metadata, tensors


class _Header:
    """A cursor over the start of the file, which is read as far as needed."""

    def __init__(self, file: File) -> None:
        self.file, self.data, self.position, self.items = file, b"", 0, 0

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            self.file.require(self.position)
            if self.position > MAX_HEADER_BYTES:
                raise self.file.damaged(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MB")
            wanted = min(2 * self.position + (1 << 16), self.file.size, MAX_HEADER_BYTES)
            self.data += self.file.read(len(self.data), wanted - len(self.data)).tobytes()
        return self.data[start : self.position]

    def scalar(self, layout: str) -> Any:
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def count(self, limit: int, what: str) -> int:
        count: int = self.scalar("<Q")
        if count > limit:
            raise self.file.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.string()
        if kind in SCALARS:
            return self.scalar(SCALARS[kind])
        if kind == ARRAY:
            kind, count = self.scalar("<I"), self.count(MAX_ITEMS - self.items, "more array items")
            self.items += count
            if kind == STRING:
                return [self.string() for _ in range(count)]
            if kind in SCALARS:
                dtype = np.dtype(SCALARS[kind])
                return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        raise self.file.damaged(f"its metadata has a value of the unknown or nested type {kind}")

    def entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self.string()[:200], self.scalar("<I")
        if not 1 <= rank <= 4:
            raise self.file.damaged(f"the tensor {name!r} has {rank} dimensions")
        shape = struct.unpack(f"<{rank}Q", self.take(8 * rank))[::-1]
        return name, shape, self.scalar("<I"), self.scalar("<Q")
