"""The server from the engine's readiness to a signal or a fault."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web
from aiohttp.http import HttpProcessingError

from qrun._errors import RunError
from qrun._server.access import Access
from qrun._server.calls import Model
from qrun._server.connections import HttpServer
from qrun._server.errors import ApiError
from qrun._server.link import EngineLink
from qrun._server.routes import SHUTTING_DOWN, Routes, log
from qrun._server.worker import STOP_SIGNALS, Worker
from qrun._text.codec import Codec
from qrun._vision.images import ImageReader

DRAIN_SECONDS = 25  # under the 30 that Kubernetes allows
FAULT_SECONDS = 1  # how long /health reports a fault before the process exits


class Identity(NamedTuple):
    name: str
    name_required: bool
    access: Access


async def serve_until_stopped(listener: socket.socket, worker: Worker, codec: Codec, identity: Identity) -> None:
    loop, changed, signals = asyncio.get_running_loop(), asyncio.Event(), set[int]()

    def note(number: int) -> None:
        signals.add(number)
        changed.set()

    async def until(condition: Callable[[], object]) -> None:
        while not condition():
            changed.clear()
            await changed.wait()

    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, note, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    link = EngineLink(changed.set)
    transport, _ = await loop.create_connection(lambda: link, sock=worker.connection)
    await until(lambda: link.ready or link.lost or signals)
    if engine := link.ready:
        images = ImageReader(codec.vision, engine.image_tokens, opens_files=False) if codec.vision else None
        model = Model(identity.name, identity.name_required, codec, engine.context, engine.vocabulary, images)
        routes = Routes(link, model, identity.access, engine.sequences)
        log.addFilter(_without_clients_tracebacks)
        runner = web.ServerRunner(HttpServer(routes.handle, log), shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        gc.freeze()
        log.info(
            f"{identity.name} ({engine.target}) passed its self-test on {engine.device}. Context {engine.context} "
            f"tokens, {engine.cache}, up to {engine.sequences} sequences.\n"
            f"Serving on {_address(listener)}"
        )
        await until(lambda: link.lost or signals)
        routes.accepting = False
        deadline = time.monotonic() + (FAULT_SECONDS if link.lost else DRAIN_SECONDS)
        if link.sequences and signal.SIGINT not in signals:
            log.info(f"Finishing {link.sequences} sequences, for up to {DRAIN_SECONDS} s. Ctrl-C stops at once.")
        while (routes.open_calls or link.lost) and signal.SIGINT not in signals and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            deadline = min(deadline, time.monotonic() + FAULT_SECONDS) if link.lost else deadline
        link.abort(ApiError(503, SHUTTING_DOWN))
        await runner.cleanup()
    failed = link.lost
    transport.abort()
    await until(lambda: link.lost)
    ending = worker.end(patience=5 if engine or failed else 0)
    if failed:
        raise RunError(link.failure or f"The engine process {ending}. If memory ran out, lower --max-model-len.")


def _without_clients_tracebacks(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for malformed HTTP, such as a client that speaks TLS to this port."""
    error = record.exc_info and record.exc_info[1]
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args, record.exc_info = f"Malformed HTTP: {str(error)!r:.200}", (), None
    return True


def _address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
