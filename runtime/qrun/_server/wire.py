"""Messages between the server and the engine process, over a socket pair that only they hold."""

import pickle
import struct
from collections.abc import Iterator
from typing import NamedTuple

from qrun._request import Event, Request

_LENGTH = struct.Struct("<I")
READ_SIZE = 1 << 16


class Add(NamedTuple):
    requests: dict[int, Request]  # by key


class Cancel(NamedTuple):
    key: int


class Ready(NamedTuple):
    device: str
    target: str
    vocabulary: int
    context: int
    sequences: int
    cache: str


class Failed(NamedTuple):
    message: str


Message = Add | Cancel | Ready | Failed | list[Event]


def frame(message: Message) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Inbox:
    def __init__(self) -> None:
        self._data = bytearray()

    def feed(self, received: bytes) -> Iterator[Message]:
        """The messages that these bytes complete."""
        data = self._data
        data += received
        while len(data) >= _LENGTH.size and len(data) >= (end := _LENGTH.size + _LENGTH.unpack_from(data)[0]):
            message: Message = pickle.loads(data[_LENGTH.size : end])
            del data[:end]
            yield message
