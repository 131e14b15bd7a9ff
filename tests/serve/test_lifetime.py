"""How the server starts, stops and fails. Its device is paced, so that a request lasts long enough to disturb."""

import os
import signal
import socket
import sys
import time

import pytest

from support.paced_qrun import FAULT, NAN_AT_ONCE, NAN_LATER
from support.serving import PACED_QRUN, Server, events, named_events, qrun, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

LONG = {"prompt": "hello", "max_tokens": 500, "ignore_eos": True, "temperature": 0}


@pytest.fixture
def server(artifact):
    with Server(artifact, "--threads", 1, "--max-num-seqs", 1, command=PACED_QRUN) as running:
        yield running
        assert "Traceback" not in running.log


def open_stream(server, **fields):
    return server.send("/v1/completions", LONG | {"stream": True} | fields).getresponse()


def engine_process(server):
    (child,) = set(server.processes()) - {server.process.pid}
    return child


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_only_seat(server, stream):
    connection = server.send("/v1/completions", LONG | {"prompt": ["hello"] * 100, "stream": stream})
    assert server.ask("/health")[0] == 200
    connection.close()
    # The abandoned request would hold the seat for 500 s, and this one times out after 60.
    assert server.ask("/v1/completions", LONG | {"max_tokens": 2})[0] == 200
    wait_until(lambda: " 499 " in server.log)


def test_a_full_queue_is_a_429(server):
    held = open_stream(server, prompt=["a"] * 1024)
    status, body = server.ask("/v1/completions", {"prompt": ["a"] * 10})
    assert (status, body["error"]["code"]) == (429, "queue_full")
    held.close()


def test_logits_that_are_not_finite_fail_one_request_and_no_other(server, engine):
    for stream in (False, True):
        status, body = server.ask("/v1/completions", LONG | {"prompt": [NAN_AT_ONCE], "stream": stream})
        assert (status, body["error"]["code"]) == (500, "logits_not_finite")
    stream = open_stream(server, prompt=[NAN_LATER])
    server.process.send_signal(signal.SIGSTOP)  # so that the fault is read together with the tokens before it
    time.sleep(0.2)
    server.process.send_signal(signal.SIGCONT)
    *chunks, last = events(stream)
    assert last["error"]["code"] == "logits_not_finite"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 5
    reply = server.ask("/v1/completions", LONG | {"max_tokens": 20})[1]["choices"][0]["text"]
    assert reply == engine.generate("hello", max_tokens=20, temperature=0, ignore_eos=True)


@pytest.mark.parametrize("receiver", ["server", "group", "engine"])
def test_sigterm_finishes_streams_and_refuses_new_work(server, receiver):
    stream, pid = open_stream(server, max_tokens=100), server.process.pid
    os.kill(engine_process(server) if receiver == "engine" else -pid if receiver == "group" else pid, signal.SIGTERM)
    wait_until(lambda: server.ask("/health")[0] == 503)
    assert server.ask("/v1/completions", LONG)[0] == 503
    chunks = events(stream)
    assert len(chunks) == 100 and chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(30) == 0 and server.processes() == []


def test_ctrl_c_ends_streams_at_once(server):
    stream = open_stream(server)
    os.killpg(server.process.pid, signal.SIGINT)
    assert "shutting down" in events(stream)[-1]["error"]["message"]
    assert server.process.wait(30) == 0 and server.processes() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_start_up_leaves_nothing_behind(artifact, number):
    with Server(artifact, wait=False) as server:
        wait_until(lambda: len(server.processes()) > 1)
        os.killpg(server.process.pid, number)
        server.process.wait(30)
        assert server.processes() == [] and "Traceback" not in server.log


def test_the_engine_does_not_outlive_a_killed_server(server):
    open_stream(server, prompt=["hello"] * 100)
    server.process.kill()
    wait_until(lambda: server.processes() == [])


def test_a_device_fault_fails_health_and_the_process(server):
    status, body = server.ask("/v1/completions", {"prompt": [FAULT]})
    assert (status, body["error"]["message"]) == (500, "The device fell over.")
    assert server.ask("/health")[0] == 503
    assert server.process.wait(30) == 1 and server.log.endswith("qrun: The device fell over.\n")


def test_a_killed_engine_fails_its_streams_and_the_process(server):
    stream = open_stream(server)
    os.kill(engine_process(server), signal.SIGKILL)
    assert events(stream)[-1]["error"]["code"] == "engine_failed"
    assert server.process.wait(30) == 1 and "signal 9" in server.log


@pytest.mark.parametrize("blow", ["drain", "interrupt", "fault"])
def test_streams_of_every_api_end_in_their_own_way(artifact, blow):
    turns, length = [{"role": "user", "content": "a"}], 150 if blow == "drain" else 450
    bodies = {
        "chat/completions": {"messages": turns, "max_tokens": length},
        "responses": {"input": turns, "max_output_tokens": length},
        "messages": {"messages": turns, "max_tokens": length},
    }
    with Server(artifact, "--threads", 1, command=PACED_QRUN) as server:

        def open_all():
            sent = [server.send(f"/v1/{path}", bodies[path] | {"stream": True, "ignore_eos": True}) for path in bodies]
            return [connection.getresponse() for connection in sent]

        for stream in open_all():
            stream.close()
        wait_until(lambda: server.log.count("finish=cancelled") == 3)
        streams = open_all()
        if blow == "fault":
            assert server.ask("/v1/completions", {"prompt": [FAULT]})[0] == 500
        else:
            server.process.send_signal(signal.SIGTERM if blow == "drain" else signal.SIGINT)
        chat, response, message = (named_events(stream)[-1] for stream in streams)
        if blow == "drain":
            assert chat[1]["choices"][0]["finish_reason"] == "length"
            assert (response[0], message[0]) == ("response.incomplete", "message_stop")
        else:
            assert (response[0], message[0]) == ("response.failed", "error")
            errors = chat[1]["error"], response[1]["response"]["error"], message[1]["error"]
            assert all(("fell over" if blow == "fault" else "shutting down") in error["message"] for error in errors)
        assert server.process.wait(30) == (blow == "fault") and "Traceback" not in server.log


def test_a_busy_port_is_reported_before_the_artifact_is_opened(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        result = qrun(tmp_path / "missing", "--port", holder.getsockname()[1])
    assert result.returncode == 1 and "is in use" in result.stderr and "--port" in result.stderr
