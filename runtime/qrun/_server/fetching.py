"""Fetch images by URL, from those hosts alone that the operator has named."""

import asyncio
from collections.abc import Callable, Sequence

import aiohttp
from yarl import URL

from qrun._options import BadValue
from qrun._version import VERSION
from qrun._vision.images import LARGEST_FILE, ImagePart, file_too_large

FETCH_SECONDS = 15  # for all of a request's images
MOST_REDIRECTS = 5
_CONNECTIONS = 4  # of one request
_REDIRECTS = (301, 302, 303, 307, 308)
# Hosts such as Wikimedia's refuse a library's own name. A compressed answer could hide its size.
_HEADERS = {"User-Agent": f"qrun/{VERSION}", "Accept": "image/*", "Accept-Encoding": "identity"}


async def fetch(parts: Sequence[ImagePart], hosts: frozenset[str], count: Callable[[int], None]) -> dict[str, bytes]:
    """The files by their URLs. `count` is told of the bytes as they come, and may raise."""
    names = {str(part.source): part.name for part in reversed(parts)}
    urls = {address: _allowed(URL(), address, hosts, name) for address, name in names.items()}
    files: dict[str, bytes] = {}

    async def keep(address: str) -> None:
        files[address] = await _get(session, urls[address], hosts, names[address], count)

    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
        headers=_HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )
    try:
        async with session, asyncio.timeout(FETCH_SECONDS), asyncio.TaskGroup() as group:
            for address in reversed(urls):
                group.create_task(keep(address))
    except TimeoutError:
        name = next((part.name for part in parts if part.source not in files), parts[0].name)
        raise _not_fetched(name, f"it did not arrive within {FETCH_SECONDS} s") from None
    except ExceptionGroup as faults:
        raise faults.exceptions[0] from None
    return files


async def _get(
    session: aiohttp.ClientSession, url: URL, hosts: frozenset[str], name: str, count: Callable[[int], None]
) -> bytes:
    for _ in range(1 + MOST_REDIRECTS):
        try:
            async with session.get(url, allow_redirects=False) as response:
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await _body(response, name, count)
                url = _allowed(url, response.headers["Location"], hosts, name)
        except (aiohttp.ClientError, OSError, ValueError) as error:  # its text may quote what the host sent
            raise _not_fetched(name, f"the connection failed ({type(error).__name__})") from None
    raise _not_fetched(name, f"it was redirected more than {MOST_REDIRECTS} times")


async def _body(response: aiohttp.ClientResponse, name: str, count: Callable[[int], None]) -> bytes:
    if response.status != 200:
        raise _not_fetched(name, f"its host answered {response.status}")
    if (response.content_length or 0) > LARGEST_FILE:
        raise file_too_large(name)
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > LARGEST_FILE:
            raise file_too_large(name)
        count(len(chunk))
    return bytes(body)


def _allowed(base: URL, address: str, hosts: frozenset[str], name: str) -> URL:
    """The object that is checked is the one that is fetched, so no second parser can read another host in it."""
    if not hosts:
        raise BadValue(
            f"{name} is a URL, and this server fetches none. Send the image as a data URL, or start qrun with "
            "--allowed-media-domains HOST.",
            name,
        )
    try:
        url = base.join(URL(address))
        host, port = (url.raw_host or "").lower(), url.port
    except ValueError:
        raise _not_fetched(name, "its URL is malformed") from None
    if url.scheme not in ("http", "https") or not host:
        raise _not_fetched(name, "its URL is not that of an http or https host")
    host = f"[{host}]" if ":" in host else host
    if host not in hosts and f"{host}:{port}" not in hosts:
        where = f"{host:.200}:{port}" if url.explicit_port else f"{host:.200}"
        raise BadValue(
            f"{name} {'redirects to' if base.host else 'is on'} {where}, which is not among this server's "
            "--allowed-media-domains. Send the image as a data URL.",
            name,
        )
    return url


def _not_fetched(name: str, cause: str) -> BadValue:
    return BadValue(f"{name} could not be fetched: {cause}. Check the URL, or send the image as a data URL.", name)
