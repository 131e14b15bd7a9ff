"""`qrun --ray` on a Ray of its own. Tests share one fleet, until that of SIGTERM stops it."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import anthropic
import openai
import pytest

import qrun
from support.fleets import ENDLESS, PATIENCE, Fleet, eventually, paused
from support.marks import slow

KEY, ORIGIN = "secret", "https://example.com"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def shared_fleet(artifact):
    flags = ("--api-key", KEY, "--served-model-name", "m", "--allowed-origins", ORIGIN, "--max-model-len", 120_000)
    with Fleet(artifact, "--ray", "--replicas", 2, "--threads", 1, *flags) as running:
        yield running


@pytest.fixture
def fleet(shared_fleet):
    eventually(lambda: list(shared_fleet.running().values()) == [0, 0])
    return shared_fleet


def chat(fleet, messages=HELLO, **options):
    options = {"max_tokens": 8, "temperature": 0} | options
    return fleet.client(KEY).chat.completions.create(model="m", messages=messages, **options)


def streamed(fleet):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chat(fleet, stream=True))


def about(topic, question):
    return [{"role": "system", "content": f"Topic {topic}. " * 20}, {"role": "user", "content": question}]


def test_every_api_answers_as_the_engine_does(fleet, artifact):
    with qrun.load(artifact, threads=1) as engine:
        want = engine.generate(HELLO, max_tokens=8, temperature=0)
    assert chat(fleet).choices[0].message.content == streamed(fleet) == want
    response = fleet.client(KEY).responses.create(model="m", input="hello", max_output_tokens=8, temperature=0)
    assert response.output_text == want
    greedy = {"model": "m", "messages": HELLO, "max_tokens": 8, "extra_body": {"temperature": 0}}
    with fleet.anthropic(KEY).messages.stream(**greedy) as stream:
        assert "".join(stream.text_stream) == want
    with closing(fleet.send("/")) as connection:
        assert b"<html" in connection.getresponse().read()


def test_the_flags_and_limits_of_a_server_apply(fleet):
    assert fleet.ask("/health") == (200, {"status": "ok"})
    assert fleet.ask("/v1/completions", {"prompt": "a"})[0] == 401
    assert fleet.ask("/v1/models/m?a=%20", headers=WITH_KEY)[1]["max_model_len"] == 120_000
    assert fleet.ask("/v1/completions", {"prompt": "a", "model": "other"}, WITH_KEY)[0] == 404
    assert fleet.ask("/v1/completions", b"{", WITH_KEY)[0] == 400
    assert fleet.ask("/v1/completions", b" " * (17 << 20), WITH_KEY)[0] == 413
    preflight = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
    with closing(fleet.send("/v1/messages", headers=preflight, method="OPTIONS")) as connection:
        response = connection.getresponse()
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (204, ORIGIN)
    assert not any(KEY in each.command for each in fleet.servers())


def test_all_sockets_are_on_loopback(fleet):
    commands = " ".join(each.command for each in fleet.members())
    assert all(name in commands for name in ("gcs_server", "raylet", "ProxyActor", "ServeReplica", "qrun._fleet.child"))
    assert "dashboard.py" not in commands  # which would have asked for cloud metadata, and hung up by now
    addresses = fleet.addresses()
    assert len(addresses) > 20
    assert [each for each in addresses if not each.is_loopback] == []


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_is_cancelled(fleet, stream):
    body = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": stream}
    ended = sum(fleet.metric("generation_tokens_total").values())
    with closing(fleet.send("/v1/completions", body, WITH_KEY)):
        eventually(lambda: any(fleet.running().values()))
    eventually(lambda: list(fleet.running().values()) == [0, 0])
    assert sum(fleet.metric("generation_tokens_total").values()) - ended < 100_000


def test_prompts_that_start_alike_reach_the_replica_that_has_them_cached(fleet):
    before = fleet.metric("prompt_tokens_total")
    firsts = [chat(fleet, about(topic, "Why?"), max_tokens=1).usage for topic in range(24)]
    assert all(value > before[name] for name, value in fleet.metric("prompt_tokens_total").items())
    for topic, first in enumerate(firsts):
        second = chat(fleet, about(topic, "And how?"), max_tokens=1).usage
        assert first.prompt_tokens_details.cached_tokens < 32 < 128 < second.prompt_tokens_details.cached_tokens


def test_a_hot_prefix_is_shared_out_and_starves_no_other(fleet):
    body = {"messages": about("hot", "Why?"), "max_tokens": 100_000, "ignore_eos": True}
    with ExitStack() as burst:
        for _ in range(12):
            burst.enter_context(closing(fleet.send("/v1/chat/completions", body, WITH_KEY)))
        eventually(lambda: sum(fleet.running().values()) == 12)
        assert min(fleet.running().values()) >= 4
        assert chat(fleet, about("cold", "Why?"), max_tokens=1).usage.completion_tokens == 1


def test_service_continues_when_a_replica_is_killed_under_load(fleet):
    want, old, stop, replies = streamed(fleet), set(fleet.running()), threading.Event(), []
    victim = fleet.servers()[0]
    its_processes = {victim.pid, *(each.pid for each in fleet.engines() if each.parent == victim.pid)}

    def keep_asking():
        while not stop.is_set():
            replies.append(chat(fleet).choices[0].finish_reason)

    def read(stream):
        try:
            for _ in stream:
                if stop.is_set():
                    return "served"
        except openai.APIError as error:
            return error.code
        finally:
            stream.close()

    streams = []
    while not all(fleet.running().values()):
        assert len(streams) < 6, "one replica gets every stream"
        streams.append(chat(fleet, **ENDLESS))
    with ThreadPoolExecutor(len(streams) + 3) as pool:
        readers = [pool.submit(read, stream) for stream in streams]
        askers = [pool.submit(keep_asking) for _ in range(3)]
        try:
            eventually(lambda: len(replies) > 5)
            os.kill(victim.parent, signal.SIGKILL)
            eventually(lambda: any(reader.done() for reader in readers))
            so_far = len(replies)
            eventually(lambda: len(replies) > so_far + 10 or any(asker.done() for asker in askers))
        finally:
            stop.set()
    assert [asker.exception() for asker in askers] == [None] * 3
    assert {reader.result() for reader in readers} == {"replica_lost", "served"}
    assert streamed(fleet) == want
    eventually(lambda: not its_processes & fleet.pids())
    eventually(lambda: len(fleet.running()) == 2)
    assert len(old & set(fleet.running())) == 1


def test_dead_servers_end_streams_in_each_apis_error_and_are_replaced(fleet):
    old, endless = set(fleet.running()), {"model": "m", "stream": True, "extra_body": {"ignore_eos": True}}
    messages = fleet.anthropic(KEY).messages.create(messages=HELLO, max_tokens=100_000, **endless)
    responses = fleet.client(KEY).responses.create(input="hello", max_output_tokens=100_000, **endless)
    for server in fleet.servers():
        os.kill(server.pid, signal.SIGKILL)
    with pytest.raises(anthropic.APIStatusError, match="replica that had this request has failed"):
        list(messages)
    with pytest.raises(openai.APIError, match="replica that had this request has failed"):
        list(responses)
    assert fleet.ask("/health")[0] == 503
    assert chat(fleet).usage.completion_tokens  # it waits for a new replica
    eventually(lambda: len(set(fleet.running()) - old) == 2)


def test_sigterm_lets_a_stream_finish_and_leaves_no_process(fleet):
    stream = chat(fleet, **ENDLESS | {"max_tokens": 2000})
    with paused(fleet.engines()):
        fleet.process.terminate()
        eventually(lambda: "Finishing open requests" in fleet.log)
        eventually(lambda: fleet.send("/v1/models", headers=WITH_KEY).getresponse().status != 200)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert "SIGTERM received" not in fleet.log  # from Ray's crash handler, which would abort a longer wait
    assert fleet.process.wait(PATIENCE) == 0, fleet.log[-5000:]
    eventually(lambda: not fleet.members())


@slow
def test_a_bundle_scales_up_under_load_from_its_own_wheel_and_ctrl_c_ends_it(artifact):
    with Fleet(artifact, "--ray", "--replicas", "1-2", "--max-num-seqs", 2, command=[sys.executable]) as fleet:
        (server,) = fleet.servers()
        assert f"PYTHONPATH={artifact}/runtime/qrun-" in Path(f"/proc/{server.pid}/environ").read_text()
        with paused(fleet.engines()), ExitStack() as load:
            for _ in range(4):
                load.enter_context(closing(fleet.send("/v1/completions", {"prompt": "a"})))
            eventually(lambda: len(fleet.running()) == 2)
            assert fleet.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200  # so by the new one
        os.killpg(fleet.process.pid, signal.SIGINT)  # as a terminal does
        assert fleet.process.wait(PATIENCE) == 0, fleet.log[-5000:]
        eventually(lambda: not fleet.members())


@slow
def test_a_signal_while_ray_starts_leaves_no_process(artifact):
    with Fleet(artifact, "--ray", ready=None) as fleet:
        eventually(lambda: any("raylet/raylet" in each.command for each in fleet.members()))
        fleet.process.terminate()
        assert fleet.process.wait(PATIENCE) == 0, fleet.log[-5000:]
        eventually(lambda: not fleet.members())
