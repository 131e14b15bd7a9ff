"""Small text files from a checkpoint, and checked access to the settings in them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qcompile._errors import CompileError

MAX_TEXT_BYTES = 128 << 20
MAX_VALUES = 1 << 22  # in a JSON text; parsing takes up to 100 bytes for each
MAX_SIZE = 1 << 24  # of any width, count or context length
DOWNLOAD_AGAIN = "Download the file again."


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CompileError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        if not path.is_file():
            raise CompileError(f"{path} is missing, or is not a regular file. {DOWNLOAD_AGAIN}")
        if path.stat().st_size > limit:
            raise CompileError(f"{path} is over the limit of {limit >> 20} MB for such a file. {DOWNLOAD_AGAIN}")
        data = path.read_bytes()
    except OSError as error:
        raise CompileError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    """Also takes what Windows editors save: a byte order mark, UTF-16, and CRLF."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise CompileError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def require_few_values(text: str, path: Path) -> None:
    """Before parsing, which takes many times the text's size. Marks inside strings count too."""
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise CompileError(f"{path} is over the limit of {MAX_VALUES:,} JSON values. {DOWNLOAD_AGAIN}")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists() and not path.is_symlink():
        return {}
    text = read_text(path)
    require_few_values(text, path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CompileError(f"{path} is not valid JSON: {error}. Repair it, or download it again.") from None
    if not isinstance(content, dict):
        raise CompileError(f"{path} does not hold a JSON object. {DOWNLOAD_AGAIN}")
    return content


class Settings:
    """Values of a checked type and range. A null is the same as an absent key, and no default means required."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()  # for the few keys where null means "none"
        self.origin = origin

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self.invalid(key, f"a whole number from {least} to {most}")
        return int(value)

    def number(self, key: str, default: float | None = None, *, least: float = 1e-30) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not least <= value <= 1e30:
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def items(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        value = self._get(key, default)
        if not isinstance(value, list) or not set(map(type, value)) <= {kind}:
            raise self.invalid(key, f"a list of {kind.__name__}")
        return value

    def section(self, key: str) -> "Settings":
        value = self._get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Settings(value, self.origin)

    def invalid(self, key: str, wanted: str) -> CompileError:
        shown = repr(self.values.get(key))[:60]
        return CompileError(f"{self.origin}: {key} is {shown}, but must be {wanted}. Repair or replace the file.")

    def unsupported(self, what: str, supported: str) -> CompileError:
        return CompileError(f"{self.origin}: {what} is not supported. Use a model with {supported}.")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise CompileError(f"{self.origin} has no {key}. Repair or replace the file.")
        return value
