"""Put one folder in another's place, so that a kill at any moment loses neither."""

import ctypes
import os
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
NEW, _OLD = "new", "old"


def publish(work: Path, place: Path) -> None:
    """`work / NEW` becomes `place`. Whatever was there is left in `work`."""
    if place.exists() and _exchange(work / NEW, place):
        return
    try:
        if place.exists():
            place.rename(work / _OLD)
        (work / NEW).rename(place)
    finally:
        recover(work, place)


def recover(work: Path, place: Path) -> None:
    """Undo a `publish` that ended between its two renames."""
    if not place.exists() and (work / _OLD).exists() and (work / NEW).exists():
        (work / _OLD).rename(place)


def _exchange(first: Path, second: Path) -> bool:
    """In one step. Some C libraries and network file systems cannot, and any other fault recurs in the renames."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return bool(rename and not rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE))
