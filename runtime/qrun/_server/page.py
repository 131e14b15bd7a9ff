"""The chat page. Its policy lets it run only its own script and style, and talk only to this server."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from aiohttp import web


def chat_page() -> web.Response:
    html, policy = _load()
    headers = {"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return web.Response(text=html, content_type="text/html", headers=headers)


@cache
def _load() -> tuple[str, str]:
    html = files("qrun._server").joinpath("page.html").read_text(encoding="utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        rules.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'")
    return html, "; ".join(rules)
