"""What the gateway and a replica send each other."""

from typing import NamedTuple

Headers = list[tuple[str, str]]
_OF_ONE_HOP = {"connection", "date", "expect", "host", "keep-alive", "server", "te", "transfer-encoding", "upgrade"}


class Ask(NamedTuple):
    method: str
    target: str  # the path and query, still encoded
    headers: Headers
    body: bytes
    marks: list[bytes]
    avoid: frozenset[str] = frozenset()  # replicas that have failed it


class Head(NamedTuple):
    status: int
    headers: Headers
    body: bytes | None  # None for a stream, whose events follow


class ServerLost(Exception):
    """A replica's server has failed or is stopping."""


def passed_on(headers: Headers, *also_without: str) -> Headers:
    return [(name, value) for name, value in headers if name.lower() not in (*_OF_ONE_HOP, *also_without)]
