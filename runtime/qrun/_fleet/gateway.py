"""The deployment that takes HTTP. Ray's proxy routes before a body has come, so it cannot go by the prompt."""

import asyncio
from collections.abc import Iterable
from typing import Any, cast

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qrun._fleet import prefixes
from qrun._fleet.loopback import confine_replica
from qrun._fleet.spec import Front
from qrun._fleet.wire import Ask, Head, ServerLost, passed_on
from qrun._server import messages, metrics
from qrun._server.access import Access
from qrun._server.answer import compact
from qrun._server.bodies import largest_body
from qrun._server.choices import DONE
from qrun._server.errors import ApiError
from qrun._server.routes import GENERATING

ATTEMPTS = 3
WAIT_SECONDS = 120  # for a replica, when there is none
POLL_SECONDS = 5  # for each replica's health or metrics
_LARGE = 1 << 20  # a body whose hashing would hold up other streams
_LOST = (ServerLost, RayError, RayServeException)


class Gateway:
    def __init__(self, replicas: DeploymentHandle[Any], front: Front, takes_images: bool) -> None:
        confine_replica()
        self._replicas = replicas
        self._relay = replicas.options(method_name="relay", stream=True)
        self._access = Access(front.api_key, front.origins)
        self._largest_body = largest_body(takes_images)

    async def __call__(self, request: Request) -> Response:
        path, cors = request.url.path.removesuffix("/"), self._access.cors_headers(cast(Any, request))
        if request.method in ("GET", "HEAD") and path == "/metrics":
            page = generate_latest(_Merged(await self._read_all(path)))
            return Response(page, headers=cors | {"Content-Type": metrics.CONTENT_TYPE})
        if request.method in ("GET", "HEAD") and path == "/health":
            if pages := await self._read_all(path):
                return Response(pages[0][1], headers=cors, media_type="application/json")
            return _refusal(path, ApiError(503, "No replica is ready.", code="no_replica"), cors)
        try:
            body = await self._body(request)
        except ClientDisconnect:
            return Response(status_code=499)
        headers = [(name.decode(), value.decode(errors="replace")) for name, value in request.headers.raw]
        query = request.scope["query_string"]
        target = (request.scope["raw_path"] + (query and b"?" + query)).decode(errors="replace")
        marks = []
        if path in GENERATING:
            marks = prefixes.marks(body) if len(body) < _LARGE else await asyncio.to_thread(prefixes.marks, body)
        ask = Ask(request.method, target, passed_on(headers, "content-length"), body, marks)
        return _Relayed(self._relay, ask, path, cors)

    async def _body(self, request: Request) -> bytes:
        """No more than the server needs to refuse it, which it does in the words of the right API."""
        try:
            self._access.check_key(cast(Any, request))
        except ApiError:
            return b""
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self._largest_body:
                break
        return bytes(body)

    async def _read_all(self, path: str) -> list[tuple[str, str]]:
        """From each replica that answers."""
        try:
            answers = self._replicas.broadcast("read", path)
            pages = await answers.results_async(timeout_s=POLL_SECONDS, return_exceptions=True)
        except (TimeoutError, *_LOST):
            return []
        return [page for page in pages if isinstance(page, tuple)]


class _Relayed(Response):
    """Until the client has been sent something, a request whose replica fails can go to another."""

    def __init__(self, relay: DeploymentHandle[Any], ask: Ask, path: str, cors: dict[str, str]) -> None:
        self._relay, self._ask, self._path, self._cors = relay, ask, path, cors
        self._begun = False
        self._events = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = ApiError(503, "The replica that had this request has failed. Send it again.", code="replica_lost")
        for _ in range(ATTEMPTS):
            try:
                return await self._attempt(send)
            except BackPressureError:
                error = ApiError(429, "The queue is full. Try again shortly.", code="queue_full")
                break
            except TimeoutError:
                error = ApiError(503, f"No replica was ready within {WAIT_SECONDS} s.", code="no_replica")
                break
            except _LOST:
                if self._begun:
                    return await send({"type": "http.response.body", "body": self._last_event(error).encode()})
        await _refusal(self._path, error, self._cors)(scope, receive, send)

    async def _attempt(self, send: Send) -> None:
        answer: Any = self._relay.remote(self._ask)
        try:
            name = await asyncio.wait_for(anext(answer), WAIT_SECONDS)
            self._ask = self._ask._replace(avoid=self._ask.avoid | {name})
            head: Head = await anext(answer)
            headers = [(key.lower().encode(), value.encode(errors="surrogateescape")) for key, value in head.headers]
            await send({"type": "http.response.start", "status": head.status, "headers": headers})
            self._begun = True
            if head.body is None:
                async for events in answer:
                    self._events += events.count(b"\n\n")
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            await send({"type": "http.response.body", "body": head.body or b""})
        except BaseException:  # above all, the client has hung up
            answer.cancel()
            raise

    def _last_event(self, error: ApiError) -> str:
        if self._path == "/v1/messages":
            return f"event: error\ndata: {compact(messages.error_body(error))}\n\n"
        if self._path == "/v1/responses":
            event = {"type": "error", "sequence_number": self._events, "code": error.code, "message": str(error)}
            return f"event: error\ndata: {compact(event | {'param': None} | error.body())}\n\n"
        return f"data: {compact(error.body())}\n\n{DONE}"


def _refusal(path: str, error: ApiError, cors: dict[str, str]) -> Response:
    body = messages.error_body(error) if path.startswith("/v1/messages") else error.body()
    return Response(compact(body), error.status, cors | {"Retry-After": "1"}, "application/json")


class _Merged:
    """Every replica's metrics, told apart by a label."""

    def __init__(self, pages: list[tuple[str, str]]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, page in self._pages:
            for family in text_string_to_metric_families(page):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [each._replace(labels=each.labels | {"replica": name}) for each in family.samples]
        return families.values()
