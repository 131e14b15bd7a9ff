"""One step of work, and the interface of a device that runs it."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qrun._choices import Choices
from qrun._errors import RunError
from qrun._plan import TEXT, Buffer
from qrun._request import Logprobs

Indices = NDArray[np.int32]
Floats = NDArray[np.float32]

# How to choose one token. Temperature 0 takes the best logit, and the lowest id among equals. Otherwise the
# choice is from softmax(logits / temperature), cut to the ids that have fewer than `top_k` better ones (0: no
# limit), and then to those with less than `top_p` of what remains above them. `seed` must differ between draws.
SAMPLING = np.dtype([("temperature", "<f4"), ("top_p", "<f4"), ("top_k", "<i4"), ("seed", "<u4")])
NOT_FINITE = -1  # sampled in place of a token when a row's logits hold a NaN or an infinity
_NOTHING = np.empty(0, np.int32)


def _unused() -> Indices:
    return _NOTHING


@dataclass(frozen=True)
class Step:
    """A ragged batch. Each sequence's new tokens are consecutive and in order."""

    tokens: Indices  # [tokens]; -1 - i stands for whatever the previous step sampled for its output i
    positions: Indices  # [tokens], for the rope
    lengths: Indices  # [tokens]: how many cache entries it attends to; the last is its own
    slots: Indices  # [tokens]: where it is cached, as page * page_tokens + offset
    page_starts: Indices  # [tokens]: where its sequence's page table starts in `pages`
    starts: Indices  # [sequences + 1]: each sequence's first token
    output_rows: Indices  # [outputs]: the tokens that need logits; may be empty
    sampling: NDArray[np.void]  # [outputs] of SAMPLING
    pages: Indices  # the page tables, end to end
    # The rest are empty unless the plan needs them. The "window" group's tables leave out the pages that no token of
    # the step sees, so an entry of `window_page_starts`, where page 0 would be, may lie before its table.
    window_slots: Indices = field(default_factory=_unused)
    window_page_starts: Indices = field(default_factory=_unused)
    window_pages: Indices = field(default_factory=_unused)
    seats: Indices = field(default_factory=_unused)  # [sequences]: which recurrent state is each one's
    long_ropes: Indices = field(default_factory=_unused)  # [tokens]: 1 where the sequence takes the long rope
    # Pairs of (from, to). Before the step runs, each recurrent layer's seats are copied so, one pair after another.
    seat_copies: Indices = field(default_factory=_unused)
    choices: Choices | None = None
    guesses: int = 0  # how many of the tokens are
    # [tokens], or empty: a spare seat that gets the state as it is after this token, or -1. Only short sequences fork.
    forks: Indices = field(default_factory=_unused)
    program: str = TEXT
    carried_rows: Indices = field(default_factory=_unused)  # [tokens] of a draft: which row of the last step it follows
    # These are empty unless some token of the step stands for a part of an image.
    spliced: Floats | None = None  # [such tokens, hidden size]: their embeddings
    splices: Indices = field(default_factory=_unused)  # [tokens]: its row of `spliced`, or -1
    places: Indices = field(default_factory=_unused)  # [tokens * 2]: its positions on the rope's second and third axes
    # [tokens]: as `lengths`, but up to its image's end where an image's tokens see each other. The step then has the
    # whole image. A window still begins where `lengths` puts it.
    sights: Indices = field(default_factory=_unused)


@dataclass(frozen=True)
class Limits:
    """What a device must have room for."""

    tokens: int  # in one step
    outputs: int  # in one step
    sequences: int
    context: int  # of one sequence
    memory_fraction: float = 0.9  # of a GPU's memory
    threads: int | None = None  # on the CPU; None is every core that the process may use
    cache_bytes: int | None = None  # the most for the caches and seats together
    prefix_caching: bool = False  # if set, a device may have more seats than sequences, for snapshots
    sharers: int = 1  # ranks that divide the memory between them
    patches: int = 0  # of one image
    image_tokens: int = 0  # likewise
    guesses: int = 0  # in one step; a device may have a spare seat for each

    def rows(self, buffer: Buffer) -> int:
        return buffer.row_count(self.tokens, self.outputs, self.patches, self.image_tokens)


class Device(Protocol):
    description: str
    pages: int  # in the "kv" group: as many as the limits can use or memory allows, even if less than one context
    window_pages: int
    seats: int  # perhaps fewer than `Limits.sequences`
    # Whether `submit` returns early. Only then may two steps of TEXT be in flight, or their tokens be negative.
    # Each may be followed by a draft's step, which leaves "sampled" alone if it has no outputs.
    overlaps: bool

    def submit(self, step: Step) -> None: ...

    def collect(self) -> Indices:
        """Wait for the oldest step in flight, and return the tokens that it sampled."""

    def logprobs(self) -> list[Logprobs | None]:
        """For each output of the step just collected, or empty if it scored none. Call it before the next `submit`."""

    def logits(self, outputs: int) -> NDArray[np.float32]:
        """A copy of the last step's logits, [outputs, vocabulary], as adjusted. No step may be in flight."""

    def embed(self, pixels: Floats, places: Indices) -> Floats:
        """Run VISION on an image's patches, after the steps in flight. Returns a row of EMBEDDINGS for each token."""

    def write(self, buffer: str, values: Indices) -> None:
        """Overwrite the start of a buffer. No step may be in flight."""

    def read(self, buffer: str, count: int) -> Indices:
        """A copy of the start of a buffer. No step may be in flight."""

    def use(self, program: str) -> None:
        """Run another of the plan's programs in place of TEXT from now on. No step may be in flight."""

    def close(self) -> None: ...


def padded(values: Floats, buffer: Buffer) -> Floats:
    """Laid out as that buffer's rows."""
    rows = np.zeros((len(values), buffer.row_bytes // 4), np.float32)
    rows[:, : values.shape[1]] = values
    return rows


def vision_counts(patches: int, limits: Limits) -> dict[str, int]:
    if not 0 < patches <= limits.patches or patches * limits.image_tokens % limits.patches:
        raise RunError(f"An image of {patches} patches is not whole tokens, or is more than {limits.patches}.")
    return {"patches": patches, "image_tokens": patches * limits.image_tokens // limits.patches}
