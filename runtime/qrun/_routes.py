"""The self-test's check of routers.

Rounding flips near-ties between experts, and one flip changes all that follows. So the device is made to use the
reference's experts, and each router is checked apart: its logits must be the reference's as closely as rounding allows,
and the experts that it would have taken must be the best by those logits.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qrun._noise import Errors, Floats
from qrun._plan import REPLAY, REPLAYING, Plan
from qrun._step import Device, Indices

Seen = tuple[Indices, Floats]  # the experts that a router would have taken, and its logits

_MAX_BANDS = 32
_SCORE_SLACK = 1e-3  # relative: far more than an approximate exponential is off
_SUM_SLACK = 1e-6  # for adding the bias in float32


class Rule(NamedTuple):
    """Experts are rated by score plus bias, and come from the groups whose best `group_best` ratings sum highest."""

    score: Literal["softmax", "sigmoid"] = "softmax"
    bias: Floats | None = None
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1

    def allows(self, choices: Indices, logits: Floats) -> NDArray[np.bool_]:
        """For each token, whether these are its best experts, in any order and with near-ties going either way."""
        tokens, experts = logits.shape
        taken = np.zeros((tokens, experts + 1), bool)
        np.put_along_axis(taken, np.where((choices >= 0) & (choices < experts), choices, experts), True, axis=1)
        taken = taken[:, :experts]
        allowed: NDArray[np.bool_] = taken.sum(axis=1) == choices.shape[1]
        low, high = self._ratings(logits)
        rivals = ~taken
        if self.kept_groups < self.groups:
            used = taken.reshape(tokens, self.groups, -1).any(axis=2)
            group_low, group_high = (
                np.sort(ratings.reshape(tokens, self.groups, -1))[..., -self.group_best :].sum(axis=2)
                for ratings in (low, high)
            )
            kept = used | (group_low > np.sort(group_high)[:, [-self.kept_groups - 1]])
            dropped = group_high < np.sort(group_low)[:, [-self.kept_groups]]
            allowed &= (kept.sum(axis=1) <= self.kept_groups) & ~(used & dropped).any(axis=1)
            rivals &= kept.repeat(experts // self.groups, axis=1)
        allowed &= np.where(taken, high, np.inf).min(axis=1) >= np.where(rivals, low, -np.inf).max(axis=1)
        return allowed

    def _ratings(self, logits: Floats) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The least and the most that float32 arithmetic could make of each."""
        wide = logits.astype(np.float64)
        if self.score == "sigmoid":
            scores = 1 / (1 + np.exp(np.minimum(-wide, 700)))
        else:
            scores = np.exp(wide - wide.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        ratings = scores if self.bias is None else scores + self.bias
        slack = _SCORE_SLACK * scores + _SUM_SLACK * np.abs(ratings) + 1e-30
        return ratings - slack, ratings + slack


class Route(NamedTuple):
    """What one router did in the reference. Every pass went on with `choices`."""

    choices: Indices  # [tokens, chosen]
    logits: Floats  # [tokens, experts]
    rounded: Mapping[str, Seen]  # by target
    rule: Rule


@dataclass(frozen=True)
class RouterAnswer:
    """Its logits are kept as the model's are: times random signs, and summed in bands."""

    choices: Indices
    rule: Rule
    signs: NDArray[np.int8]  # [experts]
    sums: Floats  # [tokens, bands]
    size: float  # of a band's sum, leaving out what all of a token's logits share
    limits: Mapping[str, Errors]  # by target

    def fault(self, target: str, choices: Indices, logits: Floats) -> str | None:
        errors = Errors.of((_band_sums(logits, self.signs) - self.sums) / self.size)
        if fault := errors.fault(self.limits[target], "expert", _band_width(len(self.signs))):
            return fault
        if wrong := int((~self.rule.allows(choices, logits)).sum()):
            return f"it takes the wrong experts for {wrong} of {len(choices)} tokens"
        return None


def record(routes: Sequence[Route]) -> list[RouterAnswer]:
    answers: list[RouterAnswer] = []
    for choices, logits, rounded, rule in routes:
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), logits.shape[1])
        sums = _band_sums(logits, signs)
        spread = max(float(logits.std(axis=1).mean()), 0.01 * float(np.abs(logits).mean()), 1e-6)
        size = spread * _band_width(len(signs)) ** 0.5
        limits = {}
        for target, (own, rounded_logits) in rounded.items():
            if np.isfinite(rounded_logits).all() and not rule.allows(own, rounded_logits).all():
                raise ValueError(f"router {len(answers)} of the reference does not follow its rule")
            limit = Errors.allowed((_band_sums(rounded_logits, signs) - sums) / size)
            if answers:  # errors carry on, and among many routers one would be lucky in its rounded pass
                before = answers[-1].limits[target]
                limit = Errors(max(limit.median, before.median), max(limit.position, before.position), limit.bands)
            limits[target] = limit
        answers.append(RouterAnswer(choices, rule, signs, sums, size, limits))
    return answers


def to_arrays(answers: Sequence[RouterAnswer]) -> dict[str, NDArray[Any]]:
    """Routers of one shape share an array of records: hundreds of small arrays would be slow to load."""
    if not answers:
        return {}
    records = []
    for answer in answers:
        rule = answer.rule
        fields: dict[str, Any] = {
            "choices": answer.choices.astype(np.min_scalar_type(len(answer.signs))),
            "signs": answer.signs,
            "sums": answer.sums,
            "size": np.float32(answer.size),
            "rule": np.array([rule.score == "sigmoid", *rule[2:]], np.int32),
            "bias": np.empty(0, np.float32) if rule.bias is None else rule.bias,
        }
        for target, (median, position, bands) in answer.limits.items():
            fields[f"limits.{target}"] = np.array([median, position, *bands], np.float32)
        layout = np.dtype([(name, value.dtype, value.shape) for name, value in fields.items()])
        records.append(np.array([tuple(fields.values())], layout))
    runs = groupby(records, key=lambda each: each.dtype)
    return {f"routers.{index}": np.concatenate(list(run)) for index, (_, run) in enumerate(runs)}


def from_arrays(arrays: Mapping[str, NDArray[Any]]) -> list[RouterAnswer]:
    answers = []
    for fields in (fields for name in arrays if name.startswith("routers.") for fields in arrays[name]):
        sigmoid, *grouping = fields["rule"].tolist()
        rule = Rule("sigmoid" if sigmoid else "softmax", fields["bias"] if len(fields["bias"]) else None, *grouping)
        limits = {
            name.removeprefix("limits."): Errors(float(fields[name][0]), float(fields[name][1]), fields[name][2:])
            for name in fields.dtype.names
            if name.startswith("limits.")
        }
        choices, size = fields["choices"].astype(np.int32), float(fields["size"])
        answers.append(RouterAnswer(choices, rule, fields["signs"], fields["sums"], size, limits))
    return answers


class Replay:
    """A device's side of the protocol in `_plan`."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self._device, self._plan = device, plan

    def run(self, choices: Sequence[Indices], logits: Callable[[], Floats]) -> tuple[Floats, list[Seen]]:
        """The logits with each router's choices imposed, and what each router saw. Ranks may repeat the routers."""
        device = self._device
        # All bits set is no expert and no number, so a row that a router leaves unwritten shows.
        rows = np.full((len(choices[0]), self._plan.buffers[REPLAY].row_bytes // 4), -1, np.int32)
        for (imposed, _, _), values in zip(self._columns(rows), cycle(choices), strict=False):
            imposed[:] = values
        device.write(REPLAY, rows)
        device.write(REPLAYING, np.ones(1, np.int32))
        try:
            results = logits()
        finally:
            device.write(REPLAYING, np.zeros(1, np.int32))
        rows = device.read(REPLAY, rows.size).reshape(rows.shape)
        return results, [(own, seen.view(np.float32)) for _, own, seen in self._columns(rows)]

    def _columns(self, rows: Indices) -> Iterator[list[Indices]]:
        start = 0
        for router in self._plan.routers:
            stop = start + router.replay_bytes // 4
            yield np.split(rows[:, start:stop], [router.chosen, 2 * router.chosen], axis=1)
            start = stop


def _band_width(experts: int) -> int:
    return -(-experts // _MAX_BANDS)


def _band_sums(logits: Floats, signs: NDArray[np.int8]) -> Floats:
    sums: Floats = np.add.reduceat(logits * signs, np.arange(0, len(signs), _band_width(len(signs))), axis=1)
    return sums
