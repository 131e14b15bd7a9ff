"""Tensors that stay on disk until some of their rows are asked for."""

import mmap
import os
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qcompile._errors import CompileError
from qcompile._json import DOWNLOAD_AGAIN, MAX_SIZE, refuse_lfs_pointer
from qcompile_kernels.encoding import STORAGE, Array, Float

FLOATS: dict[str, Float] = {"BF16": "bf16", "F16": "f16", "F32": "f32"}
MAX_TENSORS = 1 << 20
SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")
# For a dry run: hollow files, and for each a function that fetches `size` bytes from `start`.
REMOTE: dict[Path, Callable[[int, int], bytes]] = {}


def shard_names(name: str) -> list[str]:
    """The names of all the files in the set that this one belongs to."""
    if not (match := SHARD.fullmatch(name)) or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}" for number in numbers]


def _retain_freed_blocks() -> None:
    """glibc keeps freed memory up to twice the largest array freed so far, if that was under 32 MB.

    Otherwise it hands each block of rows back to the system, and the page faults take longer than the unpacking.
    """
    np.empty(31 << 20, np.uint8)


class File:
    """An open file that any thread may read."""

    def __init__(self, path: Path) -> None:
        self.path, self.fetch = path, REMOTE.get(path)
        _retain_freed_blocks()
        try:
            if not path.exists():
                raise CompileError(f"{path} is missing. Download every file of the model into that folder.")
            if not path.is_file():
                raise CompileError(f"{path} is not a regular file. Save the model to disk first.")
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CompileError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        self.size, self._modified = status.st_size, status.st_mtime_ns
        refuse_lfs_pointer(path, self.read(0, min(self.size, 64)).tobytes())

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        self.require(start + size)
        if self.fetch and size:
            return np.frombuffer(self.fetch(start, size), np.uint8).copy()
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            try:
                count = os.preadv(self.descriptor, [data[done:].data], start + done)
            except OSError as error:
                raise CompileError(f"Cannot read {self.path}: {error.strerror}. Check the disk.") from None
            if not count:
                raise self.damaged("it became shorter during the build")
            done += count
        return data

    def require(self, size: int) -> None:
        if size > self.size:
            raise CompileError(
                f"{self.path} is cut short or damaged: it has {self.size:,} bytes, "
                f"but needs at least {size:,}. {DOWNLOAD_AGAIN}"
            )

    def require_unchanged(self) -> None:
        if os.fstat(self.descriptor).st_mtime_ns != self._modified:
            raise CompileError(f"{self.path} changed during the build. Compile it again once it is complete.")

    def damaged(self, cause: str) -> CompileError:
        return CompileError(f"{self.path} is damaged: {cause}. {DOWNLOAD_AGAIN}")


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # as the file spells it
    dtype: str  # "BF16", "I32", "Q4_0", ...
    shape: tuple[int, ...]  # outermost first
    file: File
    start: int
    size: int  # in bytes
    order: NDArray[np.intp] | None = None  # where each row is stored, if the container moved them

    def __str__(self) -> str:
        return f"{self.name} in {self.file.path.name}"

    def rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """A copy of these rows' bytes, as [rows, bytes]."""
        width = self.size // self.shape[0]
        if self.order is None or start == stop:
            return self.file.read(self.start + start * width, (stop - start) * width).reshape(-1, width)
        stored = self.order[start:stop]
        low, high = int(stored.min()), int(stored.max()) + 1
        return self.file.read(self.start + low * width, (high - low) * width).reshape(-1, width)[stored - low]

    def columns(self, start: int, stop: int, dtype: np.dtype[np.generic]) -> Array:
        """A strided view of these columns of a matrix."""
        assert self.order is None
        if self.file.fetch:
            return self.whole(dtype)[:, start:stop]
        if os.fstat(self.file.descriptor).st_size < self.file.size:  # touching a lost page would kill the process
            raise self.file.damaged("it became shorter during the build")
        return _mapped(self).view(dtype).reshape(self.shape)[:, start:stop]

    def whole(self, dtype: np.dtype[np.generic]) -> Array:
        return self.rows(0, self.shape[0]).view(dtype).reshape(self.shape)

    def matrix_shape(self) -> tuple[int, int]:
        if len(self.shape) != 2 or not all(0 < size <= MAX_SIZE for size in self.shape):
            raise CompileError(
                f"{self} has the shape {list(self.shape)}, but the model needs a matrix "
                f"with sides from 1 to {MAX_SIZE:,}. {DOWNLOAD_AGAIN}"
            )
        return self.shape[0], self.shape[1]

    def expect(self, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
        if self.dtype not in dtypes or self.shape != shape:
            raise CompileError(
                f"{self} is {self.dtype} {list(self.shape)}, but the model needs {' or '.join(dtypes)} {list(shape)}. "
                "Check that the weights and the config come from the same model."
            )

    def require_finite(self, stored: Array, dtype: Float, what: str) -> None:
        """Tested on the bits: NumPy is slow at float16 and has no bfloat16."""
        infinity = {"f16": 0x7C00, "bf16": 0x7F80, "f32": 0x7F800000}[dtype]
        width = STORAGE[dtype].itemsize
        largest_positive = int(stored.view(f"<i{width}").max(initial=0))
        largest_negative = int(stored.view(f"<u{width}").max(initial=0)) - (1 << (8 * width - 1))
        if max(largest_positive, largest_negative) >= infinity:
            raise CompileError(f"{self} has NaN or infinite {what}. Download it again, or use another checkpoint.")


@lru_cache(maxsize=16)  # mapped pages count as resident, so only the tensors in use stay mapped
def _mapped(tensor: Tensor) -> NDArray[np.uint8]:
    lead = tensor.start % mmap.ALLOCATIONGRANULARITY
    try:
        pages = mmap.mmap(tensor.file.descriptor, lead + tensor.size, prot=mmap.PROT_READ, offset=tensor.start - lead)
    except (OSError, ValueError) as error:
        raise CompileError(f"Cannot map {tensor}: {error}. Copy the model to a local disk.") from None
    return np.frombuffer(pages, np.uint8, offset=lead)
