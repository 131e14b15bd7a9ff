"""Decode a call's images off the event loop, within bounds on memory. A small file can hold many pixels."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from qrun._server.calls import Call
from qrun._server.errors import ApiError
from qrun._vision.images import Counted, ImageReader
from qrun._vision.settings import Picture

MOST_FILE_BYTES = 512 << 20  # that wait to be decoded
MOST_PIXEL_BYTES = 512 << 20  # of the calls that the engine has; others wait their turn
REMEMBERED_BYTES = 128 << 20  # each turn of a chat brings its earlier images again


class Pictures:
    def __init__(self, reader: ImageReader) -> None:
        self._reader = reader
        self._token_bytes = 3 * (reader.settings.patch * reader.settings.merge) ** 2
        self._threads = ThreadPoolExecutor(2, "qrun-image")  # the largest image takes over 500 MiB on each
        self._file_bytes = self._pixel_bytes = self._remembered_bytes = 0
        self._line, self._freed = asyncio.Lock(), asyncio.Event()
        self._remembered: OrderedDict[tuple[str, bytes], Picture] = OrderedDict()

    @asynccontextmanager
    async def added_to(self, call: Call) -> AsyncIterator[None]:
        """Turns the call's images into its requests' pictures, which count as held until the block ends."""
        file_bytes, held = sum(len(_file(image)) for image in call.images), 0
        if self._file_bytes + file_bytes > MOST_FILE_BYTES:
            message = f"Over {MOST_FILE_BYTES >> 20} MiB of images wait to be decoded. Try again shortly."
            raise ApiError(429, message, code="queue_full")
        self._file_bytes += file_bytes
        try:
            try:
                held = await self._hold(self._token_bytes * sum(image.tokens for image in call.images))
                pictures = tuple([await self._picture(image, call.requests[0].cache_salt) for image in call.images])
            finally:
                self._file_bytes -= file_bytes
                call.images.clear()
            call.requests[:] = [request._replace(pictures=pictures) for request in call.requests]
            yield
        finally:
            self._pixel_bytes -= held
            self._freed.set()

    async def _hold(self, size: int) -> int:
        """A call that is larger than the whole bound runs alone."""
        async with self._line:
            while self._pixel_bytes and self._pixel_bytes + size > MOST_PIXEL_BYTES:
                self._freed.clear()
                await self._freed.wait()
        self._pixel_bytes += size
        return size

    async def _picture(self, image: Counted, salt: str) -> Picture:
        """A quick answer would tell that someone has sent this image, so the salt divides this cache too."""
        loop, remembered = asyncio.get_running_loop(), self._remembered
        key = salt, (await asyncio.to_thread(hashlib.sha256, _file(image))).digest()
        picture = remembered.get(key) or await loop.run_in_executor(
            self._threads,
            lambda: remembered.get(key) or self._reader.decode(image),  # a call ahead in the line may have had it
        )
        if key not in remembered:
            remembered[key] = picture
            self._remembered_bytes += _cost(picture)
        remembered.move_to_end(key)
        while self._remembered_bytes > REMEMBERED_BYTES:
            self._remembered_bytes -= _cost(remembered.popitem(last=False)[1])
        return picture._replace(start=image.start)


def _file(image: Counted) -> bytes:
    assert isinstance(image.source, bytes)
    return image.source


def _cost(picture: Picture) -> int:
    return len(picture.pixels) + 4096  # for its key and records
