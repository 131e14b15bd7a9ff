"""A chat's images in its prompt: the template writes a marker for each, which then becomes the image's tokens."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from qrun._options import BadValue
from qrun._request import ContextExceeded
from qrun._text.messages import Message
from qrun._vision.images import Counted, ImagePart, ImageReader

if TYPE_CHECKING:
    from qrun._text.codec import Codec

# What a family's own template writes around its marker.
_FRAMES = {"<|image_pad|>": ("<|vision_start|>", "<|vision_end|>")}


class ImagePrompt:
    """Of one chat. A marker that someone typed is hidden while the template runs, and stays an ordinary token."""

    def __init__(self, codec: Codec, reader: ImageReader) -> None:
        self.marker = codec.decode([reader.settings.marker])
        self._codec, self._reader = codec, reader
        self._hidden = os.urandom(16).hex()
        self._parts: list[ImagePart] = []  # in the order in which the template gets them
        opening, closing = _FRAMES.get(self.marker, ("", ""))
        self._written = opening + self.marker + closing if opening in codec.pieces.added else self.marker

    def hide_markers(self, value: Any) -> Any:
        if isinstance(value, str):
            return value.replace(self.marker, self._hidden)
        if isinstance(value, Mapping):
            return {self.hide_markers(key): self.hide_markers(item) for key, item in value.items()}
        return list(map(self.hide_markers, value)) if isinstance(value, list | tuple) else value

    def show(self, message: Message, takes_parts: Callable[[str], bool]) -> Message:
        """For a template that knows no image parts in this role, the markers are written into the text."""
        message = dict(self.hide_markers(message))
        content = message["content"]
        if not isinstance(content, list) or not (parts := [each for each in content if isinstance(each, ImagePart)]):
            return message
        self._parts += parts
        if takes_parts(message["role"]):
            shown = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in content]
            return message | {"content": shown}
        return message | {"content": "".join(each if isinstance(each, str) else self._written for each in content)}

    def encode(self, text: str, context: int | None) -> tuple[list[int], list[Counted]]:
        """The ids of the template's text, and the images with their places in them."""
        settings, codec = self._reader.settings, self._codec
        first, *rest = (piece.replace(self._hidden, self.marker) for piece in text.split(self.marker))
        if len(rest) != len(self._parts):
            raise BadValue(
                f"The model's chat template shows {len(rest)} images where the messages have {len(self._parts)}. "
                "Send them in the last message, or compile the model again with a --chat-template that shows each.",
                "messages",
            )
        images = self._reader.count(self._parts)
        if context and (tokens := sum(image.tokens for image in images)) >= context:
            raise ContextExceeded(
                f"This model's maximum context length is {context} tokens, but the images alone take {tokens}. "
                "Send fewer or smaller images, or start qrun with a lower --max-image-tokens.",
                "messages",
            )
        # Tokenizing stops at an image token in any case. Gemma's added newlines must merge with their neighbours.
        pieces = [first, *(settings.after + piece for piece in rest)]
        ids: list[int] = []
        placed = []
        for piece, image in zip(pieces, images, strict=False):
            ids += codec.encode_within(piece + settings.before, context, "messages", len(ids))
            placed.append(image._replace(start=len(ids)))
            ids += [settings.token] * image.tokens
        return ids + codec.encode_within(pieces[-1], context, "messages", len(ids)), placed
