"""`qrun --bench`: the speed of the scheduler and the device, without text or HTTP."""

import random
import statistics
import time
from dataclasses import replace
from typing import Any, NamedTuple

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._info import size, table
from qrun._options import Options
from qrun._request import NOT_FINITE_MESSAGE, Request, Sampling, choose_sampling
from qrun._runner import Runner
from qrun._start import start

CONTEXT, NEW_TOKENS = 1024, 256
MOST_RUNS, ENOUGH_SECONDS = 5, 10


class Shape(NamedTuple):
    """None is the default, or as much of it as fits."""

    context: int | None
    new_tokens: int | None
    sequences: int


def measure(artifact: Artifact, options: Options, shape: Shape, temperature: float, started: float) -> dict[str, Any]:
    if options.speculate != "off":
        raise RunError("--bench has random prompts, on which guesses say nothing. Leave out --speculate.")
    runner, _ = start(artifact, replace(options, prefix_caching=False))  # every run has the same prompts
    ready = time.perf_counter()
    try:
        context, new_tokens, max_tokens = _fit(shape, runner)
        sampling = choose_sampling(artifact.text_settings().generation, temperature, None, None, 0)
        requests = _requests(runner, shape.sequences, context, max_tokens, sampling)
        _run(runner, requests, min(new_tokens, 16))  # warms caches, and lets a GPU capture its graphs
        runs: list[tuple[float, float]] = []
        while not runs or (len(runs) < MOST_RUNS and time.perf_counter() - ready < ENOUGH_SECONDS):
            runs.append(_run(runner, requests, new_tokens))
    finally:
        runner.device.close()
    prefill_seconds, step_seconds = (statistics.median(times) for times in zip(*runs, strict=True))
    target = artifact.report()["targets"][runner.target]
    length = context + max_tokens // 2
    cache_bytes = target["cache_bytes_per_token"] * length
    cache_bytes += target.get("window_bytes_per_token", 0) * min(length, target.get("window", 0))
    own_bytes = cache_bytes // (1 if options.kv_cache_dtype == "auto" else 2) + target.get("state_bytes", 0)
    step_bytes = target["weight_bytes_per_token"] + shape.sequences * own_bytes
    return {
        "model": artifact.name,
        "target": runner.target,
        "device": runner.device.description,
        "context": context,
        "new_tokens": new_tokens,
        "sequences": shape.sequences,
        "temperature": temperature,
        "runs": len(runs),
        "start_seconds": ready - started,
        "prefill_tokens_per_second": shape.sequences * context / prefill_seconds,
        "decode_tokens_per_second": shape.sequences / step_seconds,
        "decode_step_seconds": step_seconds,
        "decode_bytes_per_second": step_bytes / step_seconds,
    }


def describe(figures: dict[str, Any]) -> str:
    lines = {
        "Model": "{model} ({target}) on {device}",
        "Load": "{sequences} x {context} prompt tokens, {new_tokens} new; the median of {runs} runs",
        "Start": "{start_seconds:.2f} s, with the self-test",
        "Prefill": "{prefill_tokens_per_second:,.1f} tokens/s",
        "Decode": "{decode_tokens_per_second:,.1f} tokens/s, {step:.2f} ms a step, {read}/s of weights and cache",
    }
    more = {"step": 1000 * figures["decode_step_seconds"], "read": size(figures["decode_bytes_per_second"])}
    return table([(label, line.format_map(figures | more)) for label, line in lines.items()])


def _fit(shape: Shape, runner: Runner) -> tuple[int, int, int]:
    """The prompt's length, the decode steps to time, and a max_tokens that lasts through them."""
    count, limits = shape.sequences, runner.limits
    if runner.cache.seats and count > limits.sequences:
        raise RunError(
            f"There is recurrent state for only {limits.sequences} sequences. Lower --bench-sequences, or make room "
            "with a higher --max-num-seqs and a lower --max-model-len."
        )
    if count > limits.sequences or (count > 1 and count == limits.tokens):
        raise RunError(f"{count} sequences do not fit in a batch. Raise --max-num-seqs and --max-num-batched-tokens.")
    room = min(runner.context, runner.cache.reach(count))
    context = shape.context or max(1, min(CONTEXT, room * 3 // 4))
    # The first sequences decode while the last are still in prefill.
    lead = 1 if count == 1 else 2 + count * context // (limits.tokens - count)
    new_tokens = shape.new_tokens or min(NEW_TOKENS, room - context - lead)
    if new_tokens < 1 or context + lead + new_tokens > room:
        raise RunError(
            f"With {count} at once a sequence can reach {room} tokens, and this run needs "
            f"{context + lead + max(new_tokens, 1)}. Lower --bench-context, --max-tokens or --bench-sequences."
        )
    return context, new_tokens, lead + new_tokens


def _requests(runner: Runner, count: int, context: int, max_tokens: int, sampling: Sampling) -> list[Request]:
    chooser = random.Random(0)
    return [
        Request(chooser.choices(range(runner.vocabulary), k=context), max_tokens, sampling._replace(seed=index))
        for index in range(count)
    ]


def _run(runner: Runner, requests: list[Request], steps: int) -> tuple[float, float]:
    """Seconds until every sequence has its first token, and then for each step that decodes them all."""

    def advance() -> set[int]:
        events = runner.advance()
        if any(finish == "not_finite" for *_, finish in events):
            raise RunError(NOT_FINITE_MESSAGE)
        return {key for key, *_ in events}

    began = time.perf_counter()
    for key, request in enumerate(requests):
        runner.scheduler.add(key, request)
    while len(requests) - 1 not in advance():
        pass
    prefilled = time.perf_counter()
    for _ in range(steps):
        if len(advance()) != len(requests):
            raise RunError("The cache is too small to decode all the sequences at once. Lower --bench-sequences.")
    finished = time.perf_counter()
    runner.drop_all()
    return prefilled - began, (finished - prefilled) / steps
