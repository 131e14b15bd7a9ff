"""Connections that leave nothing behind in memory."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from aiohttp import web


def read_buffer() -> memoryview:
    """For an asyncio.BufferedProtocol, and as large as asyncio's own reads.

    A plain protocol's read allocates this much and shrinks it to fit. glibc then keeps the stub for reuse, in the way
    of the next read, and the heap creeps up.
    """
    return memoryview(bytearray(256 << 10))


class HttpServer(web.Server):
    def __init__(self, handle: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], log: logging.Logger) -> None:
        super().__init__(handle, handler_cancellation=True)
        self._log = log
        self._buffer = read_buffer()  # each read is copied out before the next, so all connections share it

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, self._buffer, self._log)


class _Connection(web.RequestHandler, asyncio.BufferedProtocol):
    def __init__(self, server: web.Server, buffer: memoryview, log: logging.Logger) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None, logger=log)  # type: ignore[arg-type]
        self._shared_buffer = buffer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._own_transport = transport  # aiohttp may forget its own before the connection is lost
        super().connection_made(transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._shared_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._shared_buffer[:nbytes]))

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        # asyncio leaves a closed transport in a cycle with its own method. Old ones would pile up until a full
        # collection, which is minutes away even under load.
        if hasattr(self._own_transport, "_read_ready_cb"):
            self._own_transport._read_ready_cb = None
