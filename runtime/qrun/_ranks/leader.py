"""All the ranks as one device, so that the scheduler and the self-test need not know of them."""

import os
import secrets
import signal
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from qrun._artifact import Artifact
from qrun._choices import Choices
from qrun._devices.cpu_host import usable_cores
from qrun._errors import RunError
from qrun._plan import DRAFT, DRAFT_NEXT, REPLAY, REPLAY_ROWS, TEXT, VISION, Buffer, CacheGroup, Launch, Plan
from qrun._ranks import wire
from qrun._ranks.team import Team
from qrun._request import Logprobs
from qrun._split import Split
from qrun._step import Floats, Indices, Limits, Step
from qrun._variants import PLAIN, Variant

_PROGRAMS = (TEXT, VISION, DRAFT, DRAFT_NEXT)


class Ranks:
    def __init__(
        self, artifact: Artifact, device: str | None, limits_for: Callable[[str], Limits], variant: Variant = PLAIN
    ) -> None:
        """`limits_for` takes the target, which ranks on other hosts choose."""
        self._split, self._logprobs = artifact.split, list[Logprobs | None]()
        self._flights: deque[list[int]] = deque()  # the ranks that have a part in each
        self.team = Team(artifact, device)
        try:
            placed = self._invite(artifact, variant)
            target, every = placed[0].target, range(self._split.ranks)
            self.limits = limits_for(target)
            # By their place in a group first, so that the routers come as several runs of the whole model's.
            order = sorted(every, key=lambda rank: rank % self._split.tp)
            self._plans = [artifact.plan(target, rank, variant) for rank in order]
            self._runners = {name: [p.rank for p in self._plans if p.programs.get(name)] for name in _PROGRAMS}
            self.plan = _whole(self._plans, self._split)
            opened: list[wire.Opened] = self.team.ask({rank: (placed, self._share(placed, rank)) for rank in every})
        except BaseException:
            self.close()
            raise
        names = [each.description for each in opened]
        self.description = f"{len(names)} ranks: {', '.join(dict.fromkeys(names))}"
        self.overlaps = opened[0].overlaps
        # Every rank uses the same page tables and seats, so there are as many as the poorest has.
        self.pages = min(each.pages for each in opened)
        self.window_pages = min((opened[p.rank].window_pages for p in self._plans if "window" in p.caches), default=0)
        self.seats = min((opened[plan.rank].seats for plan in self._plans if plan.state_bytes), default=0)

    def submit(self, step: Step) -> None:
        whole = slim = wire.frame(("submit", step))
        if step.choices:  # the others need only its flags, which shape their graphs alike
            slim = wire.frame(("submit", replace(step, choices=Choices(flags=step.choices.flags))))
        self._flights.append(self._runners[step.program])
        for rank in self._flights[-1]:
            self.team.send(rank, whole if rank == self._split.sampler else slim)

    def collect(self) -> Indices:
        ranks = self._flights.popleft()
        answers: list[tuple[Indices, list[Logprobs | None]]] = self.team.ask(dict.fromkeys(ranks, ("collect",)))
        sampled, self._logprobs = answers[ranks.index(self._split.sampler)]
        return sampled

    def logprobs(self) -> list[Logprobs | None]:
        return self._logprobs

    def logits(self, outputs: int) -> NDArray[np.float32]:
        rows: NDArray[np.float32] = self.team.ask({self._split.sampler: ("logits", outputs)})[0]
        return rows

    def embed(self, pixels: Floats, places: Indices) -> Floats:
        rows: Floats = self.team.ask(dict.fromkeys(self._runners[VISION], ("embed", pixels, places)))[0]
        return rows

    def write(self, buffer: str, values: Indices) -> None:
        holders = self._holders(buffer)
        parts = [values] * len(holders)
        if buffer == REPLAY:
            ends = np.cumsum([plan.buffers[REPLAY].row_bytes // 4 for plan in holders])
            parts = np.split(values.reshape(-1, ends[-1]), ends[:-1], axis=1)
        self.team.ask({plan.rank: ("write", buffer, part) for plan, part in zip(holders, parts, strict=True)})

    def read(self, buffer: str, count: int) -> Indices:
        """The rows of all the ranks that have this buffer, side by side."""
        words = {plan.rank: plan.buffers[buffer].row_bytes // 4 for plan in self._holders(buffer)}
        rows = count // sum(words.values())
        parts = self.team.ask({rank: ("read", buffer, rows * each) for rank, each in words.items()})
        return np.concatenate([part.reshape(rows, -1) for part in parts], axis=1).ravel()

    def use(self, program: str) -> None:
        self.team.ask(dict.fromkeys(range(self._split.ranks), ("use", program)))

    def close(self) -> None:
        self.team.end()

    def _holders(self, buffer: str) -> list[Plan]:
        return [plan for plan in self._plans if buffer in plan.buffers]

    def _invite(self, artifact: Artifact, variant: Variant) -> list[wire.Placed]:
        path, key = str(artifact.path.absolute()), secrets.token_hex()
        handles_stop = callable(signal.getsignal(signal.SIGTERM))
        invitations: dict[int, object] = {}
        for rank, member in enumerate(self.team.members):
            stop_with = os.getpid() if handles_stop and member.process else 0
            where = member.target, member.device, member.nccl
            identity = path, artifact.manifest["sha256"], rank
            invitations[rank] = wire.Invitation(*identity, *where, key, stop_with, variant)
        placed: list[wire.Placed] = self.team.ask(invitations)
        if len(targets := {each.target for each in placed}) > 1:
            raise RunError(
                f"The ranks' hosts would run different targets: {', '.join(sorted(targets))}. "
                "Use hosts with one kind of GPU, or compile the model for one target that all of them run."
            )
        return placed

    def _share(self, placed: Sequence[wire.Placed], rank: int) -> Limits:
        """Ranks in one place divide its memory. Those of one group also run at once, and so divide its cores."""
        sharers = [other for other, each in enumerate(placed) if each.place == placed[rank].place]
        at_once = sum(other in self._split.group(rank) for other in sharers)
        threads = max((self.limits.threads or usable_cores()) // at_once, 1)
        return replace(self.limits, threads=threads, sharers=len(sharers))


def _whole(plans: Sequence[Plan], split: Split) -> Plan:
    """The caches, state, routers and launches of all the ranks, as one plan that is only to be read."""
    caches: dict[str, CacheGroup] = {}
    for name, group in (item for plan in plans for item in plan.caches.items()):
        known = caches.setdefault(name, group._replace(page_bytes=()))
        caches[name] = known._replace(page_bytes=known.page_bytes + group.page_bytes)
    routers = tuple(router for plan in plans for router in plan.routers)
    row_bytes = sum(router.replay_bytes for router in routers)
    buffers = {REPLAY: Buffer(row_bytes, REPLAY_ROWS)} if routers else {}
    state_bytes = tuple(size for plan in plans for size in plan.state_bytes)
    programs: dict[str, tuple[Launch, ...]] = {}
    for name, launches in (item for plan in plans for item in plan.programs.items()):
        programs[name] = programs.get(name, ()) + launches
    whole = plans[0]._replace(kernels={}, programs=programs, rank=split.sampler)
    return whole._replace(caches=caches, buffers=buffers, routers=routers, state_bytes=state_bytes)
