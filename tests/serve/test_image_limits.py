"""Fetching, from mocks on loopback alone, and the bounds on the memory of images."""

import asyncio
import threading
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from qrun._options import BadValue
from qrun._request import Request
from qrun._server import fetching, pictures
from qrun._server.errors import ApiError
from qrun._server.pictures import Pictures
from qrun._vision.images import ImagePart, ImageReader
from support.images import QWEN, noise, saved


class Mock(RawTestServer):
    def __init__(self):
        super().__init__(self._answer, host="127.0.0.1")
        self.asked = []

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    async def _answer(self, request):
        self.asked.append(request.path)
        if request.path in ("/moved", "/loop"):
            return web.Response(status=302, headers={"Location": request.query.get("to", "/loop")})
        if request.path == "/slow":
            await asyncio.sleep(30)
        if request.path != "/endless":
            return web.Response(
                body=b"file" * int(request.query.get("times", 1)), status=404 if "gone" in request.path else 200
            )
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(100))
            await asyncio.sleep(0)


def fetched(*urls, hosts="{ours}"):
    """The files or the refusal, and the paths that were asked of our mock and of another."""

    async def run():
        async with Mock() as ours, Mock() as other:
            names = {"ours": ours.address, "other": other.address, "port": ours.port}
            parts = [ImagePart(url.format(**names), f"image{index}") for index, url in enumerate(urls)]
            try:
                files = await fetching.fetch(parts, frozenset(hosts.format(**names).split()), lambda _: None)
            except BadValue as error:
                return str(error), ours.asked, other.asked
            return [files[part.source] for part in parts], ours.asked, other.asked

    return asyncio.run(run())


def test_a_named_host_is_asked_once_for_each_url():
    urls = "http://{ours}/a", "HTTP://{ours}/moved?to=/b%3Ftimes=2", "http://{ours}/a"
    files, asked, _ = fetched(*urls)
    assert files == [b"file", b"filefile", b"file"] and sorted(asked) == ["/a", "/b", "/moved"]
    assert fetched("http://{ours}/moved?to=http://{other}/a", hosts="127.0.0.1") == ([b"file"], ["/moved"], ["/a"])


@pytest.mark.parametrize(
    ("urls", "hosts"),
    [
        (["http://{ours}/a"], ""),
        (["http://{other}/a"], "{ours}"),
        (["http://{ours}@{other}/a"], "{ours}"),
        (["http://{other}/#@{ours}/"], "{ours}"),
        (["http://{ours}/a", "http://{other}/a"], "{ours}"),
    ],
)
def test_another_host_is_refused_before_any_request(urls, hosts):
    refusal, *asked = fetched(*urls, hosts=hosts)
    assert "--allowed-media-domains" in refusal and asked == [[], []]


def test_each_redirect_is_checked(tmp_path):
    for target in ("http://{other}/a", "//{other}/a", "/moved%3Fto=http://{other}/a"):
        refusal, _, other = fetched("http://{ours}/moved?to=" + target)
        assert "image0 redirects to 127.0.0.1:" in refusal and not other
    (tmp_path / "file").write_text("file")
    assert "not that of an http or https host" in fetched(f"http://{{ours}}/moved?to={(tmp_path / 'file').as_uri()}")[0]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://{ours}/gone", "answered 404"),
        ("http://{ours}/loop", "more than 5 times"),
        ("http://{ours}/a?times=300", "too large"),
        ("http://{ours}/endless", "too large"),
        ("http://{ours}/slow", "did not arrive"),
        ("https://{ours}/a", "connection failed"),
        ("http://{ours}:x/a", "malformed"),
    ],
)
def test_a_failed_fetch_gives_its_cause(monkeypatch, url, words):
    monkeypatch.setattr(fetching, "LARGEST_FILE", 1000)
    if "slow" in url:
        monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.2)
    refusal = fetched(url)[0]
    assert refusal.startswith("image0") and words in refusal


class Noting(ImageReader):
    def __init__(self):
        super().__init__(QWEN, 64)
        self.threads = []

    def decode(self, image):
        self.threads.append(threading.current_thread())
        return super().decode(image)


def call(reader, *seeds, salt=""):
    """Each image has 12,288 bytes of pixels."""
    images = reader.count([ImagePart(saved(noise(64, 64, seed)), "it", False) for seed in seeds])
    placed = [image._replace(start=10 * index) for index, image in enumerate(images)]
    return SimpleNamespace(images=placed, requests=[Request([1], 1, cache_salt=salt)] * 2)


def test_an_image_is_decoded_off_the_loop_and_once_for_each_salt(monkeypatch):
    monkeypatch.setattr(pictures, "REMEMBERED_BYTES", 40_000)

    async def run():
        reader = Noting()
        shelf, decoded = Pictures(reader), []
        for seeds, salt in (((0, 1, 0), ""), ((1, 0), ""), ((0,), "other"), ((0,), ""), ((1,), "")):
            async with shelf.added_to(asked := call(reader, *seeds, salt=salt)):
                for request in asked.requests:
                    want = [(10 * index, noise(64, 64, seed).tobytes()) for index, seed in enumerate(seeds)]
                    assert [(each.start, each.pixels) for each in request.pictures] == want
            decoded.append(len(reader.threads))
        assert decoded == [2, 2, 3, 3, 4] and threading.current_thread() not in reader.threads

    asyncio.run(run())


def test_calls_wait_undecoded_while_others_hold_the_memory(monkeypatch):
    monkeypatch.setattr(pictures, "MOST_PIXEL_BYTES", 20_000)
    monkeypatch.setattr(pictures, "MOST_FILE_BYTES", 30_000)

    async def run():
        reader = Noting()
        shelf = Pictures(reader)

        async def use(*seeds):
            async with shelf.added_to(call(reader, *seeds)):
                return len(reader.threads)

        async with AsyncExitStack() as running:
            await running.enter_async_context(shelf.added_to(call(reader, 0, 1)))  # over the bound, but alone
            leaving, waiting = asyncio.create_task(use(2)), asyncio.create_task(use(3))
            await asyncio.sleep(0.05)
            assert len(reader.threads) == 2
            with pytest.raises(ApiError) as refusal:
                await use(4)
            assert refusal.value.status == 429
            leaving.cancel()
        assert await waiting == 3
        assert shelf._pixel_bytes == shelf._file_bytes == 0

    asyncio.run(run())
