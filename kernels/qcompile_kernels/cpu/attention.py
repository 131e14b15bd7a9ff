"""The shapes that attention kernels are built for, and the layouts of their caches."""

from dataclasses import dataclass

from qcompile_kernels.cpu.layout import round_up
from qcompile_kernels.encoding import STORAGE, Float

PAGE_TOKENS = 16  # the lanes of the widest vector
LARGEST_HEAD = 2048  # a task keeps about a hundred float32 heads on its thread's stack
LATENT_HEADS = 4  # in one task and one tile of latent attention


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    turned: int  # rope frequencies
    cache_dtype: Float

    @property
    def name(self) -> str:
        return f"{self.heads}x{self.kv_heads}x{self.head_size}_r{self.turned}_{self.cache_dtype}"

    @property
    def padded_size(self) -> int:
        return round_up(self.head_size, 16)

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * 2 * PAGE_TOKENS * self.padded_size * STORAGE[self.cache_dtype].itemsize

    def decode_rows(self, most: int) -> int:
        """The queries in a tile, such that the fewest tiles cover one token's group of heads evenly."""
        group = self.heads // self.kv_heads
        return -(-group // -(-group // most))

    def value_vectors(self, lanes: int, most: int) -> int:
        return _tile_vectors(self.padded_size // lanes, most)


@dataclass(frozen=True)
class LatentShape:
    heads: int
    rank: int
    plain: int
    turned: int  # elements, which is twice the frequencies
    cache_dtype: Float

    @property
    def name(self) -> str:
        return f"latent_{self.heads}x{self.rank}_{self.plain}_r{self.turned}_{self.cache_dtype}"

    @property
    def padded_rank(self) -> int:
        return round_up(self.rank, 16)

    @property
    def entry(self) -> int:
        """The elements that a token has in the cache."""
        return self.padded_rank + round_up(self.turned, 16)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.entry * STORAGE[self.cache_dtype].itemsize

    def value_vectors(self, lanes: int, most: int) -> int:
        return _tile_vectors(self.padded_rank // lanes, most)


def _tile_vectors(vectors: int, most: int) -> int:
    """The vectors in a tile, such that tiles cover a value exactly."""
    return max(count for count in range(1, most + 1) if vectors % count == 0)
