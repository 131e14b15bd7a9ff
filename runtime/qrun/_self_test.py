"""The start-up check: the device must reproduce the reference's logits, as closely as its rounding allows.

The compiler records the answers with this same module, so both sides summarise logits alike.
"""

import io
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qrun import _routes
from qrun._artifact import SELF_TEST, Artifact
from qrun._errors import RunError
from qrun._noise import Errors, Floats
from qrun._routes import Replay, RouterAnswer
from qrun._routes import Route as Route
from qrun._routes import Rule as Rule

Logits = Callable[[list[int], list[int] | None], Floats]

# A step of each size that has kernels of its own. The single tokens cross from one 64-token page to the next.
STEPS = (33, 16, 8, 5, 1, 1, 1, 7)
TOKENS = sum(STEPS)
_MAX_BANDS = 1024


@dataclass(frozen=True)
class Answers:
    """Each position's logits, less their mean, times random signs, summed in bands of neighbouring token ids.

    The signs keep distances as they were, on average, and make the sums depend on the order of the logits.
    """

    tokens: list[int]
    signs: NDArray[np.int8]  # [vocabulary]
    sums: Floats  # [tokens, bands]
    noise: Mapping[str, Floats]  # by target: the deviations of a pass that rounds as the target does
    routers: Sequence[RouterAnswer] = ()

    @staticmethod
    def record(
        tokens: Sequence[int], exact: Floats, rounded: Mapping[str, Floats], routes: Sequence[Route] = ()
    ) -> "Answers":
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), exact.shape[1])
        sums = _band_sums(exact, signs)
        noise = {target: _deviations(_band_sums(logits, signs), sums) for target, logits in rounded.items()}
        return Answers(list(tokens), signs, sums, noise, _routes.record(routes))

    def to_bytes(self) -> bytes:
        arrays: dict[str, NDArray[Any]] = {
            "tokens": np.array(self.tokens, "<i4"),
            "signs": self.signs,
            "sums": self.sums,
        }
        arrays |= {f"noise.{target}": noise for target, noise in self.noise.items()}
        arrays |= _routes.to_arrays(self.routers)
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w") as member:  # a bare ZipInfo has a fixed date
                    np.save(member, array)
        return content.getvalue()

    @staticmethod
    def from_bytes(content: bytes) -> "Answers":
        with np.load(io.BytesIO(content)) as arrays:
            noise = {name.removeprefix("noise."): arrays[name] for name in arrays if name.startswith("noise.")}
            return Answers(
                arrays["tokens"].tolist(), arrays["signs"], arrays["sums"], noise, _routes.from_arrays(arrays)
            )

    @property
    def band_width(self) -> int:
        return _band_width(len(self.signs))

    def limits(self, target: str) -> Errors:
        return Errors.allowed(self.noise[target])

    def errors(self, logits: Floats) -> Errors:
        return Errors.of(_deviations(_band_sums(logits, self.signs), self.sums))

    def router_fault(self, target: str, seen: Sequence[_routes.Seen]) -> str | None:
        """Each rank of a group has its own copy of every router, so `seen` may have several runs of them."""
        routers = list(enumerate(self.routers))
        copies = max(len(seen) // max(len(routers), 1), 1)
        for (index, router), (choices, logits) in zip(routers * copies, seen, strict=True):
            if fault := router.fault(target, choices, logits):
                return f"at router {index}, {fault}"
        return None


@dataclass(frozen=True)
class Result:
    tokens: int
    error: float  # the median over positions, from the worse run
    limit: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.tokens} tokens, error {self.error:.4f} (limit {self.limit:.4f}), {self.seconds:.2f} s"


def run(artifact: Artifact, target: str, logits: Logits, replay: Replay | None = None) -> Result:
    """Run the text all at once and in short steps. Raise RunError on a mismatch. Routers need `replay`."""
    start = time.perf_counter()
    answers = Answers.from_bytes(artifact.read(SELF_TEST))
    tokens = answers.tokens
    limits, worst = answers.limits(target), 0.0
    choices = [router.choices for router in answers.routers]
    for manner, steps in (("in prefill", None), ("in short steps and decode", _steps(len(tokens)))):
        if replay and choices:
            results, seen = replay.run(choices, partial(logits, tokens, steps))
        else:
            results, seen = logits(tokens, steps), []
        with np.errstate(all="ignore"):
            errors = answers.errors(results)
            fault = answers.router_fault(target, seen) or errors.fault(limits, "token id", answers.band_width)
        if fault:
            raise RunError(
                f"The self-test failed on {target} {manner}: {fault}. This artifact would give wrong answers here. "
                f"Run `qrun {artifact.path} --check` to look for damaged files, and compile it again."
            )
        worst = max(worst, errors.median)
    return Result(len(tokens), worst, limits.median, time.perf_counter() - start)


def _steps(tokens: int) -> list[int]:
    """STEPS, less the longest ones if the model's context cut the text short."""
    steps, excess = [], TOKENS - tokens
    for size in sorted(STEPS, reverse=True) if excess else STEPS:
        if size > excess:
            steps.append(size - excess)
        excess = max(excess - size, 0)
    return steps


def _band_width(vocabulary: int) -> int:
    return -(-vocabulary // _MAX_BANDS)


def _band_sums(logits: Floats, signs: NDArray[np.int8]) -> Floats:
    starts, factors = np.arange(0, len(signs), _band_width(len(signs))), signs.astype(np.float32)
    return np.stack([np.add.reduceat((row - row.mean()) * factors, starts) for row in logits])  # a row stays in cache


def _deviations(sums: Floats, expected: Floats) -> Floats:
    size = np.sqrt(np.square(expected).mean(axis=1, keepdims=True))
    deviations: Floats = (sums - expected) / np.maximum(size, 1e-6)
    return deviations
