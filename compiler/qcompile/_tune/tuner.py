"""Answers a lowering's questions, and knows where each answer came from."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NamedTuple

import qcompile_templates
from qcompile import _targets
from qcompile._errors import CompileError
from qcompile._progress import Progress
from qcompile._stages import Stage
from qcompile._targets.draft import Question
from qcompile._tune import records, trials
from qcompile._tune.records import Record
from qcompile_kernels.build import toolchain_version
from qcompile_kernels.cpu.schedule import ANY_CPU, Scheduling
from qcompile_kernels.source import ToolchainError
from qrun._errors import RunError

Origin = Literal["imported", "measured", "shipped", "nearest", "model"]
BUDGETS = {"off": 0, "auto": 60, "full": 600}
_AUTO_CHOICES = 6


@dataclass(frozen=True)
class Settings:
    mode: str = "auto"
    budget: float = BUDGETS["auto"]  # in seconds, for each target
    imported: Sequence[Record] = ()

    @staticmethod
    def parse(mode: str | None, budget: float | None, file: str | PathLike[str] | None) -> "Settings":
        mode = "auto" if mode is None else mode
        if not isinstance(mode, str) or mode not in BUDGETS:
            raise CompileError(f"Unknown --tune {mode!r}. Use off, auto or full.")
        if budget is not None and not (isinstance(budget, int | float) and 0 <= budget < math.inf):
            raise CompileError(f"--tune-budget is {budget!r}. Give a number of seconds, 0 or more.")
        if mode == "off" and (file or budget):
            raise CompileError(f"--tune off has no use for --{'tuning' if file else 'tune-budget'}. Leave one out.")
        imported = records.read(Path(os.path.expanduser(file))) if file else ()
        return Settings(mode, BUDGETS[mode] if budget is None else budget, imported)


class Answer(NamedTuple):
    choice: Any
    origin: Origin
    record: Record | None = None


class Tuner:
    def __init__(self, target: str, settings: Settings) -> None:
        self.target, self.settings = target, settings
        self.warnings: list[str] = []
        self.answers: dict[Question, Answer] = {}
        self._askers: dict[Question, Stage] = {}
        self._measured: set[Question] = set()
        self.present = None if settings.mode == "off" else _targets.card_present(target)
        self.card = self.present.card if self.present else _targets.usual_card(target)
        imported = [record for record in settings.imported if record.capability == self.card.capability]
        if target == "cpu" and settings.mode != "full":  # the build machine is seldom the one that serves
            self.card, imported = ANY_CPU, [each for each in settings.imported if each.family == Scheduling.family]
        if imported and all(record.card != self.card for record in imported):
            self.card = imported[0].card  # the artifact is for the machine that made them
        self._kin: dict[tuple[str, str, int], list[tuple[Origin, Record]]] = defaultdict(list)
        if settings.mode != "off":
            self._learn("shipped", records.read(records.SHIPPED))
            self._learn("measured", records.cached())
            self._learn("imported", imported)

    def choose(self, question: Question, stage: Stage | None) -> Any:
        if question not in self.answers:
            self.answers[question] = self._look_up(question)
            if stage:
                self._askers[question] = stage
        return self.answers[question].choice

    def forget(self) -> None:
        """Before another lowering, so that `answers` are only its own."""
        self.answers, self._askers = {}, {}

    def measure(self, progress: Progress) -> bool:
        """Time what the mode asks for, heaviest first, until the budget ends. Returns whether anything was timed."""
        if not (self.present and self.settings.budget and (groups := self._unmeasured())):
            return False
        from qcompile._tune.race import Race

        most = None if self.settings.mode == "full" else _AUTO_CHOICES
        with progress.step("tuning", sum(map(len, groups))) as advance:
            deadline = time.monotonic() + self.settings.budget
            try:
                for questions in takewhile(lambda _: time.monotonic() < deadline, groups):
                    fields = {each: each.problem.space(each.tokens, self.card)[:most] for each in questions}
                    with Race(self.target, self.present, self._askers[questions[0]], fields) as race:
                        for question in takewhile(lambda _: time.monotonic() < deadline, questions):
                            self._keep(question, *race.winner(question))
                            advance(1)
                        self.warnings += race.faults
            except (RunError, ToolchainError, OSError) as error:
                self.warnings.append(f"Tuning stopped at {questions[0].problem.shape}: {error}")
            else:
                if left := sum(map(len, groups)) - len(self._measured):
                    self.warnings.append(f"Tuning ran out of time with {left} choices to go. Raise --tune-budget.")
        return bool(self._measured)

    def used_records(self) -> list[Record]:
        return [answer.record for answer in self.answers.values() if answer.record]

    def report(self) -> list[dict[str, Any]]:
        return [
            {"family": problem.family, "shape": problem.shape, "tokens": tokens, "choice": str(choice), "from": origin}
            for (problem, tokens), (choice, origin, _) in self.answers.items()
        ]

    def _unmeasured(self) -> list[list[Question]]:
        """Each stage's questions. Unasked, only a GPU is timed: a CPU's times vary with all else that it runs."""
        full = self.settings.mode == "full"
        if not self.present or self.present.card != self.card:
            return []
        groups: dict[Stage, list[Question]] = defaultdict(list)
        for question, stage in self._askers.items():
            if full or (self.answers[question].origin in ("nearest", "model") and trials.matters(stage)):
                groups[stage].append(question)
        return [groups[stage] for stage in sorted(groups, key=trials.weight_bytes, reverse=True)]

    def _learn(self, origin: Origin, learned: Sequence[Record]) -> None:
        """What is learned later is preferred."""
        for record in learned:
            if record.card == self.card:
                self._kin[record.family, record.kin, record.tokens].insert(0, (origin, record))

    def _keep(self, question: Question, choice: object, seconds: float) -> None:
        record = self._record(question)._replace(choice=str(choice), microseconds=round(seconds * 1e6, 1))
        records.remember([record])
        self._learn("measured", [record])
        self._measured.add(question)

    def _record(self, question: Question) -> Record:
        problem, toolchain = question.problem, _targets.toolchain(self.target)
        built_by = qcompile_templates.fingerprint(*problem.templates), f"{toolchain} {toolchain_version(toolchain)}"
        return Record(*self.card, problem.family, problem.shape, question.tokens, *built_by, problem.kin, "", 0)

    def _look_up(self, question: Question) -> Answer:
        problem, tokens = question
        space = {str(choice): choice for choice in problem.space(tokens, self.card)}
        kin = [pair for pair in self._kin.get((problem.family, problem.kin, tokens), ()) if pair[1].choice in space]
        if not kin:
            return Answer(next(iter(space.values())), "model")
        try:
            key = self._record(question).key
        except ToolchainError:  # a dry run needs none, and a build says what is missing
            key = ()
        origin, record = min(kin, key=lambda pair: (pair[1].key != key, pair[1].shape != problem.shape))
        return Answer(space[record.choice], origin if record.key == key else "nearest", record)
