"""Checks and times one stage's choices on a device. Each is a program of one plan, and they share its weights."""

import math
import platform
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from qcompile import _targets
from qcompile._stages import Stage
from qcompile._targets import cpu
from qcompile._targets.draft import Question
from qcompile._targets.lowered import Lowered, Packed
from qcompile._tune import records, trials
from qcompile._tune.steps import make_step, require_room, seconds_per_step
from qcompile_kernels.build import build
from qcompile_kernels.encoding import STORAGE, widen
from qcompile_kernels.source import Binary, Source
from qrun._artifact import WEIGHT_ALIGNMENT, Image
from qrun._devices import open_device
from qrun._errors import RunError
from qrun._plan import Launch, Plan
from qrun._step import Limits, Step

_FILL_TOKENS = 1024
_HEAT_SECONDS = 0.004
_FINALISTS, _FINAL_HEATS = 3, 3
_MARGIN = 0.02  # by which a choice must beat the first guess, or the last bucket's: times vary by about half of it
_TOLERANCE = 0.03  # of the largest result; a wrong tile is off by as much as it is large
_MOST_COMPARED = 1 << 20


class Race:
    def __init__(
        self, target: str, present: _targets.Present, stage: Stage, fields: Mapping[Question, Sequence[Any]]
    ) -> None:
        """`fields` has each question's choices. The first gives the results that the others must match."""
        self._target, self._present, self._fields = target, present, fields
        self._trial = trials.make(stage)
        self._last_winner: object = None
        self.faults: list[str] = []

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            image = self._image(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="qcompile-"))))
            tokens = max(_FILL_TOKENS * bool(self._trial.contexts), *(question.tokens for question in self._fields))
            self._plan, self._limits = image.plan, Limits(tokens, 1, 1, max((tokens, *self._trial.contexts)))
            cleanup.enter_context(records.timing())
            self._device = open_device(image, self._present.device, self._limits)
            cleanup.callback(self._device.close)
            require_room(self._device, image.plan, self._limits.context)
            self._fill()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def winner(self, question: Question) -> tuple[Any, float]:
        """The choice to take, and its seconds."""
        first, *others = self._fields[question]
        want = self._results(question, first)
        if not np.isfinite(want).all() or not want.any():
            raise RunError("its trial gave no results to compare.")
        times = {first: self._seconds(question, first)}
        for choice in others:
            if np.abs(self._results(question, choice) - want).max() <= _TOLERANCE * np.abs(want).max():
                times[choice] = self._seconds(question, choice)
            else:
                self.faults.append(f"Tuning left out {choice} for {question.problem.shape}: its results are wrong.")
        favourites = [choice for choice in (self._last_winner, first) if choice in times]
        heats = {choice: list[float]() for choice in [*favourites, *sorted(times, key=times.__getitem__)[:_FINALISTS]]}
        for _ in range(_FINAL_HEATS):  # in turns, as clocks drift
            for choice, seconds in heats.items():
                seconds.append(self._seconds(question, choice))
        finals = {choice: min(seconds) for choice, seconds in heats.items()}  # a disturbance only ever slows a heat
        best = min(finals, key=finals.__getitem__)
        self._last_winner = next(each for each in [*favourites, best] if finals[each] <= finals[best] * (1 + _MARGIN))
        return self._last_winner, finals[self._last_winner]

    def _rounds(self, tokens: int) -> int:
        """A step must outlast the host's work on it. On a CPU, one pass over the copies does."""
        return 1 if self._target == "cpu" else math.ceil(96 / (1 + tokens / 32) / self._trial.copies)

    def _seconds(self, question: Question, choice: object) -> float:
        self._device.use(_name(question, choice))
        steps = (self._step(question.tokens, context) for context in self._trial.contexts or (question.tokens,))
        seconds = geometric_mean(seconds_per_step(self._device, step, _HEAT_SECONDS) for step in steps)
        return seconds / self._rounds(question.tokens) / self._trial.copies

    def _step(self, tokens: int, context: int) -> Step:
        return make_step(self._plan, 1, tokens, context, sampling=False)

    def _words(self, role: str, tokens: int) -> dict[str, int]:
        """The buffers of an edge, and how many int32s so many tokens take in each."""
        buffers = ((name, buffer) for name, buffer in self._plan.buffers.items() if name.startswith(role))
        return {name: min(buffer.row_count(tokens, 1), tokens) * buffer.row_bytes // 4 for name, buffer in buffers}

    def _results(self, question: Question, choice: object) -> NDArray[np.float32]:
        device, words, dtype = self._device, self._words(trials.RESULT, question.tokens), self._trial.result.dtype
        for name, count in words.items():
            device.write(name, np.zeros(count, np.int32))
        device.use(_name(question, choice))
        device.submit(self._step(question.tokens, max((question.tokens, *self._trial.contexts))))
        device.collect()
        # An odd stride meets every place in a tile.
        parts = [device.read(name, count)[:: count // _MOST_COMPARED | 1] for name, count in words.items()]
        return widen(np.concatenate(parts).view(STORAGE[dtype]), dtype)

    def _fill(self) -> None:
        rng = np.random.default_rng(0)
        noise = rng.standard_normal(1_000_003, np.float32)
        for name, count in self._words(trials.SOURCE, self._limits.tokens).items():
            self._device.write(name, np.resize(noise, count).view(np.int32))
        for name, count in self._words(trials.LOGITS, self._limits.tokens).items():
            popularity = rng.normal(0, 0.5, count // self._limits.tokens)  # real routers have favourites
            logits = rng.standard_normal((self._limits.tokens, len(popularity))) + popularity
            self._device.write(name, logits.astype(np.float32).ravel().view(np.int32))
        for context in range(_FILL_TOKENS, max(self._trial.contexts, default=0) + 1, _FILL_TOKENS):
            self._device.submit(self._step(_FILL_TOKENS, context))
            self._device.collect()

    def _lower(self, asked: Question | None = None, choice: object = None) -> Lowered:
        def choose(question: Question, _: Stage | None) -> Any:
            if asked and (question.problem.shape, question.tokens) == (asked.problem.shape, asked.tokens):
                return choice
            return question.problem.space(question.tokens, self._present.card)[0]

        if self._target == "cpu":
            return cpu.lower(self._trial.stages, platform.machine(), choose)
        return _targets.lower(self._trial.stages, self._target, choose)

    def _image(self, folder: Path) -> Image:
        """The program "text" fills the cache, if the trial has one."""
        entries = {"text": (self._lower(), _FILL_TOKENS if self._trial.contexts else 0)}
        for question, choices in self._fields.items():
            entries |= {_name(question, each): (self._lower(question, each), question.tokens) for each in choices}
        binaries: dict[str, Binary] = defaultdict(lambda: Binary(b""))
        needed = {source.file: source for entry in entries.values() for source in _sources(*entry, binaries)}
        binaries |= build(list(needed.values()))
        for file in needed:
            (folder / file).write_bytes(binaries[file].image)

        plan = entries["text"][0].plan(binaries)._replace(kernels={}, buffers={}, programs={})
        for name, (lowered, tokens) in entries.items():
            own = lowered.plan(binaries)
            plan.kernels.update({key: kernel for key, kernel in own.kernels.items() if kernel.file in needed})
            for key, buffer in own.buffers.items():
                plan.buffers[key] = max(buffer, plan.buffers.get(key, buffer), key=lambda each: each.row_bytes)
            plan.programs[name] = _launches(own, tokens) * (1 if name == "text" else self._rounds(tokens))
        weights = {name: packed for lowered, _ in entries.values() for name, packed in lowered.weights.items()}
        return Image(plan, folder, folder / "weights", 0, _write_weights(folder / "weights", weights))


def _name(question: Question, choice: object) -> str:
    return f"{question.tokens} {choice}"


def _launches(plan: Plan, tokens: int) -> tuple[Launch, ...]:
    """Those that a step of so many tokens, and no outputs, may run."""
    counts = {"tokens": tokens} | dict.fromkeys(("outputs", "adjusted", "scored", "spliced", "forks", "pairs"), 0)
    counts |= {"tiles": 0} if tokens < 2 else {}

    def may_run(launch: Launch) -> bool:
        known = (when for when in launch.when if when.of in counts)
        return all(low <= counts[of] <= (math.inf if high is None else high) for of, low, high in known)

    return tuple(filter(may_run, plan.programs["text"])) if tokens else ()


def _sources(lowered: Lowered, tokens: int, binaries: Mapping[str, Binary]) -> Sequence[Source]:
    plan = lowered.plan(binaries)
    if not plan.capabilities:  # a CPU's kernels come in libraries
        return lowered.sources
    files = {plan.kernels[launch.kernel].file for launch in _launches(plan, tokens)}
    return [source for source in lowered.sources if source.file in files]


def _write_weights(path: Path, weights: Mapping[str, Packed]) -> dict[str, tuple[int, int]]:
    """Packing is slow, so a matrix repeats its first piece, and its copies share that."""
    places, firsts = {}, {}
    with path.open("wb") as file:
        for name, packed in weights.items():
            key = "copy" if name.startswith("copy") else name
            if key not in firsts:
                firsts[key] = np.ascontiguousarray(packed.pieces[0]()).reshape(-1).view(np.uint8)
            start = file.tell()
            for done in range(0, packed.size, len(firsts[key])):
                file.write(firsts[key][: packed.size - done].data)
            file.write(bytes(-packed.size % WEIGHT_ALIGNMENT))
            places[name] = start, file.tell()
    return places
