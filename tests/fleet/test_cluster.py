"""Fleets on a cluster that was there before them: two logical nodes on loopback, of one CPU each."""

import os
import secrets
import signal
import socket
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import openai
import pytest
import yaml

import qcompile
import qrun
from support import serving
from support.fleets import ENDLESS, PATIENCE, Fleet, eventually, paused
from support.marks import slow

ROOT = Path(__file__).parents[2]
HELLO = [{"role": "user", "content": "hello"}]
GREEDY = {"model": "m", "messages": HELLO, "max_tokens": 8, "temperature": 0}
# `serve run`, but for the --port that a test's server is always given.
SERVE_RUN = (sys.executable, "-c", "import sys, ray.serve.scripts as s; s.cli(['run', sys.argv[1], *sys.argv[4:]])")


@pytest.fixture(scope="module")
def cluster():
    environment = {
        "PYTHONPATH": str(ROOT / "tests"),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    command = (sys.executable, "-m", "support.fleets")
    with Fleet(2, command=command, environment=environment, ready="Ray is at 127.0.0.1:") as running:
        running.address = f"127.0.0.1:{running.port}"
        yield running


def joining(cluster, artifact, *flags, **options):
    return Fleet(
        artifact, "--ray", "--ray-address", cluster.address, *flags, environment=cluster.environment, **options
    )


def ranks(cluster):
    """Each rank's process, and the raylet of its node."""
    members = cluster.members()
    actors = {each.pid: each.parent for each in members if each.command.startswith("ray::_Rank")}
    return {each.pid: actors[each.parent] for each in members if each.parent in actors}


@slow
def test_a_replica_that_cannot_start_says_why(cluster, artifact):
    with joining(cluster, artifact, "--max-model-len", 1_000_000, ready=None) as fleet:
        assert fleet.process.wait(PATIENCE) == 1
        said = fleet.log.splitlines()[-1]
    assert said.startswith("qrun: A replica could not start. ") and "--max-model-len" in said


def test_ranks_span_nodes_and_a_dead_one_is_replaced_with_its_replica(cluster, checkpoint, one_instruction_set):
    split = checkpoint.with_name("split")
    qcompile.compile(checkpoint, target="cpu", tp=2, output=split)
    with qrun.load(split, threads=1) as engine:
        want = engine.generate(HELLO, max_tokens=8, temperature=0)
    with joining(cluster, split) as fleet:
        create, old = fleet.client().chat.completions.create, ranks(cluster)
        assert len(set(old.values())) == len(old) == 2
        assert create(**GREEDY).choices[0].message.content == want
        assert all(each.is_loopback for each in cluster.addresses() + fleet.addresses())

        stream = create(**GREEDY | ENDLESS)
        os.kill(max(old), signal.SIGKILL)
        with pytest.raises(openai.APIError) as caught:
            list(stream)
        assert caught.value.type == "server_error"
        assert create(**GREEDY).choices[0].message.content == want
        assert len(ranks(cluster)) == 2 and not old.keys() & cluster.pids()

        second = serving.qrun(split, "--ray", "--ray-address", cluster.address, "--port", 0, env=cluster.environment)
        assert second.returncode == 1 and "Ray Serve already runs" in second.stderr
        new = ranks(cluster)
        fleet.process.terminate()
        assert fleet.process.wait(PATIENCE) == 0, fleet.log[-5000:]
    eventually(lambda: not cluster.servers() and not new.keys() & cluster.pids())
    assert cluster.process.poll() is None


@slow
def test_the_example_config_scales_up_and_down_under_serve_run(cluster, artifact, tmp_path):
    config = yaml.safe_load((ROOT / "examples/ray-serve.yaml").read_text())
    (application,) = config["applications"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        config["http_options"]["port"] = free.getsockname()[1]
    application["args"]["artifact"] = str(artifact)
    quick = {"target_ongoing_requests": 1, "look_back_period_s": 2, "upscale_delay_s": 0, "downscale_delay_s": 1}
    application["deployments"][0]["autoscaling_config"] |= quick | {"max_replicas": 2}
    (file := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert config["http_options"]["host"] == "127.0.0.1"
    with Fleet(
        file, "--address", cluster.address, command=SERVE_RUN, environment=cluster.environment, ready=None
    ) as fleet:
        fleet.port = config["http_options"]["port"]

        def replicas():
            assert fleet.process.poll() is None, fleet.log
            with suppress(ConnectionError):
                return len(fleet.running())

        eventually(lambda: replicas() == 1)
        with paused(cluster.engines()), ExitStack() as load:
            for _ in range(4):
                load.enter_context(closing(fleet.send("/v1/completions", {"prompt": "a"})))
            eventually(lambda: replicas() == 2)
        eventually(lambda: replicas() == len(cluster.servers()) == 1)
        assert fleet.ask("/v1/chat/completions", GREEDY)[0] == 200
