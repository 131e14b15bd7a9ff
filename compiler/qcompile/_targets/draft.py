"""What every target's plan collects while its stages are lowered."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from qcompile._stages import CollectiveStage, Edge, ExpertsStage, Listing, Stage, by_program
from qcompile._targets.lowered import Weights
from qcompile_kernels.tuning import Card, Problem
from qrun._plan import (
    DRAFT,
    DRAFT_NEXT,
    REPLAY,
    REPLAY_ROWS,
    REPLAYING,
    TEXT,
    Argument,
    Buffer,
    CacheGroup,
    Condition,
    Count,
    Launch,
    Router,
)

NULL = Argument("null")
_Choice = TypeVar("_Choice")


class Question(NamedTuple):
    """Which of a problem's choices suits steps of up to so many tokens?"""

    problem: Problem[Any]
    tokens: int


# The stage is the one that asks, or None if it cannot be timed.
Choose = Callable[[Question, Stage | None], Any]


def first_guess(card: Card) -> Choose:
    return lambda question, _: question.problem.space(question.tokens, card)[0]


class Draft:
    def __init__(self, page_tokens: int, choose: Choose) -> None:
        self.choose = choose
        self.weights = Weights()
        self.buffers: dict[str, Buffer] = {}
        self.name = TEXT  # of the program in hand
        self.programs: dict[str, list[Launch]] = {TEXT: []}
        self.caches = {"kv": CacheGroup(page_tokens, (), "")}
        self.state_bytes: list[int] = []
        self.routers: list[Router] = []
        self.vocabulary = 0
        self.computed: set[str] = set()  # buffers that this program fills once for all its layers
        self.replay_pitch = 0  # in bytes, for all the routers

    @property
    def launches(self) -> list[Launch]:
        return self.programs[self.name]

    def each_program(self, listing: Listing) -> Iterator[list[Stage]]:
        """Takes each program in hand, and yields its stages."""
        programs = by_program(listing)
        self.replay_pitch = replay_pitch(programs[TEXT])
        for name, stages in programs.items():
            self.name = self.weights.program = name
            self.programs[name] = []
            self.computed.clear()
            if name == DRAFT:
                before_draft = dict(self.caches)
            elif name == DRAFT_NEXT:  # so that it is given the same layer
                self.caches = before_draft
            yield stages

    def router(self, router: Router) -> tuple[Argument, Argument]:
        """Add one. Returns its flag for replaying, and its place in the replay. A draft's flag is never set."""
        if self.name != TEXT:
            self.buffers["never"] = Buffer(4, 1)
            return Argument("buffer", "never"), Argument("buffer", "never")
        start = sum(each.replay_bytes for each in self.routers)
        self.routers.append(router)
        self.buffers |= {REPLAYING: Buffer(4, 1), REPLAY: Buffer(self.replay_pitch, REPLAY_ROWS)}
        return Argument("buffer", REPLAYING), Argument("buffer", REPLAY, start)

    def cache(self, page_bytes: int, dtype: str, window: int = 0) -> Argument:
        """Add a layer to the group that it belongs in."""
        name = "window" if window else "kv"
        group = self.caches.get(name, CacheGroup(self.caches["kv"].page_tokens, (), "", window))
        assert group.window == window
        dtypes = "+".join(sorted({dtype, *group.dtype.split("+")} - {""}))
        self.caches[name] = group._replace(page_bytes=(*group.page_bytes, page_bytes), dtype=dtypes)
        return Argument("cache", name, len(group.page_bytes))


def collective(stage: CollectiveStage, buffer: Argument, *when: Condition) -> Launch:
    ranks = (Argument("int", value=rank) for rank in stage.ranks)
    return Launch(f"collective.{stage.kind}", (buffer, Argument("count", stage.output.rows), *ranks), (), when)


def logits_of(stages: Sequence[Stage]) -> Edge | None:
    """Of all the ranks, one has them."""
    return next((stage.output for stage in stages if stage.output.role == "logits"), None)


def ranges(of: Count, choices: Sequence[tuple[int, _Choice]]) -> list[tuple[Condition, _Choice]]:
    """Joins neighbouring buckets that chose alike. The last has no upper limit."""
    joined, low = [], 1
    for (most, choice), (_, following) in pairwise(choices):
        if choice != following:
            joined.append((Condition(of, low, most), choice))
            low = most + 1
    return [*joined, (Condition(of, low), choices[-1][1])]


def replay_pitch(stages: Sequence[Stage]) -> int:
    mixtures = (stage for stage in stages if isinstance(stage, ExpertsStage))
    return sum(Router(stage.count, stage.routing.chosen).replay_bytes for stage in mixtures)


def step_input(name: str) -> Argument:
    return Argument("input", name)
