"""What was fastest where. The same file format serves the package, the cache, artifacts and --tuning."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import qcompile_kernels
from qcompile._errors import CompileError
from qcompile_kernels.build import cache_folder
from qcompile_kernels.tuning import Card

SHIPPED = Path(qcompile_kernels.__file__).with_name("records.json")
_MOST_BYTES = 64 << 20


class Record(NamedTuple):
    capability: str
    processors: int
    family: str
    shape: str
    tokens: int
    source: str  # the fingerprint of the family's templates
    toolchain: str
    kin: str
    choice: str  # only ever matched against a space, so a record cannot put text in a kernel
    microseconds: float  # with the small kernel that runs before it

    @property
    def card(self) -> Card:
        return Card(self.capability, self.processors)

    @property
    def key(self) -> tuple[object, ...]:
        return self[:7]


def to_text(records: Iterable[Record]) -> str:
    """One to a line. Of those with one key, the last is kept."""
    lines = (json.dumps(record._asdict()) for record in sorted({record.key: record for record in records}.values()))
    return '{"records": [\n' + ",\n".join(lines) + "\n]}\n"


def read(path: Path) -> list[Record]:
    remedy = "Give the tuning.json of an artifact that was tuned, or of qcompile's cache."
    try:
        with path.open("rb") as file:
            entries = json.loads(file.read(_MOST_BYTES))["records"]
        records = [Record(*(entry[field] for field in Record._fields)) for entry in entries]
    except OSError as error:
        raise CompileError(f"Cannot read {path}: {error.strerror}. {remedy}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CompileError(f"{path} does not hold tuning records. {remedy}") from None
    for record in records:
        for value, (field, kind) in zip(record, Record.__annotations__.items(), strict=True):
            right = type(value) in ((int, float) if kind is float else (kind,))
            if not right or (kind is int and not 0 < value < 1 << 16):  # type: ignore[operator]
                raise CompileError(f"{path} has a record whose {field} is {value!r:.40}. {remedy}")
    return records


def cached() -> list[Record]:
    """A damaged cache is only an empty one."""
    with suppress(CompileError):
        return read(cache_folder() / "tuning.json")
    return []


def remember(records: Iterable[Record]) -> None:
    """Call it while `timing`. A cache that cannot be written costs only time."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        draft = cache_folder() / f"tuning.{os.getpid()}"
        draft.write_text(to_text([*cached(), *records]))
        draft.replace(cache_folder() / "tuning.json")


@contextmanager
def timing() -> Iterator[None]:
    """Builds on one machine take turns, so that they do not spoil each other's times."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        lock = (cache_folder() / "tuning.lock").open("w")
    except OSError:
        yield
        return
    with lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
