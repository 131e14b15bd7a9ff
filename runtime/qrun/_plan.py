"""The plan: everything a device needs to run a model, as plain data. It is part of the artifact format."""

import json
from typing import Literal, NamedTuple

# Sizes of the step at hand. A GPU splits it at `Plan.short_limit` tokens to a sequence. Attention has the short
# sequences' tokens, and runs of up to `Plan.tile_tokens` from the long ones. Recurrent layers have a span for each
# sequence, and the long ones' chunks. "adjusted" and "scored" are "outputs" if the step's Choices ask for that, or 0.
# "processors" are the GPU's, for kernels that give each a series of jobs. "spliced" counts the tokens that stand for
# images, and "forks" is "tokens" if the step has any, or 0. In a step with guesses, "pairs" are the short
# sequences' tokens, two neighbours at a time. VISION has only "patches", "image_tokens" and "processors".
Count = Literal[
    "tokens",
    "outputs",
    "sequences",
    "adjusted",
    "scored",
    "short_tokens",
    "tiles",
    "short_spans",
    "long_spans",
    "chunks",
    "processors",
    "spliced",
    "forks",
    "pairs",
    "patches",
    "image_tokens",
]
Rows = Literal["tokens", "outputs", "patches", "image_tokens"]

# The programs. TEXT runs a step. VISION turns one image's patches, in buffer PIXELS, into its tokens' rows of buffer
# EMBEDDINGS, and a step's are put in buffer SPLICED. All three are float32. DRAFT runs the multi-token head on the
# hidden states that TEXT has just left, and DRAFT_NEXT on those that the head itself has just left.
TEXT, VISION, DRAFT, DRAFT_NEXT = "text", "vision", "draft", "draft.next"
PIXELS, EMBEDDINGS, SPLICED = "pixels", "embeddings", "spliced"

# The self-test imposes its reference's experts, so that a near-tie cannot fail it. While the int32 in buffer REPLAYING
# is not zero, a token at position p uses row p of buffer REPLAY. There each router in turn has `chosen` int32 experts
# to use, room for the `chosen` that it would have taken, and room for its float32 logits.
REPLAYING, REPLAY = "replaying", "replay"
REPLAY_ROWS = 128


# Launches that a device carries out itself, with other ranks. Their arguments are a buffer, the Count of its rows that
# are in use, and ranks as ints: all those of a sum, which is in float32 and in place, or else the one at the other end.
SUM, SEND, RECEIVE = COLLECTIVES = ("collective.sum", "collective.send", "collective.receive")


def ptx_file(cubin: str) -> str:
    return cubin.removesuffix(".cubin") + ".ptx"


class Argument(NamedTuple):
    """One kernel parameter.

    weight      the address of tensor `name`
    buffer      the address of buffer `name`, plus `value` bytes
    tensor_map  a description of 16-bit buffer `name` for the copy engine, in boxes of `value` rows
    cache       the address of the pages of layer `value` in cache group `name`
    cache_map   a description of those pages for the copy engine, in boxes of one page's tokens
    state       the address of the seats of recurrent layer `value`
    input       the address of the step's array `name`
    count       the Count `name`, as an int32
    int, float  `value`, in 32 bits
    null        a null pointer
    """

    kind: Literal[
        "weight", "buffer", "tensor_map", "cache", "cache_map", "state", "input", "count", "int", "float", "null"
    ]
    name: str = ""
    value: int | float = 0


class Extent(NamedTuple):
    """A grid dimension: `size`, times ceil(`by` / `per`) if it follows a count, and then `plus`."""

    size: int = 1
    by: Count | None = None
    per: int = 1
    plus: int = 0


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
    shared_percent: int = 0  # if set, how much of a processor's L1 it asks to have as shared memory


class Buffer(NamedTuple):
    """Zeroed at start. Buffers "logits" (float32), "sampled" (int32) and "scores" hold a step's results."""

    row_bytes: int
    rows: Rows | int
    times: int = 1  # multiplies `rows`
    plus: int = 0  # more rows, after that

    def row_count(self, tokens: int, outputs: int, patches: int = 0, image_tokens: int = 0) -> int:
        counts = {"tokens": tokens, "outputs": outputs, "patches": patches, "image_tokens": image_tokens}
        rows = self.rows if isinstance(self.rows, int) else counts[self.rows]
        return rows * self.times + self.plus


class CacheGroup(NamedTuple):
    """Layers that share a page table. Each layer has its own pool of pages.

    Every plan has the group "kv", perhaps with no layers. Layers with a sliding window are in the group "window".
    """

    page_tokens: int
    page_bytes: tuple[int, ...]  # for each layer
    dtype: str
    window: int = 0  # how many entries a token attends to, its own included
    row_bytes: int = 0  # of one head's key or value, if a "cache_map" needs it


class Router(NamedTuple):
    experts: int
    chosen: int

    @property
    def replay_bytes(self) -> int:
        return 4 * (2 * self.chosen + self.experts)


class Plan(NamedTuple):
    target: str
    vocabulary: int
    logits_pitch: int  # floats from one row of logits to the next
    kernels: dict[str, Kernel]
    buffers: dict[str, Buffer]
    caches: dict[str, CacheGroup]
    programs: dict[str, tuple[Launch, ...]]  # TEXT, and those others that the model has
    capabilities: tuple[int, ...] = ()  # of the GPUs that can run the kernels, such as 90
    short_limit: int = 0
    tile_tokens: int = 0
    rank: int = 0
    state_bytes: tuple[int, ...] = ()  # of one seat, for each recurrent layer; position 0 ignores what a seat holds
    routers: tuple[Router, ...] = ()
    long_rope: int = 0  # if set, a sequence of more tokens than this takes the long rope, at all its positions
    cuda: int = 0  # the release that built a GPU's kernels, such as 12090 for 12.9
    ptx: bool = False  # whether each kernel also has a `ptx_file`, which a newer GPU's driver can compile

    def inputs(self) -> set[str]:
        """The step's arrays that some launch reads."""
        launches = (launch for program in self.programs.values() for launch in program)
        return {name for launch in launches for kind, name, _ in launch.arguments if kind == "input"}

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
        fields["routers"] = tuple(Router(*router) for router in fields.get("routers", ()))
        return Plan(**fields | {name: tuple(fields.get(name, ())) for name in ("capabilities", "state_bytes")})
