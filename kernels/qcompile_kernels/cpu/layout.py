"""How weights lie in memory for the CPU. Every instruction set, and both decode and prefill, read this one layout.

A matrix is a run of panels of 32 rows. The rows are interleaved, so that a vector lane is a row: no sum crosses
lanes, and a panel is read once, front to back.

    float panel       [column][row]
    quantized panel   for each group: scales [row], offsets [row] if any, then its blocks of 32 or 16 columns
    block             its planes, low bits first: 5 bits are a plane of 4 and a plane of 1
    plane             [word][row][4 bytes]

Shifting and masking a row's word gives a quad: four consecutive columns, one to a byte, which is what `vpdpbusd`
and `vpmaddubsw` multiply. So byte j of word w holds column 4 * (w * 8 / bits + f) + j in its f-th field.
A 1-bit plane of 16 columns fills only the low nibbles of a word; bytes 2 and 3 fold into the high ones of 0 and 1.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qcompile_kernels.encoding import STORAGE, Array, Block, Encoding

NAME = "cpu-panel32"
PANEL = 32


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Plane(NamedTuple):
    bits: int
    shift: int  # its place in a code
    start: int  # in bytes, from the start of a block
    half_word: bool


@dataclass(frozen=True)
class Layout:
    encoding: Encoding

    @property
    def block(self) -> int:
        """Columns that share one activation scale. No block straddles two groups."""
        if not self.encoding.quantized:
            return 1
        return 16 if self.encoding.group % 32 else 32

    @property
    def middle(self) -> int:
        return 1 << (self.encoding.bits - 1)

    @property
    def group_blocks(self) -> int:
        return self.encoding.group // self.block

    @property
    def block_bytes(self) -> int:
        return PANEL * self.block * self.encoding.bits // 8

    @property
    def header_bytes(self) -> int:
        return PANEL * sum(dtype.itemsize for dtype in self._header_types)

    @property
    def _header_types(self) -> list[np.dtype[np.generic]]:
        scale = STORAGE[self.encoding.scale]
        return {"none": [scale], "zero": [scale, np.dtype("u1")], "min": [scale, scale]}[self.encoding.offset]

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
        groups = -(-columns // self.encoding.group) if self.encoding.quantized else 0
        return groups * self.header_bytes + self.blocks(columns) * self.block_bytes

    def size(self, rows: int, columns: int) -> int:
        return -(-rows // PANEL) * self.panel_bytes(columns)

    def pack(self, block: Block) -> Array:
        """The bytes of these rows' panels."""
        rows, columns = block.codes.shape
        panels, blocks = -(-rows // PANEL), self.blocks(columns)
        block = block.padded(panels * PANEL, blocks * self.block)
        if block.scales is None:
            return _interleave(block.codes).ravel()
        groups = block.scales.shape[1]
        header = [_interleave(array) for array in (block.scales, block.offsets) if array is not None]
        words = np.ascontiguousarray(block.codes).view("<u4").reshape(panels * PANEL, blocks, -1)
        planes = [_interleave(_squeeze(words, plane)).reshape(panels, blocks, -1) for plane in self.planes]
        codes = np.zeros((panels, groups * self.group_blocks, self.block_bytes), np.uint8)
        np.concatenate(planes, axis=2, out=codes[:, :blocks])
        whole_groups = np.concatenate([*header, codes.reshape(panels, groups, -1)], axis=2)
        return whole_groups.reshape(panels, -1)[:, : self.panel_bytes(columns)].ravel()

    def unpack(self, packed: Array, rows: int, columns: int) -> Block:
        """The inverse of `pack`."""
        encoding, panels = self.encoding, packed.reshape(-1, self.panel_bytes(columns))
        if encoding.values != "int":
            return Block(encoding, _separate(panels, STORAGE[encoding.values])[:rows])
        groups = -(-columns // encoding.group)
        missing = groups * (self.header_bytes + self.group_blocks * self.block_bytes) - panels.shape[1]
        whole_groups = np.pad(panels, ((0, 0), (0, missing))).reshape(len(panels), groups, -1)
        header, start = [], 0
        for dtype in self._header_types:
            header.append(_separate(whole_groups[..., start : start + PANEL * dtype.itemsize], dtype)[:rows])
            start += PANEL * dtype.itemsize
        blocks = whole_groups[..., start:].reshape(len(panels), -1, self.block_bytes)
        quads = np.zeros((len(panels) * PANEL, blocks.shape[1], self.block // 4), "<u4")
        for plane in self.planes:
            stored = blocks[..., plane.start : plane.start + PANEL * self.block * plane.bits // 8]
            words = _separate(stored, np.dtype("<u2" if plane.half_word else "<u4")).astype("<u4")
            words = (words | words << 12 if plane.half_word else words).reshape(*quads.shape[:2], -1)
            for quad in range(quads.shape[2]):
                word, field = divmod(quad, 8 // plane.bits)
                quads[..., quad] |= (words[..., word] >> field * plane.bits & _mask(plane)) << plane.shift
        return Block(encoding, quads.view(np.uint8).reshape(len(quads), -1)[:rows, :columns], *header)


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
