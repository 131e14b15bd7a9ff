"""Receive a request's body and have its route read it, within bounds on memory and on the event loop's time."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web

from qrun._options import BadValue
from qrun._server.answer import Answer, compact
from qrun._server.calls import Model
from qrun._server.errors import ApiError
from qrun._server.fields import Fields

Reader = Callable[[Fields, Model], Answer | dict[str, Any]]

LARGEST_BODY = 16 << 20
MOST_PENDING = 512 << 20  # bytes of large bodies that are arriving or wait to be read
BODY_SECONDS = 300
SMALL_BODY = 8 << 10  # quicker to read on the event loop than to hand to a thread
# However small, a request with one of these may need a grammar, which can take long to check.
_MAY_HAVE_GRAMMAR = (
    *("tools", "response_format", "structured_outputs", "json_schema", "text", "output_config", "output_format"),
    *("guided_json", "guided_regex", "guided_choice"),
)


class Bodies:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._pending = 0
        self._threads = ThreadPoolExecutor(2, "qrun-read")  # more would only add to the tokenizer's memory

    async def read(self, request: web.BaseRequest, reader: Reader) -> tuple[Answer | str, list[str]]:
        """A call to run or a finished body, and the fields that went unread."""
        too_large = ApiError(413, f"The request's body is over the limit of {LARGEST_BODY >> 20} MiB.")
        if (request.content_length or 0) > LARGEST_BODY:
            raise too_large
        if request.headers.get("Expect", "").lower() == "100-continue":  # curl waits for this before a large body
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.content.iter_any():
                    body += chunk
                    self._pending += len(chunk)
                    if len(body) > LARGEST_BODY:
                        raise too_large
                    if len(body) > SMALL_BODY and self._pending > MOST_PENDING:
                        message = f"Over {MOST_PENDING >> 20} MiB of requests wait to be read. Try again shortly."
                        raise ApiError(429, message, code="queue_full")
            fields = Fields.parse(body) if len(body) <= SMALL_BODY else None
            if fields and not any(name in fields for name in _MAY_HAVE_GRAMMAR):
                return self._apply(reader, fields)
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, lambda: self._apply(reader, fields or Fields.parse(body))
            )
        except web.RequestPayloadError:
            raise ApiError(400, "The request's body does not match its Content-Encoding or its length.") from None
        except TimeoutError:
            raise ApiError(408, f"The request's body did not arrive within {BODY_SECONDS} s.") from None
        finally:
            self._pending -= len(body)

    def _apply(self, reader: Reader, fields: Fields) -> tuple[Answer | str, list[str]]:
        self._model.check_name(fields.take("model", str))
        try:
            result = reader(fields, self._model)
        except BadValue as error:
            raise fields.in_own_words(ApiError.of(error)) from None
        except RecursionError:
            raise ApiError(400, "The request's JSON is nested too deeply.") from None
        return result if isinstance(result, Answer) else compact(result), fields.unread()
