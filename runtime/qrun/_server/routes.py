"""The routes, and what guards them."""

import logging
import time
from typing import Any

from aiohttp import web

from qrun._options import BadValue
from qrun._server import chat, completions, messages, metrics, responses, tokens
from qrun._server.access import Access
from qrun._server.answer import compact
from qrun._server.bodies import Bodies, Reader
from qrun._server.calls import MOST_SEQUENCES, Model
from qrun._server.errors import ApiError
from qrun._server.link import EngineLink
from qrun._server.page import chat_page
from qrun._server.pictures import Pictures
from qrun._server.running import Record, run

LONGEST_QUEUE = MOST_SEQUENCES  # sequences that may wait beyond those that can run
SHUTTING_DOWN = "The server is shutting down."
GENERATING: dict[str, Reader] = {
    "/v1/chat/completions": chat.read,
    "/v1/completions": completions.read,
    "/v1/responses": responses.read,
    "/v1/messages": messages.read,
}
COUNTING: dict[str, Reader] = {
    "/v1/responses/input_tokens": responses.count_tokens,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
WITHOUT_KEY = ("", "/health", "/metrics")

log = logging.getLogger("qrun")


class Routes:
    def __init__(self, link: EngineLink, model: Model, access: Access, running: int) -> None:
        """`running` is how many sequences the engine runs at once."""
        self.accepting = True
        self.open_calls = 0  # whose answers have not been written to their end
        self._link = link
        self._model = model
        self._access = access
        self._most_sequences = running + LONGEST_QUEUE
        self._created = int(time.time())
        self._bodies = Bodies(model, access.media_hosts)
        self._pictures = Pictures(model.images) if model.images else None

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        record, headers = Record(time.monotonic()), self._access.cors_headers(request)
        try:
            response = await self._route(request, headers, record)
        except (ApiError, BadValue) as fault:
            response = _refuse(request, fault if isinstance(fault, ApiError) else ApiError.of(fault), record)
        except ConnectionError:
            response = web.Response(status=record.status)
        except Exception:
            log.exception("A request failed.")
            error = ApiError(500, "The server failed on this request. Its log has the cause.")
            response = _refuse(request, error, record)
            if request.writer.output_size and request.transport:  # too late for a status
                request.transport.abort()
        finally:
            if (request.path, record.status) != ("/health", 200):  # probes would drown the log
                log.info("%s %s %s %s", time.strftime("%H:%M:%S"), request.method, request.rel_url.raw_path, record)
        if not response.prepared:
            response.headers.update(headers)
        return response

    async def _route(self, request: web.BaseRequest, headers: dict[str, str], record: Record) -> web.StreamResponse:
        path = request.path.removesuffix("/")
        if request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers:
            response = self._access.preflight(request)
        else:
            if path not in WITHOUT_KEY:
                self._access.check_key(request)
            if path in GENERATING or path in COUNTING:
                _check_method(request, "POST")
                return await self._post(request, path, headers, record)
            response = self._get(request, path)
            _check_method(request, "GET", "HEAD")
        record.status = response.status
        return response

    async def _post(
        self, request: web.BaseRequest, path: str, headers: dict[str, str], record: Record
    ) -> web.StreamResponse:
        if path in GENERATING:
            self._check_room(1)  # before the work of reading
        answer, unread = await self._bodies.read(request, GENERATING.get(path) or COUNTING[path])
        if unread:
            record.remark = f"ignored={unread!r:.200}"
        if isinstance(answer, str):
            record.status = 200
            return web.json_response(text=answer)
        self._check_room(len(answer.call.requests))
        self.open_calls += 1
        try:
            if self._pictures and answer.call.images:
                async with self._pictures.added_to(answer.call):
                    return await run(self._link, answer, request, headers, record)
            return await run(self._link, answer, request, headers, record)
        finally:
            self.open_calls -= 1

    def _get(self, request: web.BaseRequest, path: str) -> web.Response:
        name = self._model.name
        if not path:
            return chat_page()
        if path == "/metrics":
            scrape = self._link.metrics.render(self._link.stats, name)
            return web.Response(body=scrape, headers={"Content-Type": metrics.CONTENT_TYPE})
        body: dict[str, Any]
        if path == "/health":
            self._check_health()
            body = {"status": "ok"}
        elif path == "/tokenizer_info":
            body = tokens.tokenizer_info(self._model)
        elif path == "/v1/models":
            body = {"object": "list", "data": [self._describe(request)]}
            if _speaks_anthropic(request):
                body |= {"has_more": False, "first_id": name, "last_id": name}
        elif path.startswith("/v1/models/"):
            self._model.check_name(path.removeprefix("/v1/models/"))
            body = self._describe(request)
        elif path.startswith("/v1/responses/"):
            raise ApiError(404, "This server stores no responses, and has no such route.")
        else:
            known = ", ".join([*GENERATING, *COUNTING, "/tokenizer_info", "/v1/models", "/metrics"])
            raise ApiError(404, f"There is no such route. This server has {known} and /health.")
        return web.json_response(body, dumps=compact)

    def _describe(self, request: web.BaseRequest) -> dict[str, Any]:
        name, context, created = self._model.name, self._model.context, self._created
        if _speaks_anthropic(request):
            return messages.describe(self._model, created)
        facts = {"id": name, "object": "model", "created": created, "owned_by": "qrun", "max_model_len": context}
        return facts | ({"max_image_tokens": images.most_tokens} if (images := self._model.images) else {})

    def _check_health(self) -> None:
        if self._link.lost:
            raise ApiError(503, f"The engine has failed. {self._link.failure or ''}".strip(), code="engine_failed")
        if not self.accepting:
            raise ApiError(503, SHUTTING_DOWN)

    def _check_room(self, sequences: int) -> None:
        self._check_health()
        # A call whose reader has stalled may have no sequence left, but still holds its answer.
        if max(self._link.sequences + sequences, self.open_calls + 1) > self._most_sequences:
            message = f"The queue is full: at most {LONGEST_QUEUE} sequences may wait. Try again shortly."
            raise ApiError(429, message, code="queue_full")


def _speaks_anthropic(request: web.BaseRequest) -> bool:
    path = request.path
    return path.startswith("/v1/messages") or ("anthropic-version" in request.headers and path not in GENERATING)


def _check_method(request: web.BaseRequest, *allowed: str) -> None:
    if request.method not in allowed:
        raise ApiError(405, f"This route takes {allowed[0]}, not {request.method}.")


def _refuse(request: web.BaseRequest, error: ApiError, record: Record) -> web.Response:
    record.status, record.remark = error.status, f"{str(error)!r:.300}"
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    body = messages.error_body(error) if _speaks_anthropic(request) else error.body()
    return web.json_response(body, status=error.status, headers=headers)
