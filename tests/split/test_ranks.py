"""Ranks as real processes on the cpu target: their answers, and what happens when one fails."""

import json
import os
import shutil
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import qcompile
import qrun
from qrun._artifact import Artifact
from qrun._ranks import processes, wire
from support import checkpoints, families
from support.bundles import python
from support.marks import slow
from support.serving import MARGIN, Server, events, wait_until
from support.serving import qrun as command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

LONG = {"prompt": ["hello"] * 200, "max_tokens": 500, "ignore_eos": True, "stream": True}


def pids(engine):
    return [member.process.pid for member in engine._runner.device.team.members]


def running(ids):
    return [pid for pid in ids if Path(f"/proc/{pid}").exists()]


def ranks_of(server):
    return [pid for pid in server.processes() if b"_ranks.member" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def assert_matches(engine, case):
    for step in (None, 1, 7):
        errors = checkpoints.relative_errors(engine.logits(case.tokens, step), case.logits)
        assert np.median(errors) < 0.002 and np.sum(errors > 0.02) <= 2  # a near-tie between experts may flip


def test_four_ranks_match_transformers_and_leave_nothing_behind(split, hybrid):
    with qrun.load(split) as engine:
        assert_matches(engine, hybrid)
        assert len(running(ids := pids(engine))) == 4
    assert running(ids) == []


@pytest.mark.parametrize(("family", "ranks"), [("gemma2", {"tp": 3}), ("gpt_oss", {"pp": 2})])
def test_windows_tied_heads_and_caps_survive_a_split(one_instruction_set, family, ranks, tmp_path):
    case = families.saved(tmp_path / "model", family)
    with qrun.load(qcompile.compile(case.path, target="cpu", output=tmp_path / "artifact", **ranks)) as engine:
        assert_matches(engine, case)


def test_a_server_samples_scores_and_reuses_prefixes(split, hybrid):
    prompt, greedy = np.random.default_rng(0).integers(256, size=150).tolist(), {"temperature": 0, "ignore_eos": True}
    with Server(split, "--tensor-parallel-size", 2) as server:
        assert "4 ranks" in server.log
        body = greedy | {"prompt": prompt, "max_tokens": 1, "logprobs": 1}
        first, again = (server.ask("/v1/completions", body)[1] for _ in range(2))
        logits = hybrid.oracle(prompt)[-1]
        for reply in (first, again):
            (logprob,) = reply["choices"][0]["logprobs"]["token_logprobs"]
            assert abs(logprob - (logits.max() - np.log(np.exp(logits).sum()))) < MARGIN
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        body = {"prompt": "a", "max_tokens": 20, "structured_outputs": {"choice": ["left", "right"]}}
        assert server.ask("/v1/completions", body)[1]["choices"][0]["text"] in ("left", "right")


@pytest.mark.parametrize(("busy", "rank"), [(False, 1), (True, 0), (True, 3)])
def test_a_killed_rank_fails_requests_and_ends_every_process(split, busy, rank):
    with Server(split, "--max-num-seqs", 2) as server:
        stream = busy and server.send("/v1/completions", LONG).getresponse()
        os.kill(sorted(ranks_of(server))[rank], signal.SIGKILL)
        if stream:
            assert "signal 9" in events(stream)[-1]["error"]["message"]
        assert server.process.wait(30) == 1 and server.processes() == []
        assert "(cpu) was ended by signal 9" in server.log and "Traceback" not in server.log


def test_ranks_do_not_outlive_a_killed_engine_even_in_a_collective(split):
    with Server(split, "--max-num-seqs", 2) as server:
        server.send("/v1/completions", LONG).getresponse()
        frozen, *others = ranks_of(server)
        os.kill(frozen, signal.SIGSTOP)
        (engine,) = set(server.processes()) - {server.process.pid, frozen, *others}
        os.kill(engine, signal.SIGKILL)
        wait_until(lambda: server.processes() == [frozen])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_every_process_is_an_orderly_stop(split, number):
    with Server(split, "--max-num-seqs", 2) as server:
        stream = server.send("/v1/completions", LONG | {"prompt": ["a"] * 8, "max_tokens": 100}).getresponse()
        os.killpg(server.process.pid, number)
        chunks = events(stream)
        assert number == signal.SIGINT or sum(each["choices"][0]["finish_reason"] == "length" for each in chunks) == 8
        assert server.process.wait(30) == 0 and server.processes() == [] and "Traceback" not in server.log


def test_a_frozen_rank_is_given_up_on(split, monkeypatch):
    with qrun.load(split) as engine:
        monkeypatch.setattr(wire, "SILENCE_SECONDS", 6)
        os.kill((ids := pids(engine))[1], signal.SIGSTOP)
        with pytest.raises(qrun.RunError, match=r"Rank 1 \(cpu\) has not answered for 6 s"):
            engine.logits([1, 2, 3])
        assert running(ids) == []
        with pytest.raises(qrun.RunError, match="load the artifact again"):
            engine.logits([1, 2, 3])


def in_every_rank(monkeypatch, statements):
    monkeypatch.setattr(processes, "_MAIN", processes._MAIN.replace("from qrun", f"{statements}; from qrun"))


@slow
def test_a_slow_rank_is_waited_for(split, monkeypatch):
    pause = "lambda *given, usual=d.logits: (time.sleep(9 * (given[1] == 3)), usual(*given))[1]"
    in_every_rank(monkeypatch, f"import time; from qrun._devices.cpu import CpuDevice as d; d.logits = {pause}")
    with qrun.load(split) as engine:
        monkeypatch.setattr(wire, "SILENCE_SECONDS", 6)
        assert np.isfinite(engine.logits([1, 2, 3])).all()


def test_ranks_that_never_find_each_other_give_up(split, monkeypatch):
    lost = "from qrun._ranks import member, wire; wire.connect = lambda *_: time.sleep(600)"
    in_every_rank(monkeypatch, f"import time; {lost}; member._STALL_SECONDS = 1")
    with pytest.raises(qrun.RunError, match="has waited 1 s for its GPU or for other ranks"):
        qrun.load(split)


def test_a_rank_that_cannot_start_says_why(split, tmp_path):
    copy = shutil.copytree(split, tmp_path / "artifact")
    with Artifact(copy).image("cpu", 2).weights.open("r+b") as file:
        file.write(b"\xff" * 16)
    result = command(copy, "--prompt", "a")
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "Rank 2 (cpu) failed" in result.stderr and "rank2.safetensors has a damaged header" in result.stderr


@pytest.mark.parametrize(("tensor", "fault"), [("mlp.gate+", "at router 1"), ("lm_head", "off the reference")])
def test_the_self_test_sees_damage_on_the_last_rank(split, tmp_path, tensor, fault):
    image = Artifact(shutil.copytree(split, tmp_path / "artifact")).image("cpu", 3)
    ((start, stop),) = (place for name, place in image.tensors.items() if tensor in name)
    with image.weights.open("r+b") as file:
        file.seek(image.data_start + start)
        file.write(bytes((stop - start) // 2))
    with pytest.raises(qrun.RunError, match=f"self-test failed.*{fault}"):
        qrun.load(tmp_path / "artifact")
    assert "rank3.safetensors has changed" in command(tmp_path / "artifact", "--check").stderr


def test_ranks_run_the_artifacts_own_runtime(split, tmp_path):
    (tmp_path / "qrun").mkdir()
    (tmp_path / "qrun/__init__.py").write_text("raise SystemExit('another qrun')")
    result = python("-B", split, "--check", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert result.returncode == 0, result.stderr


def test_ranks_that_listen_serve_a_leader_that_has_their_key(split, hybrid, monkeypatch):
    with ExitStack() as stack:
        ranks = [processes.listening("127.0.0.1", "secret") for _ in range(4)]
        for rank in ranks:
            stack.callback(rank.end)
        monkeypatch.setenv("QRUN_RANKS", ",".join(rank.address for rank in ranks))
        monkeypatch.setenv("QRUN_RANK_KEY", "guess")
        with pytest.raises(qrun.RunError, match=f"Cannot reach the rank at {ranks[0].address}: it has another key"):
            qrun.load(split)
        socket.create_connection(("127.0.0.1", int(ranks[1].address.rpartition(":")[2]))).close()
        monkeypatch.setenv("QRUN_RANK_KEY", "secret")
        with qrun.load(split) as engine:
            assert_matches(engine, hybrid)
        assert [rank.ending(patience=30) for rank in ranks] == ["exited with status 0"] * 4


def test_other_ranks_than_an_artifacts_own_need_a_new_build(split):
    assert f"--output {split} --tp 4 --pp 2\n" in command(split, "-tp", 4).stderr
    assert json.loads(command(split, "--info", "--json").stdout)["split"] == {"tp": 2, "pp": 2}
    assert "4, by --tp 2 --pp 2" in command(split, "--info").stdout
