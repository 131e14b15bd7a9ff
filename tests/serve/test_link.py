"""The server's link to the engine's real loop, which runs the fake device in a thread."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from qrun._guides import GuideMaker
from qrun._notes import NO_TOKEN
from qrun._request import Request
from qrun._server import link as link_module
from qrun._server import worker
from qrun._server.errors import ApiError
from qrun._server.link import EngineLink
from qrun._step import Limits
from qrun._text.matcher import GrammarFailed
from support.fake_device import POISON, FakeMatcher, fake_runner, logprobs_after, next_token


class Grammars:
    def __init__(self):
        self.go, self.prepared = threading.Event(), threading.Event()
        self.prepare = self.prepared.set

    def matcher(self, grammar, stop_ids):
        assert self.go.wait(60)
        if grammar == "bad":
            raise GrammarFailed("no such rule")
        return FakeMatcher(grammar, stop_ids)


@asynccontextmanager
async def connected(grammars=None):
    runner = fake_runner(Limits(32, 32, 4, 2000, prefix_caching=True), 500, 4, True, seats=9)
    ours, theirs = socket.socketpair()

    def serve():
        with theirs, suppress(ConnectionError):
            worker.run(runner, GuideMaker(grammars or Grammars()), theirs)

    thread = threading.Thread(target=serve)
    thread.start()
    link = EngineLink(lambda: None)
    transport, _ = await asyncio.get_running_loop().create_connection(lambda: link, sock=ours)
    try:
        async with asyncio.timeout(60):
            yield link
    finally:
        transport.abort()
        await asyncio.to_thread(thread.join)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def read_all(job):
    events = []
    while sum(bool(finish) for _, _, finish, _ in events) < len(job.keys):
        events += await job.take()
    return events


def greedy(prompt, count):
    history = list(prompt)
    for _ in range(count):
        history.append(next_token(history))
    return history[len(prompt) :]


def all_free(link):
    stats = link.stats
    return not stats.running and not stats.usage and stats.pools == {"kv": (500, 500), "seats": (9, 9)}


def test_tokens_come_with_their_logprobs_and_a_prompt_can_be_scored_alone():
    async def main():
        async with connected() as link:
            with link.run([Request([1, 2], 1, logprobs=2), Request([3, 4, 5], 0, prompt_logprobs=1)]) as job:
                events = await read_all(job)
        (token,) = greedy([1, 2], 1)
        assert events == [(0, token, "length", logprobs_after([1, 2], False, token, 2)), (1, NO_TOKEN, "length", None)]
        assert job.prefills[0].logprobs is None
        assert list(job.prefills[1].logprobs) == [logprobs_after([3], False, 4, 1), logprobs_after([3, 4], False, 5, 1)]

    asyncio.run(main())


def test_a_reader_that_stalls_pauses_its_own_sequence_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(link_module, "MOST_UNREAD", 100)

    async def main():
        async with connected() as link:
            with link.run([Request([1], 1999, logprobs=8)]) as slow:
                await until(lambda: link.metrics.prompt_tokens and link.stats.waiting == 1 and all_free(link))
                with link.run([Request([2], 20)]) as other:
                    assert [event[1] for event in await read_all(other)] == greedy([2], 20)
                events = await slow.take()
                assert 10 < len(events) < 1999  # what was on its way still came
                wanted = len(events) + 30
                while len(events) < wanted:
                    events += await slow.take()
                assert [event[1] for event in events] == greedy([1], len(events))
            await until(lambda: all_free(link) and not link.stats.waiting)

    asyncio.run(main())


def test_a_grammar_that_is_slow_or_fails_affects_no_other_request():
    async def main():
        async with connected(grammars := Grammars()) as link:
            names = ["end 3", "fail 2", "bad", "end 5"]
            runs = [link.run([Request([1], 9, grammar=name)]) for name in names]
            with runs[0] as good, runs[1] as failing, runs[2] as bad:
                with runs[3], link.run([Request([2], 5)]) as plain:
                    assert len(await read_all(plain)) == 5
                    assert link.stats.waiting == 4
                grammars.go.set()
                assert [event[2] for event in await read_all(good)] == [None, None, "stop"]
                for job, cause in ((failing, "too hard"), (bad, "no such rule")):
                    with pytest.raises(ApiError, match=cause) as error:
                        await read_all(job)
                    assert error.value.status == 400
            await until(lambda: all_free(link) and not link.stats.waiting)

    asyncio.run(main())


def test_grammars_are_prepared_while_the_engine_is_idle(monkeypatch):
    monkeypatch.setattr(worker, "_PREPARE_AFTER_MS", 1)

    async def main():
        async with connected(grammars := Grammars()):
            await until(grammars.prepared.is_set)

    asyncio.run(main())


def test_metrics_count_what_happened():
    async def main():
        async with connected() as link:
            for request in (Request([1] * 30, 4), Request([1] * 30, 6), Request([POISON], 3)):
                with link.run([request]) as job:
                    await read_all(job)
            whole = link.metrics.render(link.stats, 'a "model"').decode()
            with link.run([Request([2], 1999), Request([3], 1999)]) as job:
                await job.take()
                assert link.stats.running == 2 and link.stats.usage >= 2 / 9 - 1e-9
                link.stop(job.keys[0])
            await until(lambda: all_free(link))
            return whole, link.metrics.render(link.stats, 'a "model"').decode()

    def read(text):
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        assert all(sample.labels.pop("model_name") == 'a "model"' for sample in samples)
        return {
            " ".join([sample.name.removeprefix("vllm:"), *sample.labels.values()]): sample.value for sample in samples
        }

    got, later = map(read, asyncio.run(main()))
    want = {
        "num_requests_running": 0,
        "kv_cache_usage_perc": 0,
        "prompt_tokens_total": 61,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 61,
        "prefix_cache_hits_total": 20,
        "request_success_total length": 2,
        "request_success_total error": 1,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_bucket +Inf": 8,
        "request_prompt_tokens_sum": 60,
        "request_generation_tokens_bucket 5.0": 1,
        "request_generation_tokens_bucket 10.0": 2,
        "qrun:cache_slots kv": 500,
        "qrun:cache_slots_free seats": 9,
    }
    assert {name: got[name] for name in want} == want
    queue, prefill, decode = (got[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert decode == pytest.approx(got["inter_token_latency_seconds_sum"]) and min(queue, prefill, decode) > 0
    assert queue + prefill < got["time_to_first_token_seconds_sum"] < got["e2e_request_latency_seconds_sum"] - decode
    assert later["request_success_total stop"] == later["request_success_total abort"] == 1
