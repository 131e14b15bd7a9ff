"""The plan: everything a device needs to run a model, as plain data. It is part of the artifact format."""

import json
from typing import Literal, NamedTuple

# Sizes of the step at hand. The last two split its attention: tokens of sequences that bring at most
# `Plan.short_limit` of them, and runs of up to `Plan.tile_tokens` tokens from the other sequences.
Count = Literal["tokens", "outputs", "sequences", "short_tokens", "tiles"]


class Argument(NamedTuple):
    """One kernel parameter.

    weight      the address of tensor `name`
    buffer      the address of buffer `name`, plus `value` bytes
    tensor_map  a description of 16-bit buffer `name` for the copy engine, in boxes of `value` rows
    cache       the address of the pages of layer `value` in cache group `name`
    input       the address of the step's array `name`
    count       the Count `name`, as an int32
    int, float  `value`, in 32 bits
    null        a null pointer
    """

    kind: Literal["weight", "buffer", "tensor_map", "cache", "input", "count", "int", "float", "null"]
    name: str = ""
    value: int | float = 0


class Extent(NamedTuple):
    """A grid dimension: `size`, times ceil(`by` / `per`) if it follows a count."""

    size: int = 1
    by: Count | None = None
    per: int = 1


class Condition(NamedTuple):
    of: Count
    low: int
    high: int | None = None  # inclusive


class Launch(NamedTuple):
    kernel: str
    arguments: tuple[Argument, ...]
    grid: tuple[Extent, ...] = ()
    when: tuple[Condition, ...] = ()  # skipped unless all hold


class Kernel(NamedTuple):
    file: str
    symbol: str
    threads: int = 0
    shared_bytes: int = 0
    overlaps: bool = False  # it waits for the previous kernel itself, so it may start early


class Buffer(NamedTuple):
    """Zeroed at start. Buffers "logits" (float32) and "sampled" (int32) hold a step's results."""

    row_bytes: int
    rows: Literal["tokens", "outputs"] | int


class CacheGroup(NamedTuple):
    """Layers that share a page table. Each layer has its own pool of pages."""

    page_tokens: int
    page_bytes: tuple[int, ...]  # for each layer
    dtype: str


class Plan(NamedTuple):
    target: str
    vocabulary: int
    logits_pitch: int  # floats from one row of logits to the next
    kernels: dict[str, Kernel]
    buffers: dict[str, Buffer]
    caches: dict[str, CacheGroup]
    programs: dict[str, tuple[Launch, ...]]  # "text" runs a step
    capabilities: tuple[int, ...] = ()  # of the GPUs that can run the kernels, such as 90
    short_limit: int = 0
    tile_tokens: int = 0
    rank: int = 0

    def to_json(self) -> str:
        fields = self._asdict()
        for table in ("kernels", "buffers", "caches"):
            fields[table] = {name: record._asdict() for name, record in fields[table].items()}
        return json.dumps(fields, separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> "Plan":
        fields = json.loads(text)
        fields["kernels"] = {name: Kernel(**record) for name, record in fields["kernels"].items()}
        fields["buffers"] = {name: Buffer(**record) for name, record in fields["buffers"].items()}
        fields["caches"] = {
            name: CacheGroup(**record | {"page_bytes": tuple(record["page_bytes"])})
            for name, record in fields["caches"].items()
        }
        fields["programs"] = {
            name: tuple(
                Launch(
                    kernel,
                    tuple(Argument(*a) for a in arguments),
                    tuple(Extent(*e) for e in grid),
                    tuple(Condition(*c) for c in when),
                )
                for kernel, arguments, grid, when in launches
            )
            for name, launches in fields["programs"].items()
        }
        return Plan(**fields | {"capabilities": tuple(fields["capabilities"])})
