"""The shapes that attention kernels are built for, and the layouts of their caches."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from qcompile_kernels.cpu.layout import round_up
from qcompile_kernels.encoding import Float

PAGE_TOKENS = 16  # the lanes of the widest vector
LARGEST_HEAD = 2048  # a task keeps up to 300 float32 heads on its thread's stack
LATENT_HEADS = 4  # in one task and one tile of latent attention
SEGMENT = 256  # keys that a stream takes at a time
SOFTMAX_FLOATS = 32  # the room for a stream's softmax, before its result
_DECODE_TASKS, _MOST_STREAMS = 64, 16


class Shape(ABC):
    """A task attends with one group of heads, to all the keys or to one stream of them.

    The same kernels serve an E4M3 cache, which has a byte for each element, if their library uses "fp8_cache".
    """

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def results(self) -> tuple[int, int, int]:
        """A token's groups, the heads in each, and the padded size of each one's result."""

    @property
    @abstractmethod
    def page_elements(self) -> int: ...

    @property
    def groups(self) -> int:
        return self.results[0]

    @property
    def streams(self) -> int:
        return max(min(_DECODE_TASKS // self.groups, _MOST_STREAMS), 1)

    @property
    def partial_bytes(self) -> int:
        """Of all the streams' results for one token."""
        groups, heads, size = self.results
        return 4 * groups * self.streams * heads * (SOFTMAX_FLOATS + size)

    def value_vectors(self, lanes: int, most: int) -> int:
        """The vectors in a tile, such that tiles cover a result exactly."""
        return max(count for count in range(1, most + 1) if self.results[2] // lanes % count == 0)


@dataclass(frozen=True)
class AttentionShape(Shape):
    heads: int
    kv_heads: int
    head_size: int
    turned: int  # rope frequencies
    cache_dtype: Float

    @property
    def name(self) -> str:
        return f"{self.heads}x{self.kv_heads}x{self.head_size}_r{self.turned}_{self.cache_dtype}"

    @property
    def results(self) -> tuple[int, int, int]:
        return self.kv_heads, self.heads // self.kv_heads, self.padded_size

    @property
    def padded_size(self) -> int:
        return round_up(self.head_size, 16)

    @property
    def page_elements(self) -> int:
        return self.kv_heads * 2 * PAGE_TOKENS * self.padded_size

    def decode_rows(self, most: int) -> int:
        """The queries in a tile, such that the fewest tiles cover one token's group of heads evenly."""
        group = self.heads // self.kv_heads
        return -(-group // -(-group // most))


@dataclass(frozen=True)
class LatentShape(Shape):
    heads: int
    rank: int
    plain: int
    turned: int  # elements, which is twice the frequencies
    cache_dtype: Float

    @property
    def name(self) -> str:
        return f"latent_{self.heads}x{self.rank}_{self.plain}_r{self.turned}_{self.cache_dtype}"

    @property
    def results(self) -> tuple[int, int, int]:
        return -(-self.heads // LATENT_HEADS), LATENT_HEADS, self.padded_rank

    @property
    def padded_rank(self) -> int:
        return round_up(self.rank, 16)

    @property
    def entry(self) -> int:
        """The elements that a token has in the cache."""
        return self.padded_rank + round_up(self.turned, 16)

    @property
    def page_elements(self) -> int:
        return PAGE_TOKENS * self.entry
