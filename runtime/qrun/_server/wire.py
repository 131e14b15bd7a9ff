"""Messages between the server and the engine process, over a socket pair that only they hold."""

import pickle
import struct
from collections.abc import Iterator
from typing import NamedTuple

from qrun._notes import Notes, Stats
from qrun._request import Event, Request

_LENGTH = struct.Struct("<I")
READ_SIZE = 1 << 16


class Add(NamedTuple):
    requests: dict[int, Request]  # by key


class Cancel(NamedTuple):
    key: int


class Pause(NamedTuple):
    """Set these sequences aside, or take them up again."""

    keys: list[int]
    paused: bool


class Progress(NamedTuple):
    """Sent after each step that has news, and when the engine goes idle. What has nothing new is None."""

    time: float  # by time.monotonic, which both processes share
    events: list[Event]
    notes: Notes | None
    stats: Stats | None


class Ready(NamedTuple):
    device: str
    target: str
    vocabulary: int
    context: int
    sequences: int
    cache: str
    image_tokens: int = 0  # the most for one image


class Failed(NamedTuple):
    message: str


Message = Add | Cancel | Pause | Progress | Ready | Failed


def frame(message: Message) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Inbox:
    def __init__(self) -> None:
        self._data = bytearray()

    def feed(self, received: bytes | memoryview) -> Iterator[Message]:
        """The messages that these bytes complete."""
        data = self._data
        data += received
        while len(data) >= _LENGTH.size and len(data) >= (end := _LENGTH.size + _LENGTH.unpack_from(data)[0]):
            message: Message = pickle.loads(data[_LENGTH.size : end])
            del data[:end]
            yield message
