"""Receive a request's body and have its route read it, within bounds on memory and on the event loop's time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from aiohttp import web

from qrun._options import BadValue
from qrun._server.answer import Answer, compact
from qrun._server.calls import Model
from qrun._server.errors import ApiError
from qrun._server.fetching import fetch
from qrun._server.fields import Fields
from qrun._vision.images import NotFetched

Reader = Callable[[Fields, Model], Answer | dict[str, Any]]

LARGEST_BODY = 16 << 20
LARGEST_WITH_IMAGES = 64 << 20  # for a model that takes them
MOST_PENDING = 512 << 20  # bytes of large bodies that are arriving or wait to be read
BODY_SECONDS = 300
SMALL_BODY = 8 << 10  # quicker to read on the event loop than to hand to a thread
# However small, a request with one of these may need a grammar, which can take long to check.
_MAY_HAVE_GRAMMAR = (
    *("tools", "response_format", "structured_outputs", "json_schema", "text", "output_config", "output_format"),
    *("guided_json", "guided_regex", "guided_choice"),
)


def largest_body(takes_images: bool) -> int:
    return LARGEST_WITH_IMAGES if takes_images else LARGEST_BODY


class Bodies:
    def __init__(self, model: Model, media_hosts: frozenset[str]) -> None:
        self._model, self._media_hosts = model, media_hosts
        self._largest = largest_body(bool(model.images))
        self._pending = 0
        self._threads = ThreadPoolExecutor(2, "qrun-read")  # more would only add to the tokenizer's memory

    async def read(self, request: web.BaseRequest, reader: Reader) -> tuple[Answer | str, list[str]]:
        """A call to run or a finished body, and the fields that went unread."""
        model, size = self._model, 0

        def count(more: int) -> None:
            """The images that a body names by URL count as a part of it."""
            nonlocal size
            size += more
            self._pending += more
            self._check_size(size)
            if size > SMALL_BODY and self._pending > MOST_PENDING:
                message = f"Over {MOST_PENDING >> 20} MiB of requests wait to be read. Try again shortly."
                raise ApiError(429, message, code="queue_full")

        try:
            body = await self._receive(request, count)
            quick = len(body) <= SMALL_BODY and not (model.images and b"image" in body)
            fields = Fields.parse(body) if quick else None
            try:
                if fields and not any(name in fields for name in _MAY_HAVE_GRAMMAR):
                    return _apply(reader, fields, model)
                return await self._on_thread(reader, fields or body, model)
            except NotFetched as wanted:  # no thread waits for a host, so the body is read again afterwards
                parts = wanted.parts
            assert model.images
            images = replace(model.images, fetched=await fetch(parts, self._media_hosts, count))
            return await self._on_thread(reader, body, replace(model, images=images))
        finally:
            self._pending -= size

    async def _receive(self, request: web.BaseRequest, count: Callable[[int], None]) -> bytearray:
        self._check_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue":  # curl waits for this before a large body
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.content.iter_any():
                    body += chunk
                    count(len(chunk))
        except web.RequestPayloadError:
            raise ApiError(400, "The request's body does not match its Content-Encoding or its length.") from None
        except TimeoutError:
            raise ApiError(408, f"The request's body did not arrive within {BODY_SECONDS} s.") from None
        return body

    def _check_size(self, size: int) -> None:
        if size <= self._largest:
            return
        limit = f"the limit of {self._largest >> 20} MiB"
        if self._model.images:
            raise ApiError(413, f"The request is too large: with its images it is over {limit}. Shrink the images.")
        raise ApiError(413, f"The request's body is over {limit}.")

    async def _on_thread(
        self, reader: Reader, body: Fields | bytearray, model: Model
    ) -> tuple[Answer | str, list[str]]:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, lambda: _apply(reader, body if isinstance(body, Fields) else Fields.parse(body), model)
        )


def _apply(reader: Reader, fields: Fields, model: Model) -> tuple[Answer | str, list[str]]:
    model.check_name(fields.take("model", str))
    try:
        result = reader(fields, model)
    except NotFetched:
        raise
    except BadValue as error:
        raise fields.in_own_words(ApiError.of(error)) from None
    except RecursionError:
        raise ApiError(400, "The request's JSON is nested too deeply.") from None
    return result if isinstance(result, Answer) else compact(result), fields.unread()
