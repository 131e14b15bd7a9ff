"""Collectives between GPUs, queued on a device's stream. NCCL is loaded only for ranks that use it."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby

from qrun._devices.cuda_collectives import Transfer
from qrun._devices.cuda_driver import Driver
from qrun._errors import RunError
from qrun._plan import SEND, SUM
from qrun._split import Split

_LIBRARY = "libnccl.so.2"
_BYTE, _FLOAT32, _ADD = 1, 7, 0  # of ncclDataType_t and ncclRedOp_t
_WORLD = "world"


class _Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Nccl:
    """Sums use a communicator of the rank's group, and all else one of the world."""

    def __init__(self, split: Split, rank: int) -> None:
        self._library, self._rank = _load(), rank
        self._library.ncclGetErrorString.restype = self._library.ncclGetLastError.restype = ctypes.c_char_p
        self._group = f"group of {split.group(rank)[0]}" if min(split) > 1 else _WORLD
        self._members = {_WORLD: range(split.ranks)} | ({self._group: split.group(rank)} if min(split) > 1 else {})
        self._communicators = {name: ctypes.c_void_p() for name in self._members}

    def found(self) -> dict[str, bytes]:
        """The ids of the communicators that this rank is the first of."""
        ids = {name: _Id() for name, members in self._members.items() if members[0] == self._rank}
        for each in ids.values():
            self._call("ncclGetUniqueId", ctypes.byref(each))
        return {name: bytes(each) for name, each in ids.items()}

    def join(self, gpu: int, ids: Mapping[str, bytes]) -> None:
        """Returns once all the ranks have."""
        self._driver = Driver(gpu)  # it holds the context, which the device will share
        for name, members in self._members.items():
            communicator, founder = ctypes.byref(self._communicators[name]), _Id.from_buffer_copy(ids[name])
            self._call("ncclCommInitRank", communicator, len(members), founder, members.index(self._rank))

    def queue(self, transfers: Sequence[Transfer], stream: int) -> None:
        """Neighbouring sends, or receives, run side by side."""
        on, world = ctypes.c_void_p(stream), self._communicators[_WORLD]
        for kind, alike in groupby(transfers, lambda transfer: transfer.kind):
            self._call("ncclGroupStart")
            for _, address, size, ranks in alike:
                data = ctypes.c_void_p(address)
                if kind == SUM:
                    numbers = ctypes.c_size_t(size // 4), _FLOAT32
                    self._call("ncclAllReduce", data, data, *numbers, _ADD, self._communicators[self._group], on)
                else:
                    name = "ncclSend" if kind == SEND else "ncclRecv"
                    self._call(name, data, ctypes.c_size_t(size), _BYTE, ranks[0], world, on)
            self._call("ncclGroupEnd")

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[name](*arguments):
            texts = self._library.ncclGetErrorString(status), self._library.ncclGetLastError(None)
            cause = ". ".join(text.decode(errors="replace").strip() for text in texts if text)
            raise RunError(f"NCCL reported in {name}: {cause}. NCCL_DEBUG=INFO may say more.")


def _load() -> ctypes.CDLL:
    for path in _candidates():
        with suppress(OSError):
            if hasattr(library := ctypes.CDLL(path), "ncclGetLastError"):  # from 2.13
                return library
    raise RunError(
        "Ranks on several GPUs need NCCL 2.13 or later. Install the artifact's requirements.txt, "
        "or run: pip install nvidia-nccl-cu12"
    )


def _candidates() -> Iterator[str]:
    """NVIDIA's wheel, and then the system's."""
    with suppress(ModuleNotFoundError):
        if spec := find_spec("nvidia.nccl"):
            yield from (f"{folder}/lib/{_LIBRARY}" for folder in spec.submodule_search_locations or ())
    yield _LIBRARY
