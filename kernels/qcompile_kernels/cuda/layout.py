"""How weights lie in GPU memory. Decode, prefill and the embedding all read this one layout.

A matrix is [strip of 16 rows][chunk of 128 columns], and a chunk is contiguous:

    codes    for each plane: [span of 64 columns][vector][lane][up to 4 words]
    tables   scales, offsets, outer scales and outer offsets, as far as the encoding has them.
             Each is [group][row % 8][row // 8], in the source's type

Codes are in the order of the A operand of mma.m16n8k16, which is also wgmma's register operand. In a span,
lane `4 * (row % 8) + column % 8 // 2` holds 16 pairs of neighbouring columns, and the pair of a weight is
`2 * (column // 8) + row // 8`. A word holds 16 // bits consecutive pairs, lowest bits first, with the even
columns in its low half and the odd ones in its high half: one shift and one mask give a pair. Widths that do
not divide 16 are split into planes that do, low bits first. A float32 pair takes two words.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qcompile_kernels.encoding import STORAGE, Array, Block, Encoding, Float, Scale

STRIP_ROWS = 16
CHUNK_COLUMNS = 128

# From [strip, row // 8, row % 8, chunk, span, column // 8, lane % 4] to [pair (two axes), strip, chunk, span, lane].
_PAIRS_FIRST = (5, 1, 0, 3, 4, 2, 6)
# From [strip, row // 8, row % 8, chunk, group] to [strip, chunk, group, row % 8, row // 8].
_GROUP_ORDER = (0, 3, 4, 2, 1)


def pitch(width: int) -> int:
    """The length of a row of activations, or of weights, once padded to whole chunks."""
    return -(-width // CHUNK_COLUMNS) * CHUNK_COLUMNS


@dataclass(frozen=True)
class Plane:
    """Bits `low_bit` and up of every code. It takes `bits` words for each lane and span."""

    bits: int
    low_bit: int

    @property
    def start(self) -> int:
        return self.low_bit * 256

    @property
    def lane_words(self) -> int:
        return min(self.bits, 4)

    @property
    def vectors(self) -> int:
        return self.bits // self.lane_words


@dataclass(frozen=True)
class Table:
    """A number for each row and group. A source group that crosses chunks has its number repeated."""

    start: int
    dtype: Scale
    source_group: int

    @property
    def group(self) -> int:
        return math.gcd(self.source_group, CHUNK_COLUMNS)

    @property
    def bits(self) -> int:
        return 4 if self.dtype == "u4" else STORAGE[self.dtype].itemsize * 8

    @property
    def size(self) -> int:
        return STRIP_ROWS * CHUNK_COLUMNS // self.group * self.bits // 8


@dataclass(frozen=True)
class Layout:
    encoding: Encoding

    @cached_property
    def planes(self) -> list[Plane]:
        widths = [width for width in (32, 16, 8, 4, 2, 1) if self.encoding.bits & width]
        return [Plane(width, sum(widths[:i])) for i, width in enumerate(widths)]

    @property
    def group(self) -> int:
        """Columns to a stored scale."""
        return math.gcd(self.encoding.group, CHUNK_COLUMNS)

    @cached_property
    def tables(self) -> dict[str, Table]:
        """By the name of the Block's field."""
        encoding, tables, start = self.encoding, {}, self.encoding.bits * 256
        wanted: list[tuple[str, bool, Scale, int]] = [
            ("scales", encoding.quantized, encoding.scale, encoding.group),
            ("offsets", encoding.offset == "min", encoding.scale, encoding.group),
            ("offsets", encoding.offset == "zero", "i8", encoding.group),
            ("outer_scales", encoding.outer_group > 0, encoding.outer, encoding.outer_group),
            (
                "outer_offsets",
                encoding.outer_group > 0 and encoding.offset == "min",
                encoding.outer,
                encoding.outer_group,
            ),
        ]
        for name, present, dtype, group in wanted:
            if present:
                tables[name] = Table(start, dtype, group)
                start += tables[name].size
        return tables

    @property
    def chunk_bytes(self) -> int:
        size = self.encoding.bits * 256 + sum(table.size for table in self.tables.values())
        return size + -size % 16

    def size(self, rows: int, columns: int) -> int:
        return -(-rows // STRIP_ROWS) * (pitch(columns) // CHUNK_COLUMNS) * self.chunk_bytes

    def pack(self, block: Block) -> Array:
        """Bytes, as [strip, chunk, chunk_bytes]."""
        rows, columns = block.codes.shape
        strips, chunks = -(-rows // STRIP_ROWS), pitch(columns) // CHUNK_COLUMNS
        block = block.padded(strips * STRIP_ROWS, chunks * CHUNK_COLUMNS)
        codes = np.ascontiguousarray(block.codes)
        # Four neighbouring lanes' pairs move as one item, which NumPy copies much faster.
        quads = codes.view(f"V{8 * codes.itemsize}").reshape(strips, 2, 8, chunks, 2, 8, 1)
        pairs = np.ascontiguousarray(quads.transpose(_PAIRS_FIRST)).view(codes.dtype).reshape(16, -1, 2)
        parts: list[Array] = []
        for plane in self.planes:
            words = _join_pairs(pairs, plane, self.encoding.bits)
            parts.append(words.reshape(plane.vectors, plane.lane_words, -1, 32).transpose(2, 0, 3, 1))
        for name, table in self.tables.items():
            stored = getattr(block, name)[:, np.arange(0, chunks * CHUNK_COLUMNS, table.group) // table.source_group]
            stored = stored.reshape(strips, 2, 8, chunks, -1).transpose(_GROUP_ORDER)
            parts.append(stored[..., 0] | stored[..., 1] << 4 if table.bits == 4 else stored)
        parts = [np.ascontiguousarray(part).reshape(strips, chunks, -1).view(np.uint8) for part in parts]
        filler = np.zeros((strips, chunks, self.chunk_bytes - sum(part.shape[2] for part in parts)), np.uint8)
        return np.concatenate([*parts, filler], 2)

    def unpack(self, packed: Array, rows: int, columns: int) -> Block:
        """The inverse of `pack`, weight by weight from the rules above. Groups come back as they are stored."""
        encoding = self.encoding
        chunks = packed.reshape(-(-rows // STRIP_ROWS), -1, self.chunk_bytes)
        row, column = np.indices((rows, columns))
        lane, pair = row % 8 * 4 + column % 8 // 2, column % 64 // 8 * 2 + row % 16 // 8
        codes = np.zeros((rows, columns), np.uint32)
        for plane in self.planes:
            if plane.bits == 32:
                word, shift = 2 * pair + column % 2, np.zeros_like(pair)
            else:
                word, shift = pair * plane.bits // 16, pair * plane.bits % 16 + column % 2 * 16
            vector = column % 128 // 64 * plane.vectors + word // plane.lane_words
            at = plane.start // 4 + (vector * 32 + lane) * plane.lane_words + word % plane.lane_words
            fields = chunks.view(np.uint32)[row // 16, column // 128, at] >> shift & (1 << plane.bits) - 1
            codes |= fields.astype(np.uint32) << plane.low_bit
        if encoding.dense_type:
            return Block(encoding, codes.astype(f"u{encoding.bits // 8}").view(STORAGE[encoding.dense_type]))

        tables = {}
        for name, table in self.tables.items():
            r, c = row[:, :: table.group], column[:, :: table.group]
            bit = table.start * 8 + (c % 128 // table.group * 16 + r % 8 * 2 + r % 16 // 8) * table.bits
            fields = chunks.view(np.uint32)[r // 16, c // 128, bit // 32] >> bit % 32 & (1 << table.bits) - 1
            stored = fields.astype(f"u{STORAGE[table.dtype].itemsize}")
            tables[name] = (
                stored if (name, encoding.offset) == ("offsets", "zero") else stored.view(STORAGE[table.dtype])
            )
        outer_group = self.tables["outer_scales"].group if encoding.outer_group else 0
        return Block(replace(encoding, group=self.group, outer_group=outer_group), codes.astype(np.uint8), **tables)

    def table_bytes(self, operand: Float) -> tuple[list[int], list[int]]:
        """A value table in the operand's type: its 16 low bytes as four words, and its 16 high bytes."""
        levels = self.encoding.levels
        bits = levels.view(np.uint32)
        rounded = levels.astype("<f2") if operand == "f16" else ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")
        low, high = np.ascontiguousarray(rounded.view(np.uint8).reshape(16, 2).T).view("<u4").tolist()
        return low, high


def _join_pairs(pairs: Array, plane: Plane, code_bits: int) -> Array:
    """From codes as [pair, lane, 2] to one plane's words as [word, lane]."""
    if plane.bits >= 16:
        return pairs.view(np.uint32).transpose(0, 2, 1).reshape(plane.bits, -1)
    fields = pairs if plane.bits == code_bits else pairs >> plane.low_bit & (1 << plane.bits) - 1
    fields = fields.reshape(plane.bits, 16 // plane.bits, -1)
    halves = fields[:, 0].astype(np.uint16)
    for i in range(1, 16 // plane.bits):
        halves |= np.left_shift(fields[:, i], i * plane.bits, dtype=np.uint16)
    return halves.view(np.uint32)
