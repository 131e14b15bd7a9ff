"""One replica: it relays requests to its own server, so that every route works as it does without Ray."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from ray import serve
from yarl import URL

from qrun._errors import RunError
from qrun._fleet.child import Child
from qrun._fleet.loopback import confine_replica
from qrun._fleet.ranks import Ranks
from qrun._fleet.spec import Spec
from qrun._fleet.wire import Ask, Head, ServerLost, passed_on

# Ray reports a failed constructor as the text of a traceback. These set our message apart in it.
FAULT_START, FAULT_END = "<qrun>", "</qrun>"
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5  # between a stream's messages, for each open request and in all


class Replica:
    async def __init__(self, spec: Spec) -> None:  # type: ignore[misc]  # Serve awaits it
        confine_replica()
        self._name = serve.get_replica_context().replica_id.unique_id
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=("Content-Type",),
        )
        self._open = 0
        self._ranks = Ranks(spec)
        self._child: Child | None = None
        try:
            self._child = Child(spec, await self._ranks.environment())
            self._url = self._child.url
            await self.check_health()
        except RunError as error:
            raise RunError(f"{FAULT_START}{error}{FAULT_END}") from None

    async def relay(self, ask: Ask) -> AsyncIterator[str | Head | bytes]:
        """Yields this replica's name, the answer's head, and for a stream its events, always whole."""
        yield self._name
        url = URL(self._url + ask.target, encoded=True)
        self._open += 1
        try:
            # To leave this block early closes the connection, which cancels the sequences.
            async with self._session.request(ask.method, url, headers=ask.headers, data=ask.body or None) as response:
                if response.status == 503:
                    raise ServerLost
                headers = passed_on(list(response.headers.items()))
                if response.content_type != "text/event-stream":
                    yield Head(response.status, headers, await response.read())
                    return
                yield Head(response.status, headers, None)
                rest = b""
                async for chunk in response.content.iter_any():
                    events, end, rest = (rest + chunk).rpartition(b"\n\n")
                    if end:
                        yield events + end
                        await self._gather(response.content)
        except aiohttp.ClientError:
            raise ServerLost from None
        finally:
            self._open -= 1

    async def _gather(self, stream: aiohttp.StreamReader) -> None:
        """Let events pile up. A message through Ray costs more than a token does, whatever its size."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(self._open * _PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)):
                await stream.wait_eof()

    async def read(self, path: str) -> tuple[str, str] | None:
        """This replica's name and a page of its server's, or None if that has failed."""
        try:
            async with self._session.get(self._url + path, raise_for_status=True) as response:
                return self._name, await response.text()
        except aiohttp.ClientError:
            return None

    async def check_health(self) -> None:
        if self._child and await self.read("/health") is None:
            raise RunError(await asyncio.to_thread(self._child.last_words))
        await self._ranks.check()

    async def __del__(self) -> None:
        await self._session.close()
        if self._child:
            await asyncio.to_thread(self._child.stop)
        await asyncio.to_thread(self._ranks.end)
