"""From what a caller gives as an image to its place in a prompt. Nothing is decoded until all has been counted."""

import binascii
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qrun._errors import RunError
from qrun._options import BadValue
from qrun._vision.settings import Picture, VisionSettings

LARGEST_FILE = 32 << 20
MOST_IMAGES = 100  # in one prompt

_WEB = re.compile(r"https?://", re.IGNORECASE)
_DATA = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_BASE64_RUN = 1 << 20  # characters between which other threads get the interpreter
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class ImagePart:
    source: object  # a URL or, from Python and the terminal, also a path, a file's bytes or a PIL image
    name: str  # for messages
    is_url: bool = True

    @property
    def web_address(self) -> str | None:
        return self.source if isinstance(self.source, str) and _WEB.match(self.source) else None


class NotFetched(BadValue):
    def __init__(self, parts: list[ImagePart]) -> None:
        name = parts[0].name
        super().__init__(f"{name} is a URL, and only a server fetches those. Give the image's file or bytes.", name)
        self.parts = parts


class Counted(NamedTuple):
    """An image whose header has been read."""

    source: object  # a file's bytes or a PIL image
    name: str
    tokens: int
    start: int = 0


@dataclass(frozen=True)
class ImageReader:
    settings: VisionSettings
    most_tokens: int  # of one image
    opens_files: bool = True  # never for a client of the server
    fetched: Mapping[str, bytes] = field(default_factory=dict)  # by URL

    def count(self, parts: Sequence[ImagePart]) -> list[Counted]:
        if len(parts) > MOST_IMAGES:
            message = f"There are too many images: {len(parts)}, and a prompt may have {MOST_IMAGES}. Send fewer."
            raise BadValue(message, parts[MOST_IMAGES].name)
        if missing := [part for part in parts if part.web_address and part.web_address not in self.fetched]:
            raise NotFetched(missing)
        try:
            from qrun._vision.decoding import count_tokens
        except ImportError as error:
            raise RunError(
                f"Images need Pillow, which cannot be imported: {error}. Run `pip install pillow`."
            ) from None
        sources = ((self._source(part), part.name) for part in parts)
        return [Counted(*each, count_tokens(*each, self.settings, self.most_tokens)) for each in sources]

    def decode(self, image: Counted) -> Picture:
        from qrun._vision.decoding import decode

        return decode(image.source, image.name, self.settings, self.most_tokens)._replace(start=image.start)

    def match(self, ids: list[int], parts: Sequence[ImagePart], name: str) -> list[Counted]:
        """For ids that already hold a run of image tokens for each image."""
        images, token = self.count(parts), self.settings.token
        places = [place for place, each in enumerate(ids) if each == token]
        placed, used = [], 0
        for image in images:
            run = places[used : used + image.tokens]
            if len(run) == image.tokens and run[-1] - run[0] == image.tokens - 1:
                placed.append(image._replace(start=run[0]))
            used += image.tokens
        if len(placed) < len(images) or used != len(places):
            starts = [index for index, place in enumerate(places) if not index or places[index - 1] != place - 1]
            runs = [stop - start for start, stop in zip(starts, [*starts[1:], len(places)], strict=False)]
            raise BadValue(
                f"The images take {[image.tokens for image in images]} tokens, but the runs of the image token "
                f"{token} in {name} have {reprlib.repr(runs)}. Give each image one run of its own length. "
                f"max_image_tokens shrinks an image to at most {self.most_tokens}.",
                "images",
            )
        return placed

    def _source(self, part: ImagePart) -> object:
        source, name = part.source, part.name
        if address := part.web_address:
            return self.fetched[address]
        if isinstance(source, str) and (header := _DATA.match(source)):
            source = _base64(source, header.end(), name)
        elif part.is_url or not self.opens_files:
            raise BadValue(
                f"{name} must be a data URL, as in data:image/png;base64,iVBOR..., not {reprlib.repr(source)}. "
                "Files are never read by their URL.",
                name,
            )
        elif isinstance(source, str | os.PathLike):
            source = _file(source, name)
        elif isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if isinstance(source, bytes) and len(source) > LARGEST_FILE:
            raise file_too_large(name)
        return source


def file_too_large(name: str) -> BadValue:
    return BadValue(f"{name} is too large: an image's file may have {LARGEST_FILE >> 20} MiB. Shrink it.", name)


def no_tower(model: str, name: str) -> BadValue:
    return BadValue(
        f"{name} is an image, but {model} is text-only. If the model has a vision tower, it was compiled with "
        "--text-only, or from a GGUF file without its mmproj file: compile it again.",
        name,
    )


def _file(path: str | os.PathLike[str], name: str) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(LARGEST_FILE + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadValue(f"Cannot read the image {os.fspath(path)[:200]!r}: {cause}.", name) from None


def _base64(url: str, first: int, name: str) -> bytes:
    """Clients break base64 into lines, leave out its padding, and use either alphabet."""
    if len(url) > 3 * LARGEST_FILE // 2:
        raise file_too_large(name)
    try:
        pieces, rest = [], b""
        for start in range(first, len(url), _BASE64_RUN):
            text = rest + url[start : start + _BASE64_RUN].encode("ascii").translate(_URL_SAFE, b"= \t\r\n")
            whole = len(text) - len(text) % 4
            pieces.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            rest = text[whole:]
        return b"".join([*pieces, binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)])
    except ValueError:
        raise BadValue(f"{name} is a damaged image: its data is not valid base64.", name) from None
