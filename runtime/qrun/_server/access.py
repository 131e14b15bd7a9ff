"""Who may call: the API key, and the origins that a browser lets read our answers. And whom the server may call."""

import hmac
from dataclasses import dataclass

from aiohttp import web

from qrun._server.errors import ApiError


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: frozenset[str] = frozenset()
    media_hosts: frozenset[str] = frozenset()  # from which images are fetched, as HOST or HOST:PORT

    def check_key(self, request: web.BaseRequest) -> None:
        if self.api_key is None:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", ""))
        key = self.api_key.encode(errors="surrogateescape")
        if not any(hmac.compare_digest(each.strip().encode(errors="surrogateescape"), key) for each in offered):
            message = (
                "The API key is missing or wrong. Send the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            )
            raise ApiError(401, message, code="invalid_api_key")

    def cors_headers(self, request: web.BaseRequest) -> dict[str, str]:
        if "*" in self.origins:
            return {"Access-Control-Allow-Origin": "*"}
        if (origin := request.headers.get("Origin")) in self.origins:
            return {"Access-Control-Allow-Origin": origin, "Vary": "Origin"}
        return {"Vary": "Origin"} if self.origins else {}

    def preflight(self, request: web.BaseRequest) -> web.Response:
        if "Access-Control-Allow-Origin" not in self.cors_headers(request):
            raise ApiError(403, "Pages of this origin may not call this server. Start it with --allowed-origins.")
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)
