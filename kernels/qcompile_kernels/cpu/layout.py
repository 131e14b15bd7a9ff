"""How weights lie in memory for the CPU. Every instruction set, and both decode and prefill, read this one layout.

A matrix is a run of panels of 32 rows. The rows are interleaved, so that a vector lane is a row: no sum crosses
lanes, and a panel is read once, front to back.

    float panel       [column][row]
    quantized panel   its outer groups, or its groups if the encoding has only those
    outer group       outer scales [row], outer offsets [row] if any, then its groups
    group             scales [row], offsets [row] if any, then its blocks of 32 or 16 columns
    e4m3 block        [column][row]
    other block       its planes, low bits first: 5 bits are a plane of 4 and a plane of 1
    plane             [word][row][4 bytes]

A panel ends with the block that holds its last column. Scales and offsets keep their type; of u4 ones, the first
16 rows are the low nibbles of 16 bytes, and the others the high ones.

Shifting and masking a row's word gives a quad: four consecutive columns, one to a byte, which is what `vpdpbusd`
and `vpmaddubsw` multiply. So byte j of word w holds column 4 * (w * 8 / bits + f) + j in its f-th field.
A 1-bit plane of 16 columns fills only the low nibbles of a word; bytes 2 and 3 fold into the high ones of 0 and 1.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from qcompile_kernels.encoding import STORAGE, Array, Block, Encoding, Scale

NAME = "cpu-panel32"
PANEL = 32

_BYTE = np.dtype("u1")


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Plane(NamedTuple):
    bits: int
    shift: int  # its place in a code
    start: int  # in bytes, from the start of a block
    half_word: bool


class Column(NamedTuple):
    """A number for each row of a panel."""

    field: str  # of Block
    dtype: Scale | Literal["u8"]

    @property
    def storage(self) -> np.dtype[np.generic]:
        return _BYTE if self.dtype == "u8" else STORAGE[self.dtype]

    @property
    def size(self) -> int:
        return PANEL // 2 if self.dtype == "u4" else PANEL * self.storage.itemsize


class Header(NamedTuple):
    """What comes before each group, or each outer group."""

    blocks: int  # that it serves
    columns: tuple[Column, ...]

    @property
    def size(self) -> int:
        return sum(column.size for column in self.columns)


@dataclass(frozen=True)
class Layout:
    encoding: Encoding

    @property
    def name(self) -> str:
        """Layouts with one name have the same kernels. An encoding's own name leaves out its table."""
        if not self.encoding.table:
            return str(self.encoding)
        return f"{self.encoding}_{hashlib.sha256(self.encoding.levels.tobytes()).hexdigest()[:8]}"

    @property
    def unit(self) -> float:
        """Kernels multiply levels in this unit. It makes e2m1 whole, and gives e4m3 the exponent bias of float16."""
        return {"e2m1": 0.5, "e4m3": 256.0}.get(self.encoding.values, 1.0)

    @cached_property
    def whole_levels(self) -> list[int] | None:
        """Each code's level in units, if a byte shuffle can look them up."""
        levels = (self.encoding.levels / self.unit).tolist()
        fits = self.encoding.values in ("e2m1", "table") and all(level in range(-128, 128) for level in levels)
        return list(map(int, levels)) if fits else None

    @property
    def rounds(self) -> bool:
        """Whether it multiplies int8 activations, or else float32 ones."""
        return self.encoding.values == "int" or self.whole_levels is not None

    @property
    def block(self) -> int:
        """Columns in one turn of a kernel's loop, which share a scale if rounded. No block straddles two groups."""
        if not self.encoding.quantized:
            return 1
        return 32 if self.rounds and self.encoding.group % 32 == 0 else 16

    @property
    def dot_bits(self) -> int:
        """The integer dot product takes unsigned numbers of this width: levels, plus `middle`."""
        if self.whole_levels is None:
            return self.encoding.bits
        return max(max(self.whole_levels), ~min(self.whole_levels)).bit_length() + 1

    @property
    def middle(self) -> int:
        return 1 << (self.dot_bits - 1)

    @property
    def block_bytes(self) -> int:
        return PANEL * self.block * self.encoding.bits // 8

    @cached_property
    def headers(self) -> list[Header]:
        """The group's, then the outer group's, as far as the encoding has them."""
        encoding = self.encoding
        inner, outer = [Column("scales", encoding.scale)], [Column("outer_scales", encoding.outer)]
        if encoding.offset == "zero":
            inner.append(Column("offsets", "u8"))
        elif encoding.offset == "min":
            inner.append(Column("offsets", encoding.scale))
            outer.append(Column("outer_offsets", encoding.outer))
        groups = ((encoding.group, inner), (encoding.outer_group, outer))
        return [Header(group // self.block, tuple(columns)) for group, columns in groups if group]

    @property
    def planes(self) -> list[Plane]:
        planes, shift = [], 0
        for bits in (8, 4, 2, 1):
            if self.encoding.bits & bits:
                planes.append(Plane(bits, shift, PANEL * self.block * shift // 8, self.block * bits < 32))
                shift += bits
        return planes

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block)

    def panel_bytes(self, columns: int) -> int:
        blocks = self.blocks(columns)
        return blocks * self.block_bytes + sum(-(-blocks // header.blocks) * header.size for header in self.headers)

    def size(self, rows: int, columns: int) -> int:
        return -(-rows // PANEL) * self.panel_bytes(columns)

    def pack(self, block: Block) -> Array:
        """The bytes of these rows' panels."""
        rows, columns = block.codes.shape
        panels = -(-rows // PANEL)
        block = block.padded(panels * PANEL, self._whole_groups(columns))
        packed = self._pack_codes(block.codes)
        for header in self.headers:
            parts = [_pack_column(getattr(block, column.field), column) for column in header.columns]
            packed = np.concatenate([*parts, packed.reshape(*parts[0].shape[:2], -1)], axis=2)
        return packed.reshape(panels, -1)[:, : self.panel_bytes(columns)].ravel()

    def unpack(self, packed: Array, rows: int, columns: int) -> Block:
        """The inverse of `pack`."""
        panels, tables, width = packed.reshape(-1, self.panel_bytes(columns)), {}, self._whole_groups(columns)
        rest = np.pad(panels, ((0, 0), (0, self.panel_bytes(width) - panels.shape[1])))
        for header in reversed(self.headers):
            rest = rest.reshape(len(panels), self.blocks(width) // header.blocks, -1)
            groups = -(-self.blocks(columns) // header.blocks)
            for column in header.columns:
                tables[column.field] = _unpack_column(rest[..., : column.size], column)[:rows, :groups]
                rest = rest[..., column.size :]
        codes = self._unpack_codes(rest.reshape(len(panels), self.blocks(width), -1))
        return Block(self.encoding, codes[:rows, :columns], **tables)

    def _whole_groups(self, columns: int) -> int:
        """A width at which all groups have one shape. What it adds comes last in a panel, and is not stored."""
        return round_up(columns, self.encoding.outer_group or self.encoding.group or 1)

    @property
    def _in_planes(self) -> bool:
        return self.encoding.quantized and self.encoding.values != "e4m3"

    def _pack_codes(self, codes: Array) -> Array:
        if not self._in_planes:
            return _interleave(codes)
        panels, blocks = len(codes) // PANEL, codes.shape[1] // self.block
        quads = np.ascontiguousarray(codes).view("<u4").reshape(len(codes), blocks, -1)
        planes = [_interleave(_squeeze(quads, plane)).reshape(panels, blocks, -1) for plane in self.planes]
        return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)

    def _unpack_codes(self, blocks: Array) -> Array:
        """From [panel][block][byte]."""
        if not self._in_planes:
            return _separate(blocks, STORAGE[self.encoding.dense_type or "e4m3"])
        quads = np.zeros((len(blocks) * PANEL, blocks.shape[1], self.block // 4), "<u4")
        for plane in self.planes:
            stored = blocks[..., plane.start : plane.start + PANEL * self.block * plane.bits // 8]
            words = _separate(stored, np.dtype("<u2" if plane.half_word else "<u4")).astype("<u4")
            words = (words | words << 12 if plane.half_word else words).reshape(*quads.shape[:2], -1)
            for quad in range(quads.shape[2]):
                word, field = divmod(quad, 8 // plane.bits)
                quads[..., quad] |= (words[..., word] >> field * plane.bits & _mask(plane)) << plane.shift
        return quads.view(np.uint8).reshape(len(quads), -1)


def _pack_column(table: Array, column: Column) -> Array:
    """[row][group] as [panel][group][byte]."""
    stored = _interleave(table)
    return stored[..., : PANEL // 2] | stored[..., PANEL // 2 :] << 4 if column.dtype == "u4" else stored


def _unpack_column(stored: Array, column: Column) -> Array:
    if column.dtype == "u4":
        stored = np.concatenate([stored & 15, stored >> 4], axis=2)
    return _separate(stored, column.storage)


def _mask(plane: Plane) -> int:
    return 0x01010101 * ((1 << plane.bits) - 1)


def _squeeze(quads: Array, plane: Plane) -> Array:
    """One plane of [row][block][quad], as [row][word]."""
    if plane.bits == 8:
        return quads.reshape(len(quads), -1)
    fields = min(8 // plane.bits, quads.shape[2])
    bits = (quads >> plane.shift & _mask(plane)).reshape(len(quads), -1, fields)
    words: Array = bits[..., 0].copy()
    for field in range(1, fields):
        words |= bits[..., field] << field * plane.bits
    return (words | words >> 12).astype("<u2") if plane.half_word else words


def _interleave(array: Array) -> Array:
    """[row][item] as the bytes of [panel][item][row]."""
    return np.ascontiguousarray(array.reshape(-1, PANEL, array.shape[1]).transpose(0, 2, 1)).view(np.uint8)


def _separate(stored: Array, dtype: np.dtype[np.generic]) -> Array:
    """The inverse of `_interleave`."""
    items = np.ascontiguousarray(stored).view(dtype).reshape(len(stored), -1, PANEL)
    return items.transpose(0, 2, 1).reshape(len(stored) * PANEL, -1)
