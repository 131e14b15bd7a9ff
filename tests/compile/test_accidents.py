"""Builds that are killed, run out of disk, or run at the same time."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import qcompile
from qcompile import CompileError, _staging, _swap
from qcompile_kernels import build
from support.bundles import python, snapshot

# Publishes a newer folder, and is killed before the given one of its calls to the system that Python audits.
KILLED = """
import os, signal, sys
from pathlib import Path
from qcompile import _staging, _swap

if sys.argv[2] == "renames":
    _swap._exchange = lambda *_: False
for moment in map(int, sys.stdin):
    if not (child := os.fork()):
        left = iter(range(moment, -1, -1))
        sys.addaudithook(lambda event, _: event == "os.kill" or next(left) or os.kill(os.getpid(), signal.SIGKILL))
        with _staging.staged(Path(sys.argv[1])) as folder:
            for name in ("a", "b/c"):
                folder.write(name, "newer")
            folder.write_manifest({"toolchain": ["qcompile"]})
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def publish(place, text, names=("a", "b/c")):
    with _staging.staged(place) as folder:
        for name in names:
            folder.write(name, text)
        folder.write_manifest({"toolchain": ["qcompile"]})
    return snapshot(place)


@pytest.mark.parametrize("way", ["exchange", "renames"])
def test_a_kill_at_any_moment_leaves_the_older_artifact_or_the_newer(tmp_path, way):
    place, seen = tmp_path / "out", []
    newer, older = publish(place, "newer"), publish(place, "older")
    if way == "exchange" and not _swap._exchange(place, place):
        pytest.skip("this file system cannot exchange two folders")
    command = [sys.executable, "-c", KILLED, place, way]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as builds:
        for moment in count():
            print(moment, file=builds.stdin, flush=True)
            if (status := int(builds.stdout.readline())) == 0:
                break
            assert status == -signal.SIGKILL
            found = snapshot(place)
            with pytest.raises(CompileError, match="does not exist"):  # even a build that fails clears up
                qcompile.compile("./no/model", target="cpu", output=place)
            assert snapshot(place) == (found or older) and os.listdir(tmp_path) == ["out"]
            seen.append([older, newer, {}].index(found))
            publish(place, "older")
    assert set(seen) == ({0, 1} if way == "exchange" else {0, 1, 2})


@pytest.mark.parametrize("exchange", [True, False])
def test_many_publishers_of_two_outputs_all_succeed(tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(_swap, "_exchange", lambda *_: False)

    outputs = [tmp_path / "one", tmp_path / "two"]

    def run(name):
        for output in 10 * outputs:
            _staging.recover(output)
            _staging.check_output(output)
            with _staging.staged(output) as folder:
                folder.write(f"{name}/{name}", name)
                folder.write_manifest({"toolchain": ["qcompile"]})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, "abcd"))
    assert sorted(tmp_path.iterdir()) == outputs and [len(snapshot(output)) for output in outputs] == [3, 3]


def test_builds_at_once_from_a_cold_cache_in_any_surroundings_give_the_same_bytes(tiny, pristine, tmp_path):
    def start(output, seed, zone, umask, cores):
        settings = {"QCOMPILE_CACHE": str(tmp_path / "cache"), "PYTHONHASHSEED": seed, "TZ": zone}
        command = [sys.executable, "-m", "qcompile", tiny.path, "--target", "cpu", "-o", tmp_path / output]
        process = subprocess.Popen(command, env=os.environ | settings, umask=umask, stderr=subprocess.PIPE)
        os.sched_setaffinity(process.pid, sorted(os.sched_getaffinity(0))[:cores])
        return process

    builds = [start("out", "1", "JST-9", 0o077, 1), start("out", "2", "PST8", 0o002, 4)]
    for process in builds:
        log = process.communicate(timeout=300)[1]
        assert process.returncode == 0, log
    assert snapshot(tmp_path / "out") == snapshot(pristine) and sorted(os.listdir(tmp_path)) == ["cache", "out"]
    cached = [build._load(entry).image for entry in (tmp_path / "cache/kernels").iterdir()]
    assert sorted(cached) == sorted(path.read_bytes() for path in pristine.glob("targets/cpu/kernels/*"))


def test_a_disk_that_really_fills_keeps_the_older_artifact(tiny, pristine, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    size = sum(len(content or "") for content in snapshot(pristine).values()) * 3 // 2
    mount = f'mount -t tmpfs -o size={size} none "$1"'
    if not shutil.which("unshare") or python("-rm", "sh", "-c", mount, "sh", disk, interpreter="unshare").returncode:
        pytest.skip("needs to mount a small disk in a namespace")
    unforeseen = "from qcompile import _cli, _staging; _staging.check_space = lambda *_: None; _cli.main()"
    script = f'{mount}; cp -r "$2" "$1/out"; "$3" -c "$4" "$5" --target cpu -o "$1/out"; echo $?; cp -r "$1" "$1.after"'
    done = python(
        "-rm", "sh", "-c", script, "sh", disk, pristine, sys.executable, unforeseen, tiny.path, interpreter="unshare"
    )
    assert done.stdout == "1\n" and "No space left on device. Free some space" in done.stderr
    assert "Traceback" not in done.stderr and os.listdir(tmp_path / "disk.after") == ["out"]
    assert snapshot(tmp_path / "disk.after/out") == snapshot(pristine)
