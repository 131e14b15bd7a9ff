"""Prometheus metrics, with vLLM's names and meanings.

They are counted in plain numbers on the event loop. prometheus_client, whose own histograms take a lock for each
value, is imported at the first scrape and only writes them out.
"""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING

from qrun._notes import Prefill, Stats

if TYPE_CHECKING:
    from prometheus_client import Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = [float(f"{step}e{power}") for power in range(-3, 4) for step in (1, 1.5, 2.5, 5, 7.5)]
_TOKENS = [float(step * 10**power) for power in range(7) for step in (1, 2, 5)]


@dataclass(slots=True)
class Timeline:
    """One sequence's progress. Times are by time.monotonic."""

    arrived: float
    prompt_tokens: int
    prefill: Prefill = field(default_factory=Prefill)
    tokens: int = 0
    first_token: float = 0.0
    last_token: float = 0.0


class Histogram:
    def __init__(self, name: str, meaning: str, bounds: Sequence[float] = _SECONDS) -> None:
        self.name, self.meaning, self.bounds = name, meaning, bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Metrics:
    def __init__(self) -> None:
        self.prompt_tokens = 0
        self._generation_tokens = 0
        self._finished = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._first_token = Histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self._gaps = Histogram("inter_token_latency_seconds", "From each token of a reply to the next.")
        self._mean_gap = Histogram("request_time_per_output_token_seconds", "A reply's mean time between tokens.")
        self._latency = Histogram("e2e_request_latency_seconds", "From a request's arrival to its end.")
        self._queue = Histogram("request_queue_time_seconds", "From reaching the engine to the first step.")
        self._prefill = Histogram("request_prefill_time_seconds", "From the first step to the first token.")
        self._decode = Histogram("request_decode_time_seconds", "From the first token to the last.")
        self._prompts = Histogram("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._replies = Histogram("request_generation_tokens", "Tokens in a reply.", _TOKENS)

    def add_token(self, timeline: Timeline, now: float) -> None:
        if timeline.tokens:
            self._gaps.add(now - timeline.last_token)
        else:
            self._first_token.add(now - timeline.arrived)
            timeline.first_token = now
        timeline.last_token = now
        timeline.tokens += 1
        self._generation_tokens += 1

    def finish(self, timeline: Timeline, reason: str) -> None:
        self._finished[reason] += 1
        if reason not in ("stop", "length"):
            return
        decoding = timeline.last_token - timeline.first_token
        self._latency.add(time.monotonic() - timeline.arrived)
        self._queue.add(timeline.prefill.queue_seconds)
        self._prefill.add(timeline.prefill.seconds)
        self._decode.add(decoding)
        self._mean_gap.add(decoding / max(timeline.tokens - 1, 1))
        self._prompts.add(timeline.prompt_tokens)
        self._replies.add(timeline.tokens)

    def render(self, stats: Stats, model: str) -> bytes:
        """The body of /metrics, of CONTENT_TYPE."""
        from prometheus_client import generate_latest

        return generate_latest(_Scrape(list(self._families(stats, model))))

    def _families(self, stats: Stats, model: str) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        gauge, counter, guesses = GaugeMetricFamily, CounterMetricFamily, stats.guesses
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Sequences that hold a place in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Sequences that wait for one.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of the cache that is held, from 0 to 1.", stats.usage),
            (counter, "prompt_tokens", "Prompt tokens, cached or not.", self.prompt_tokens),
            (counter, "generation_tokens", "Generated tokens.", self._generation_tokens),
            (counter, "prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", stats.prefix_queries),
            (counter, "prefix_cache_hits", "Prompt tokens found there.", stats.prefix_hits),
            (counter, "num_preemptions", "Times that a sequence gave up its cache to another.", stats.preemptions),
            (counter, "spec_decode_num_drafts", "Times that a sequence brought guesses to a step.", guesses.trials),
            (counter, "spec_decode_num_draft_tokens", "Tokens that were guessed.", guesses.made),
            (counter, "spec_decode_num_accepted_tokens", "Those that were right.", sum(guesses.accepted)),
        ):
            family = kind(f"vllm:{name}", meaning, labels=["model_name"])
            family.add_metric([model], value)
            yield family
        finished = counter("vllm:request_success", "Sequences that ended.", labels=["model_name", "finished_reason"])
        for reason, number in self._finished.items():
            finished.add_metric([model, reason], number)
        total = gauge("qrun:cache_slots", "Pages or seats in a pool.", labels=["model_name", "pool"])
        free = gauge("qrun:cache_slots_free", "Those that no sequence holds.", labels=["model_name", "pool"])
        for pool, slots in stats.pools.items():
            total.add_metric([model, pool], slots.total)
            free.add_metric([model, pool], slots.free)
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        placed = counter(name, "Right guesses, by their place in a step.", labels=["model_name", "position"])
        for position, number in enumerate(guesses.accepted):
            placed.add_metric([model, str(position)], number)
        yield from (finished, total, free, placed)
        for each in vars(self).values():
            if isinstance(each, Histogram):
                histogram = HistogramMetricFamily(f"vllm:{each.name}", each.meaning, labels=["model_name"])
                buckets = zip([*map(str, each.bounds), "+Inf"], accumulate(each.counts), strict=True)
                histogram.add_metric([model], list(buckets), each.sum)
                yield histogram


@dataclass
class _Scrape:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families
