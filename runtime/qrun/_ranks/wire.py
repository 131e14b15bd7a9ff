"""Connections between a leader and its ranks, and what passes over them."""

import hmac
import os
import pickle
import socket
import struct
from typing import Any, NamedTuple

from qrun._variants import PLAIN, Variant

BEAT_SECONDS = 1  # a busy rank says so this often
SILENCE_SECONDS = 60  # after which the other end counts as lost
_LENGTH = struct.Struct("<Q")
_PROOF_BYTES = 32
Address = bytes | tuple[str, int]  # of a Unix socket with no file, or of a TCP one


class Invitation(NamedTuple):
    artifact: str
    sha256: str
    rank: int
    target: str | None  # None leaves the choice to a rank on another host
    device: str | None
    nccl: bool  # if it has a GPU
    key: str  # for the ranks' own links
    stop_with: int  # a process to pass SIGTERM on to, or 0
    variant: Variant = PLAIN


class Placed(NamedTuple):
    target: str
    place: str  # ranks with the same one share their memory
    address: Address
    nccl_ids: dict[str, bytes]  # of the communicators that it founds


class Opened(NamedTuple):
    description: str
    pages: int
    window_pages: int
    seats: int
    overlaps: bool


class Busy(NamedTuple):
    pass


class Failed(NamedTuple):
    message: str


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def receive(connection: socket.socket) -> Any:
    """Only from a socket pair, or from an end that has passed `greet`."""
    return pickle.loads(read(connection, *_LENGTH.unpack(read(connection, _LENGTH.size))))


def read(connection: socket.socket, size: int) -> bytearray:
    fill(connection, memoryview(data := bytearray(size)))
    return data


def fill(connection: socket.socket, room: memoryview) -> None:
    while room:
        if not (count := connection.recv_into(room)):
            raise ConnectionResetError("the other end hung up")
        room = room[count:]


def listen(host: str | None) -> socket.socket:
    """On a free port, or with no host on this machine alone."""
    if host:
        return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("")
    listener.listen(socket.SOMAXCONN)
    return listener


def address_of(listener: socket.socket) -> Address:
    address: Address = listener.getsockname()
    return address if isinstance(address, bytes) else address[:2]


def connect(address: Address, key: str) -> socket.socket:
    if isinstance(address, bytes):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address)
    else:
        connection = socket.create_connection(address, SILENCE_SECONDS)
    return _greet(connection, key, calling=True)


def accept(listener: socket.socket, key: str) -> socket.socket:
    """The first caller that has the key. Others, such as a probe of the port, are dropped."""
    while True:
        try:
            return _greet(listener.accept()[0], key, calling=False)
        except (ConnectionError, TimeoutError):
            continue


def _greet(connection: socket.socket, key: str, calling: bool) -> socket.socket:
    """Each end proves that it has the key, without sending it."""

    def proof(caller: bool, challenge: bytes | bytearray) -> bytes:
        return hmac.digest(os.fsencode(key), bytes([caller]) + challenge, "sha256")

    try:
        connection.settimeout(SILENCE_SECONDS if calling else SILENCE_SECONDS / 10)
        connection.sendall(challenge := os.urandom(_PROOF_BYTES))
        connection.sendall(proof(calling, read(connection, _PROOF_BYTES)))
        if not hmac.compare_digest(read(connection, _PROOF_BYTES), proof(not calling, challenge)):
            raise ConnectionRefusedError("it has another key")
    except OSError:
        connection.close()
        raise
    connection.settimeout(None)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # a host that fails sends no goodbye
        for option, value in (("NODELAY", 1), ("KEEPIDLE", SILENCE_SECONDS // 2), ("KEEPINTVL", 10), ("KEEPCNT", 3)):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{option}"), value)
    return connection
