"""Start the server. The engine goes first, so that loading weights overlaps this process's own imports."""

import errno
import signal
import socket
import warnings

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._options import Options
from qrun._server.worker import STOP_SIGNALS, Worker


def listen(host: str, port: int) -> socket.socket:
    """Take the port before anything slow. Clients that come early wait in its backlog."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise RunError(f"Port {port} on {host} is in use. Stop what holds it, or choose another --port.") from None
        raise RunError(f"Cannot listen on {host} port {port}: {error}. Check --host and --port.") from None


def serve(
    artifact: Artifact,
    options: Options,
    listener: socket.socket,
    served_name: str | None,
    api_key: str | None,
    origins: frozenset[str],
    media_hosts: frozenset[str] = frozenset(),
) -> None:
    # Until the event loop takes them. An exception from a signal is lost if it lands in a fork or import hook.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    worker = Worker(artifact, options, listener)
    try:
        import asyncio

        from qrun._server.access import Access
        from qrun._server.lifetime import Identity, serve_until_stopped
        from qrun._text.codec import Codec

        warnings.filterwarnings("ignore", module="PIL")  # they are about a client's file
        codec = Codec(artifact)
        codec.preload()
        identity = Identity(
            served_name or artifact.name, name_required=bool(served_name), access=Access(api_key, origins, media_hosts)
        )
        asyncio.run(serve_until_stopped(listener, worker, codec, identity))
    finally:
        worker.end(patience=0)
