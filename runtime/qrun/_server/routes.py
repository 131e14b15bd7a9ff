"""The routes, and what guards them."""

import asyncio
import hmac
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from qrun._options import BadValue
from qrun._server.answer import DONE, Answer, server_event
from qrun._server.calls import MOST_PROMPTS, Call, read_call
from qrun._server.errors import ApiError
from qrun._server.link import EngineLink, Job
from qrun._server.wire import Ready
from qrun._text.codec import Codec

LARGEST_BODY = 16 << 20
LONGEST_QUEUE = MOST_PROMPTS  # sequences that may wait beyond those that can run
SMALL_BODY = 8 << 10  # quicker to read on the event loop than to hand to a thread
SHUTTING_DOWN = "The server is shutting down."
UNSUPPORTED_ROUTES = (
    *("/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/tokenize", "/detokenize", "/tokenizer_info", "/metrics"),
)

log = logging.getLogger("qrun")


@dataclass(frozen=True)
class Identity:
    name: str
    name_required: bool = False  # whether a request for another model is refused
    api_key: str | None = None


@dataclass
class Record:
    """What the log says of a request."""

    started: float
    status: int = 499  # stays so if the client hangs up
    answer: Answer | None = None
    remark: str = ""

    def __str__(self) -> str:
        parts = [f"{self.status} {time.monotonic() - self.started:.3f}s"]
        if answer := self.answer:
            parts.append("prompt={prompt_tokens} completion={completion_tokens}".format_map(answer.usage()))
            if answer.first_token_time:
                parts.append(f"first_token={answer.first_token_time - self.started:.3f}s")
            parts.append("finish=" + ",".join(sorted({reply.finish or "cancelled" for reply in answer.replies})))
        return " ".join([*parts, self.remark]).rstrip()


class Routes:
    def __init__(self, link: EngineLink, engine: Ready, codec: Codec, identity: Identity) -> None:
        self.accepting = True
        self._link = link
        self._engine = engine
        self._codec = codec
        self._identity = identity
        self._created = int(time.time())
        self._reader = ThreadPoolExecutor(1, "qrun-tokenize")  # one at a time bounds the tokenizer's memory

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        record = Record(time.monotonic())
        try:
            return await self._route(request, record)
        except (ApiError, BadValue) as fault:
            return _refuse(fault if isinstance(fault, ApiError) else ApiError.of(fault), record)
        except ConnectionError:
            return web.Response(status=record.status)
        except Exception:
            log.exception("A request failed.")
            return _refuse(ApiError(500, "The server failed on this request. Its log has the cause."), record)
        finally:
            if (request.path, record.status) != ("/health", 200):  # probes would drown the log
                log.info("%s %s %s %s", time.strftime("%H:%M:%S"), request.method, request.rel_url.raw_path, record)

    async def _route(self, request: web.BaseRequest, record: Record) -> web.StreamResponse:
        path = request.path.removesuffix("/")
        if path != "/health":
            self._check_key(request)
        if path in ("/v1/chat/completions", "/v1/completions"):
            _check_method(request, "POST")
            return await self._complete(request, record, chat=path == "/v1/chat/completions")
        body: dict[str, Any]
        if path == "/health":
            self._check_health()
            body = {"status": "ok"}
        elif path == "/v1/models":
            body = {"object": "list", "data": [self._model(None)]}
        elif path.startswith("/v1/models/"):
            body = self._model(path.removeprefix("/v1/models/"))
        else:
            known = "/v1/chat/completions, /v1/completions, /v1/models and /health"
            if path in UNSUPPORTED_ROUTES:
                raise ApiError(400, f"This server does not support {path}. It has {known}.")
            raise ApiError(404, f"There is no such route. This server has {known}.")
        _check_method(request, "GET", "HEAD")
        record.status = 200
        return web.json_response(body)

    def _check_key(self, request: web.BaseRequest) -> None:
        if (key := self._identity.api_key) is None:
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(*(text.encode(errors="surrogateescape") for text in (given.strip(), key)))
        if not matches or scheme.lower() != "bearer":
            message = "The API key is missing or wrong. Send it as the header 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    def _check_health(self) -> None:
        if self._link.lost:
            raise ApiError(503, f"The engine has failed. {self._link.failure or ''}".strip(), code="engine_failed")
        if not self.accepting:
            raise ApiError(503, SHUTTING_DOWN)

    def _model(self, asked: str | None) -> dict[str, Any]:
        name = self._identity.name
        if self._identity.name_required and asked and asked != name:
            raise ApiError(404, f"This server has no model {asked[:200]!r}, only {name!r}.", "model", "model_not_found")
        context = self._engine.context
        return {"id": name, "object": "model", "created": self._created, "owned_by": "qrun", "max_model_len": context}

    async def _complete(self, request: web.BaseRequest, record: Record, chat: bool) -> web.StreamResponse:
        call = await self._read(request, chat)
        name = self._model(call.model)["id"]
        self._check_health()
        if self._link.sequences + len(call.requests) > self._engine.sequences + LONGEST_QUEUE:
            message = f"The queue is full: at most {LONGEST_QUEUE} sequences may wait. Try again shortly."
            raise ApiError(429, message, code="queue_full")
        if call.unknown:
            record.remark = f"ignored={call.unknown!r:.200}"
        with self._link.run(call.requests) as job:
            record.answer = answer = Answer(call, self._codec, name)
            if call.stream:
                return await self._stream(request, record, job, answer)
            while answer.unfinished:
                await self._next_chunks(job, answer)
        record.status = 200
        return web.json_response(answer.whole())

    async def _read(self, request: web.BaseRequest, chat: bool) -> Call:
        too_large = ApiError(413, f"The request's body is over the limit of {LARGEST_BODY >> 20} MiB.")
        if (request.content_length or 0) > LARGEST_BODY:
            raise too_large
        if request.headers.get("Expect", "").lower() == "100-continue":  # curl waits for this before a large body
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = bytearray()
        try:
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > LARGEST_BODY:
                    raise too_large
        except web.RequestPayloadError:
            raise ApiError(400, "The request's body does not match its Content-Encoding or its length.") from None
        arguments = bytes(body), chat, self._codec, self._engine
        if len(body) <= SMALL_BODY:
            return read_call(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._reader, read_call, *arguments)

    async def _stream(self, request: web.BaseRequest, record: Record, job: Job, answer: Answer) -> web.StreamResponse:
        chunks = await self._next_chunks(job, answer)  # until a token exists, a fault can still be a status
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        try:
            while answer.unfinished:
                await response.write(chunks.encode())
                chunks = await self._next_chunks(job, answer)
            await response.write_eof((chunks + answer.end_of_stream()).encode())
            record.status = 200
        except ApiError as error:
            record.status, record.remark = error.status, repr(str(error))
            await response.write_eof((server_event(error.body()) + DONE).encode())
        return response

    async def _next_chunks(self, job: Job, answer: Answer) -> str:
        chunks = []
        for index, token, finish, _ in await job.take():
            try:
                chunks.append(answer.add(index, token, finish))
            except ApiError as error:
                if not chunks:
                    raise
                job.fail(error)  # the tokens that came with it go out first
            if answer.replies[index].finish:
                self._link.cancel(job.keys[index])
        return "".join(chunks)


def _check_method(request: web.BaseRequest, *allowed: str) -> None:
    if request.method not in allowed:
        raise ApiError(405, f"This route takes {allowed[0]}, not {request.method}.")


def _refuse(error: ApiError, record: Record) -> web.Response:
    record.status, record.remark = error.status, f"{str(error)!r:.300}"
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return web.json_response(error.body(), status=error.status, headers=headers)
