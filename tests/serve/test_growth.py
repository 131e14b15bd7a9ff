"""What a finished request leaves behind."""

import asyncio
import gc
import logging
import socket
import tracemalloc
import weakref
from collections.abc import Callable

import pytest
from aiohttp import web

from qrun._request import Request, Sampling
from qrun._server.connections import HttpServer
from qrun._server.link import EngineLink
from qrun._server.wire import Ready, frame
from qrun._step import Limits
from support.fake_device import fake_runner
from support.loads import both_modes

LIMITS = Limits(tokens=64, outputs=64, sequences=16, context=64)
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


def penalized(first: int, max_tokens: int) -> Request:
    return Request([first, 2, 3], max_tokens, Sampling(repetition_penalty=1.3))


@both_modes
@pytest.mark.parametrize("cancelled", [False, True])
def test_no_more_rows_of_tallies_are_touched_than_sequences_need_at_once(overlaps: bool, cancelled: bool) -> None:
    """The fake device checks at each step that a row holds its owner's tokens."""
    runner = fake_runner(LIMITS, 64, 16, overlaps)
    runner.scheduler.add(100, penalized(1, 60))
    for key in range(10):
        runner.scheduler.add(key, penalized(key, 30 if cancelled else 2))
        for _ in range(3):
            runner.advance()
        if cancelled:
            runner.scheduler.cancel(key)
    rows = [recount.row for step in runner.device.steps if step.choices for recount in step.choices.recounts]
    assert rows == [0] + [1] * 10


@pytest.mark.parametrize("answered", [False, True])
def test_a_closed_connection_is_freed_without_the_collector(answered: bool) -> None:
    async def hang_up() -> bool:
        arrived = asyncio.Event()

        async def handle(_: web.BaseRequest) -> web.Response:
            arrived.set()
            if not answered:
                await asyncio.Event().wait()
            return web.Response()

        server, (ours, theirs) = HttpServer(handle, logging.getLogger()), socket.socketpair()
        transport = weakref.ref((await asyncio.get_running_loop().connect_accepted_socket(server, theirs))[0])
        with ours:
            ours.sendall(GET)
            await arrived.wait()
        for _ in range(50):
            await asyncio.sleep(0)
        return transport() is None

    gc.disable()
    try:
        assert asyncio.run(hang_up())
    finally:
        gc.enable()


def http_server(arrived: asyncio.Event) -> tuple[Callable[[], asyncio.BaseProtocol], bytes]:
    async def handle(_: web.BaseRequest) -> web.Response:
        arrived.set()
        return web.Response()

    return HttpServer(handle, logging.getLogger()), GET


def engine_link(arrived: asyncio.Event) -> tuple[Callable[[], asyncio.BaseProtocol], bytes]:
    return lambda: EngineLink(arrived.set), frame(Ready("", "", 1, 1, 1, ""))


@pytest.mark.parametrize("receiver", [http_server, engine_link])
def test_a_small_read_makes_no_large_allocation(
    receiver: Callable[[asyncio.Event], tuple[Callable[[], asyncio.BaseProtocol], bytes]],
) -> None:
    """One that is then shrunk fragments glibc's heap."""

    async def peak() -> int:
        arrived, (ours, theirs) = asyncio.Event(), socket.socketpair()
        protocol, message = receiver(arrived)
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(protocol, theirs)
        tracemalloc.start()
        try:
            ours.sendall(message)
            await arrived.wait()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            transport.abort()
            ours.close()

    assert asyncio.run(peak()) < 128 << 10
