"""A vision tower's own kernels. An image may have more rows than a grid's y can count, so they always follow its x."""

from dataclasses import dataclass
from functools import cache

from qcompile_kernels.cuda.chips import Chip
from qcompile_kernels.cuda.kernel import Unbuilt, block_threads, from_template
from qcompile_kernels.cuda.layout import pitch
from qcompile_kernels.encoding import Float

LARGEST_HEAD = 256
_FLASH_WARPS = 4
_WHOLE_HEAD = 128  # the largest whose sums fit a warp's registers


@dataclass(frozen=True)
class PatchHeads:
    """The tile is as large as a warp's registers allow, with its queries, sums and scores in them."""

    heads: int
    size: int
    dtype: Float
    chip: Chip

    @property
    def parts(self) -> int:
        """The blocks that divide a head's result between them."""
        return 2 if self.size > _WHOLE_HEAD else 1

    @property
    def padded(self) -> int:
        return self.size + -self.size % (16 * self.parts)

    @property
    def bands(self) -> int:
        """Of 16 queries, for each warp."""
        return 2 if self.size <= 72 and self.chip.native_mma else 1

    @property
    def keys(self) -> int:
        if self.bands > 1 and self.padded > 64:
            return 48 if self.chip.capability < 100 else 32  # Blackwell's code needs a few more registers
        return 64 // self.parts // (1 if self.chip.native_mma else 2)

    @property
    def block_queries(self) -> int:
        return _FLASH_WARPS * self.bands * 16

    @property
    def patch_bytes(self) -> int:
        """Of its narrowed queries, keys and values."""
        return 3 * self.heads * self.padded * 2


@cache
def rope(h: PatchHeads, turned: bool) -> Unbuilt:
    return from_template("patch_rope", "patch_rope", 256, h=h, turned=turned, source_pitch=pitch(3 * h.heads * h.size))


@cache
def flash(h: PatchHeads) -> Unbuilt:
    return from_template("patch_flash", "patch_flash", 32 * _FLASH_WARPS, h=h, output_pitch=pitch(h.heads * h.size))


def splice(width: int) -> Unbuilt:
    return _by_rows("splice", width)


def add_places(width: int, side: int) -> Unbuilt:
    return _by_rows("add_places", width, side=side)


def map_rows(width: int, dtype: Float, kind: str = "") -> Unbuilt:
    """`kind` is a GELU's, or empty to change only the type."""
    return _by_rows("map_rows", width, dtype=dtype, kind=kind)


def layer_norm(width: int, dtype: Float, abreast: int = 1) -> Unbuilt:
    return _by_rows("layer_norm", width, dtype=dtype, abreast=abreast, output_pitch=pitch(abreast * width))


def pool(width: int, patches: int) -> Unbuilt:
    return _by_rows("pool_patches", width, patches=patches)


@cache
def _by_rows(name: str, width: int, **parameters: int | str) -> Unbuilt:
    """Rows are many, so small blocks fill the card, and each thread has a few loads in flight."""
    threads = block_threads(pitch(width) // 16, 512)
    return from_template(name, name, threads, 0, width=width, pitch=pitch(width), **parameters)
