"""Build kernel sources in worker processes, through a cache keyed by content."""

import hashlib
import importlib
import json
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from pathlib import Path

from qcompile_kernels.source import Binary, Source, ToolchainError

_ENTRY_FORMAT = 3  # raise it when an entry, or the way that a toolchain is called, changes


def cache_folder() -> Path:
    if chosen := os.environ.get("QCOMPILE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qcompile"


@cache
def toolchain_version(toolchain: str) -> str:
    return str(importlib.import_module(f"qcompile_kernels.toolchains.{toolchain}").version())


def build(sources: Sequence[Source], done: Callable[[bool], None] = lambda cached: None) -> dict[str, Binary]:
    """Return each source's binary, by file. `done` is told of each one, and whether the cache had it."""

    def fetch(source: Source) -> Binary:
        key = json.dumps([_ENTRY_FORMAT, toolchain_version(source.toolchain), astuple(source)])
        entry = cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()
        cached = _load(entry)
        binary = cached or _build_apart(source)
        if not cached:
            _store(entry, binary)
        done(cached is not None)
        return binary

    slowest_first = sorted(sources, key=lambda source: source.toolchain != "triton")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pool = ThreadPoolExecutor(min(cores, 16))
    try:
        return dict(zip((source.file for source in slowest_first), pool.map(fetch, slowest_first), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _load(entry: Path) -> Binary | None:
    """An entry is a checksum, a line of facts, the image and any PTX. A damaged one is a miss."""
    try:
        checksum, _, body = entry.read_bytes().partition(b"\n")
    except OSError:
        return None
    if hashlib.sha256(body).hexdigest().encode() != checksum:
        return None
    line, _, code = body.partition(b"\n")
    facts, size = json.loads(line)
    return Binary(code[:size], facts, code[size:])


def _store(entry: Path, binary: Binary) -> None:
    body = json.dumps([binary.facts, len(binary.image)]).encode() + b"\n" + binary.image + binary.ptx
    with suppress(OSError):  # a cache that cannot be written only costs time
        entry.parent.mkdir(parents=True, exist_ok=True)
        draft = entry.with_suffix(f".{secrets.token_hex(8)}")
        try:
            draft.write_bytes(hashlib.sha256(body).hexdigest().encode() + b"\n" + body)
            draft.replace(entry)
        finally:
            draft.unlink(missing_ok=True)


def _build_apart(source: Source) -> Binary:
    """Compilers can crash and are large, so each runs in a process of its own."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    if inherited := os.environ.get("PYTHONPATH"):
        environment["PYTHONPATH"] += os.pathsep + inherited
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch) / "result"
        command = [sys.executable, "-P", "-m", "qcompile_kernels.build", str(result)]
        worker = subprocess.run(command, input=pickle.dumps(source), capture_output=True, env=environment)
        if worker.returncode:
            log = worker.stderr.decode(errors="replace").strip()[-2000:] or f"exit status {worker.returncode}"
            raise ToolchainError(f"{source.toolchain} could not build {source.file}: {log}")
        binary: Binary = pickle.loads(result.read_bytes())
    return binary


def _work(result: Path) -> None:
    source: Source = pickle.load(sys.stdin.buffer)
    try:
        binary = importlib.import_module(f"qcompile_kernels.toolchains.{source.toolchain}").build(source)
    except ToolchainError as error:
        sys.exit(str(error))
    result.write_bytes(pickle.dumps(binary))


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
