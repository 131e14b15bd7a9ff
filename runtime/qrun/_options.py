"""The choices that an artifact leaves to run time, and checks for the values that callers give."""

import numbers
import reprlib
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from qrun._errors import RunError

CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3")  # the last two are vLLM's names for one type
SPECULATIONS = ("off", "ngram", "mtp")


class BadValue(RunError):
    """The option or request field `name` has a value that cannot be used."""

    def __init__(self, message: str, name: str | None = None) -> None:
        super().__init__(message)
        self.name = name


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    wanted = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise BadValue(f"{name} must be a whole number {wanted}, not {reprlib.repr(value)}.", name)


def real_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value <= high and not value < low:
        return float(value)
    raise BadValue(f"{name} must be a number from {low:g} to {high:g}, not {reprlib.repr(value)}.", name)


def ordered(name: str, values: object, wanted: str) -> list[Any]:
    """The items of a list, an iterator, an array or a tensor. Text, sets and mappings iterate too, but by mistake."""
    items = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(items, str | bytes | bytearray | Set | Mapping) or not isinstance(items, Iterable):
        raise BadValue(f"{name} must be {wanted}, not {reprlib.repr(values)}.", name)
    return list(items)


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the device's default."""

    device: str | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    threads: int | None = None
    prefix_caching: bool = True
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    speculate: str = "off"
    max_image_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, low, high in (
            ("max_model_len", 2, None),
            ("max_num_seqs", 1, 4096),
            ("max_num_batched_tokens", 1, 65536),
            ("threads", 1, 1024),
            ("kv_cache_memory_bytes", 1, None),
            ("max_image_tokens", 1, 65536),
        ):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(flag(name), value, low, high))
        if self.gpu_memory_utilization is not None:
            real_number(flag("gpu_memory_utilization"), self.gpu_memory_utilization, 0.001, 1)
        for name, allowed in (("kv_cache_dtype", CACHE_DTYPES), ("speculate", SPECULATIONS)):
            if (value := getattr(self, name)) not in allowed:
                raise BadValue(f"{flag(name)} must be {' or '.join(allowed)}, not {reprlib.repr(value)}.", name)
        if self.prefix_caching not in (True, False):
            raise BadValue(f"enable_prefix_caching must be True or False, not {reprlib.repr(self.prefix_caching)}.")


def flag(name: str) -> str:
    return "--" + ("enable_prefix_caching" if name == "prefix_caching" else name).replace("_", "-")
