"""Build a folder out of sight and publish it by rename: an artifact is whole or absent."""

import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from qcompile import _swap
from qcompile._errors import CompileError
from qcompile._progress import size_text
from qcompile._threads import thread_pool
from qrun._artifact import MANIFEST, FileEntry, sealed

_LITTER = (".DS_Store", "Thumbs.db")
_BYTECODE = re.compile(r"__pycache__/__main__\.[\w.-]+")  # `python ARTIFACT` leaves it
_ELSEWHERE = "Choose another folder with -o."
_TURN_SECONDS = 3


class Folder:
    """Writes files, and keeps the size and hash of each for the manifest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: dict[str, FileEntry] = {}

    def write(self, name: str, content: str | bytes) -> None:
        self.stream(name, [content.encode() if isinstance(content, str) else content])

    def write_json(self, name: str, content: object) -> None:
        self.write(name, json.dumps(content, indent=1) + "\n")

    def write_manifest(self, facts: dict[str, Any]) -> str:
        """Returns its hash."""
        manifest = sealed(facts | {"files": dict(sorted(self.files.items()))})
        self.write_json(MANIFEST, manifest)
        return str(manifest["sha256"])

    def adopt(self, name: str, other: Path, entry: FileEntry) -> bool:
        """Take the file of this name from another artifact, if it is what `entry` says."""
        source, path = Path(os.path.realpath(other / name)), self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            try:
                os.link(source, path)
            except OSError:
                shutil.copyfile(source, path)
            with path.open("rb") as file:  # ours, because the other may be replaced at any time
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            if entry == {"size": path.stat().st_size, "sha256": digest}:
                self.files[name] = entry
                return True
        path.unlink(missing_ok=True)
        return False

    def stream(
        self, name: str, pieces: Iterable[bytes | memoryview], advance: Callable[[int], None] = lambda size: None
    ) -> None:
        path, digest = self.path / name, hashlib.sha256()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, thread_pool(1) as hasher:
            for piece in pieces:
                hashed = hasher.submit(digest.update, piece)  # hashing takes as long as writing
                advance(file.write(piece))
                hashed.result()
            self.files[name] = {"size": file.tell(), "sha256": digest.hexdigest()}


def check_output(output: Path) -> None:
    """Refuse a place that cannot be written, or where publishing would destroy anything but an artifact."""
    place = Path(os.path.realpath(output))
    with _turn(place):
        _check(output, place)


def recover(output: Path) -> None:
    """Clear up after builds that were killed outright. They leave a hidden folder, and no longer hold its lock."""
    place = Path(os.path.realpath(output))
    with ExitStack() as claims, _turn(place), suppress(OSError):
        for work in sorted(place.parent.iterdir()):
            if work.name.startswith(_work_prefix(place)):
                with suppress(OSError):
                    _swap.recover(work, place)
                    claims.enter_context(_locked(work))
                    claims.callback(shutil.rmtree, work, ignore_errors=True)


def _check(output: Path, place: Path) -> None:
    parent = _existing_parent(place)
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise CompileError(f"Cannot create {output}: {parent} is not a folder that you can write to. {_ELSEWHERE}")
    if not os.path.lexists(place):
        return
    if not place.is_dir():
        raise CompileError(f"{output} is a file, and an artifact is a folder. {_ELSEWHERE}")
    if not os.access(place, os.R_OK | os.W_OK | os.X_OK):
        raise CompileError(f"You do not have permission to replace {output}. {_ELSEWHERE}")
    try:
        own = {MANIFEST, *_manifest_files(place)}
    except (OSError, ValueError, LookupError, TypeError):
        own = set()
    for path in place.rglob("*"):
        name = path.relative_to(place).as_posix()
        if name in own or path.name in _LITTER:
            continue
        if own and (_BYTECODE.fullmatch(name) or (path.is_dir() and not path.is_symlink())):
            continue
        what = f"holds {name}, which is not part of the artifact there" if own else "exists and is not an artifact"
        raise CompileError(f"{output} {what}, so it will not be replaced. Move it, or choose another folder with -o.")
    if os.path.ismount(place) or Path.cwd().is_relative_to(place):
        raise CompileError(f"{output} is a mount point or the current folder, so it cannot be replaced. {_ELSEWHERE}")


def check_space(output: Path, needed: int) -> None:
    place = Path(os.path.realpath(output))
    recover(output)
    free = shutil.disk_usage(_existing_parent(place)).free
    if free < needed:
        raise CompileError(
            f"{output} needs {size_text(needed)} and its disk has {size_text(free)} free. "
            "Free some space, or choose a folder on another disk with -o."
        )


@contextmanager
def staged(output: Path) -> Iterator[Folder]:
    """A hidden folder that becomes `output` if the block ends well, and otherwise vanishes."""
    place = Path(os.path.realpath(output))
    work = place.with_name(_work_prefix(place) + secrets.token_hex(4))
    try:
        with ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, work, ignore_errors=True)
            place.parent.mkdir(parents=True, exist_ok=True)
            with _turn(place):
                (work / _swap.NEW).mkdir(parents=True)
                with suppress(OSError):  # some network file systems have no locks
                    cleanup.enter_context(_locked(work))
            yield Folder(work / _swap.NEW)
            with _turn(place):
                _check(output, place)  # again: a long build gives the folder time to change
                _swap.publish(work, place)
    except OSError as error:
        remedy = "Free some space, or choose a folder on another disk with -o." if is_full(error) else _ELSEWHERE
        raise CompileError(f"Cannot write {output}: {error.strerror or error}. {remedy}") from error


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would kill the process outright, make it exit through every `finally` instead."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def leave(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def is_artifact(place: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return bool(_manifest_files(place))
    return False


def _manifest_files(place: Path) -> list[str]:
    """Other tools write a manifest.json too, so look for ours."""
    manifest = json.loads((place / MANIFEST).read_bytes())
    if "qcompile" not in manifest["toolchain"]:
        raise ValueError("not our manifest")
    return list(manifest["files"])


def _existing_parent(place: Path) -> Path:
    return next((parent for parent in place.parents if os.path.exists(parent)), place)


def _work_prefix(place: Path) -> str:
    return f".{place.name}.qcompile-"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _turn(place: Path) -> Iterator[None]:
    """Builds take turns at looking at an output and changing it, which takes each a moment."""
    deadline = time.monotonic() + _TURN_SECONDS  # the parent is not ours, so another program may hold its lock
    with ExitStack() as held:
        with suppress(OSError):
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    held.enter_context(_locked(place.parent))
                    break
                time.sleep(0.01)
        yield
