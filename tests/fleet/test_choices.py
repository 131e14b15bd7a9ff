"""What is settled without a Ray: routing, the order of ranks, and bad input."""

import json
import socket
import sys
import tomllib
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from qrun import RunError
from qrun._fleet import command, prefixes
from qrun._fleet.prefixes import Affinity
from qrun._fleet.spec import Front, Replicas
from qrun._options import Options
from qrun._split import Split
from qrun.fleet import build
from support import bundles, serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")


def marks(**fields):
    return prefixes.marks(json.dumps(fields).encode())


def test_marks_go_by_the_prompt_alone_and_a_conversation_keeps_its_own():
    turns = [{"role": "user", "content": "long " * 100}]
    first = marks(system="be brief", messages=turns, seed=1)
    later = marks(messages=[*turns, {"role": "assistant", "content": "so " * 100}], system="be brief")
    assert first and later[: len(first)] == first != later
    assert not set(first) & set(marks(system="be kind!", messages=turns))
    assert marks(prompt=list(range(100))) and marks(prompt="\ud800" * 100)
    assert len(marks(input="x" * 1_000_000)) < 100


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}},
        lambda data: {"type": "input_image", "image_url": f"data:image/jpeg;base64,{data}"},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
    ],
)
def test_an_image_is_shared_whole_or_not_at_all(part):
    def asking(data, question):
        return marks(messages=[{"role": "user", "content": [part("A" * 99_999 + data), {"text": question * 999}]}])

    first = set(asking("one", "a"))
    assert len(first & set(asking("one", "b"))) > 20
    assert len(first & set(asking("two", "a"))) <= 1


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[]", b'"prompt"', b"[" * 100_000], ids=lambda body: body[:9])
def test_a_bad_body_has_no_marks(body):
    assert prefixes.marks(body) == []


def test_the_longest_match_wins_until_its_replica_is_too_far_ahead():
    affinity, prompt = Affinity(), marks(prompt="a" * 1000)
    affinity.note("short", prompt[:2])
    affinity.note("long", prompt[:5])
    assert affinity.choose(prompt, {"short": 0, "long": 2, "none": 0}) == "long"
    assert affinity.choose(prompt, {"short": 1, "long": 3, "none": 0}) == "short"
    assert affinity.choose(prompt, {"short": 3, "long": 3, "none": 0}) == "none"
    assert affinity.choose(prompt, {"long": 125, "none": 100}) == "long"
    assert affinity.choose(prompt, {"long": 126, "none": 100}) == "none"
    affinity.keep_only(["short"])
    assert affinity.choose(prompt, {"short": 1, "long": 0}) == "short"


def test_new_prompts_go_to_the_idlest_or_are_spread_alike_by_every_gateway():
    prompts = [marks(prompt=f"{number} " * 100) for number in range(300)]
    assert {Affinity().choose(prompt, {"a": 1, "b": 0}) for prompt in prompts} == {"b"}
    chosen = [Affinity().choose(prompt, dict.fromkeys("abc", 0)) for prompt in prompts]
    assert chosen == [Affinity().choose(prompt, dict.fromkeys("cba", 0)) for prompt in prompts]
    assert all(Counter(chosen)[name] > 70 for name in "abc")


def test_the_oldest_prompt_is_forgotten(monkeypatch):
    affinity, (old, new) = Affinity(), (marks(prompt=letter * 500) for letter in "ab")
    monkeypatch.setattr(prefixes, "MOST_MARKS", len(new))
    affinity.note("a", old)
    affinity.note("a", new)
    assert [affinity.choose(prompt, {"a": 1, "b": 0}) for prompt in (old, new)] == ["b", "a"]


def test_ranks_of_a_tensor_parallel_group_share_a_node_where_they_can():
    from qrun._fleet.ranks import in_rank_order

    places = [(address[0], address) for address in ("a1", "b1", "a2", "c1", "b2", "a3")]
    assert in_rank_order(places, 2) == ["a1", "a2", "b1", "b2", "a3", "c1"]


def test_a_local_fleet_gets_the_gpus_or_a_share_of_the_cores(monkeypatch):
    def spec(gpus, targets, **options):
        monkeypatch.setattr(command, "_gpus", lambda: gpus)
        artifact = SimpleNamespace(path="model", targets=targets, split=Split(tp=2), vision_settings=lambda: None)
        return command._local_spec(artifact, Options(**options), Front(None, None, frozenset()), Replicas(2, 3))

    monkeypatch.setattr(command, "usable_cores", lambda: 24)
    assert spec(4, ["sm90", "cpu"]).rank_resources == {"CPU": 1, "GPU": 1}
    assert (
        spec(0, ["sm90", "cpu"]).rank_resources == spec(4, ["sm90", "cpu"], device="cpu").rank_resources == {"CPU": 8}
    )
    for gpus, targets in ((3, ["sm90", "cpu"]), (0, ["sm90"])):
        with pytest.raises(RunError, match=f"needs 4 GPUs, and this machine has {gpus}"):
            spec(gpus, targets)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--replicas", 2], 2, "It is for --ray"),
        (["--ray-address", "auto"], 2, "It is for --ray"),
        (["--ray", "--prompt", "a"], 2, "It is for serving"),
        (["--ray", "--replicas", 0], 2, "The least is 1"),
        (["--ray", "--replicas", "3-2"], 2, "a range such as 1-4"),
        (["--ray", "--ray-address", "ray://127.0.0.1:1"], 2, "HOST:PORT"),
        (["--ray", "--port", 0, "--device", "cuda:1"], 1, "Ray chooses each replica's GPUs"),
        (["--ray", "--port", 0, "--device", "cuda"], 1, "was compiled for cpu"),
    ],
)
def test_bad_flags_are_refused(artifact, flags, status, words):
    done = serving.qrun(artifact, *flags)
    assert done.returncode == status and words in done.stderr and "Traceback" not in done.stderr


def test_an_address_with_no_ray_is_refused(artifact):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        done = serving.qrun(artifact, "--ray", "--port", 0, "--ray-address", address)
    assert done.returncode == 1 and done.stderr.startswith(f"qrun: Cannot join Ray at {address}")


def test_without_ray_the_pip_command_is_given_and_other_modes_work(artifact):
    script = "import sys; sys.modules['ray'] = None; import qrun.fleet, qrun.__main__"
    done = bundles.python("-c", script, artifact, "--ray", "--port", 0)
    assert done.returncode == 1
    assert done.stderr.endswith(f"{sys.executable} -m pip install '{command.REQUIREMENT}'\n")
    assert bundles.python("-c", script, artifact, "--info").returncode == 0


def test_ray_is_an_extra_of_the_package_and_of_the_wheel(artifact):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["ray"] == [command.REQUIREMENT]
    assert command.REQUIREMENT in project["optional-dependencies"]["test"]
    with zipfile.ZipFile(next(artifact.glob("runtime/*.whl"))) as wheel:
        metadata = next(wheel.read(name).decode() for name in wheel.namelist() if name.endswith("METADATA"))
    assert f'Requires-Dist: {command.REQUIREMENT}; extra == "ray"' in metadata
    assert "\nray" not in (artifact / "requirements.txt").read_text()


def test_the_builder_reads_its_arguments_as_the_command_reads_flags(artifact, monkeypatch):
    monkeypatch.setattr("qrun._fleet.application.application", lambda spec: spec)
    monkeypatch.setenv("QRUN_API_KEY", "key")
    arguments = {"replicas": 2, "kv_cache_memory_bytes": "1K", "enable_prefix_caching": "false"}
    arguments |= {"speculate": "ngram", "kv_cache_dtype": "fp8", "max_image_tokens": 64}
    arguments |= {"allowed_media_domains": ["A.example", "b.example:81"]}
    spec = build({"artifact": artifact, "allowed_origins": ["http://a", "http://b"], **arguments})
    newer = {name: arguments[name] for name in ("speculate", "kv_cache_dtype", "max_image_tokens")}
    assert spec.options == Options("cpu", threads=1, prefix_caching=False, kv_cache_memory_bytes=1024, **newer)
    assert (spec.replicas, spec.front) == (
        (2, 2),
        (None, "key", {"http://a", "http://b"}, {"a.example", "b.example:81"}),
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "needs the argument artifact"),
        ({"artifact": "a", "port": 1}, "no argument 'port'"),
        ({"artifact": "a", "replicas": "many"}, "neither a count"),
        ({"artifact": "a", "api_key": ""}, "is empty"),
        ({"artifact": "a", "api_key": None}, "is empty"),
    ],
)
def test_the_builder_refuses_bad_arguments(arguments, words):
    with pytest.raises(RunError, match=words):
        build(arguments)
