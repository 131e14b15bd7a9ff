"""An artifact's tokenizer and chat template. Each is parsed when first needed."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from qrun._artifact import TOKENIZER, Artifact
from qrun._errors import RunError
from qrun._options import BadValue
from qrun._request import ContextExceeded
from qrun._text import formats
from qrun._text.messages import chat_messages
from qrun._text.pieces import Pieces

if TYPE_CHECKING:
    from qrun._text.fitting import FittedTemplate

LONG_TEXT = 4096  # characters; about a millisecond of tokenizing


class NoChatTemplate(BadValue):
    pass


class Codec:
    def __init__(self, artifact: Artifact) -> None:
        self.name = artifact.name
        self._file = artifact.path / TOKENIZER
        self._json = self._file.read_bytes()  # now: later the path may lead nowhere, or to another model's
        self.settings = artifact.text_settings()
        self.vision = artifact.vision_settings()
        self._templates: dict[str, FittedTemplate] = {}

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        try:
            return Tokenizer.from_buffer(self._json)
        except Exception as error:  # the library raises no narrower type
            raise RunError(f"Cannot read {self._file}: {error}. Copy or compile the artifact again.") from None

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self._tokenizer)

    @cached_property
    def markers(self) -> dict[str, int]:
        """Those of the reply formats' markers that are tokens."""
        wanted = formats.markers(self.settings.tool_format, self.settings.reasoning_format)
        return {marker: self.pieces.added[marker] for marker in wanted if marker in self.pieces.added}

    def template(self, with_tools: bool = False) -> FittedTemplate:
        sources = self.settings.chat_templates
        name = "tool_use" if with_tools and "tool_use" in sources else "default"
        if name not in sources:
            raise NoChatTemplate(f"{self.name} has no chat template, so it can only continue plain text.", "messages")
        if name not in self._templates:
            from qrun._text.fitting import FittedTemplate

            self._templates[name] = FittedTemplate(sources[name], self.settings)
        return self._templates[name]

    def preload(self) -> None:
        """Do now what would delay the first request. A template's faults are left for chats to report."""
        _ = self.pieces
        try:
            self.template()
        except BadValue:
            return

    def encode(self, text: str) -> list[int]:
        if not isinstance(text, str):
            raise BadValue(f"Only a string can be tokenized, not {reprlib.repr(text)}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = text[max(error.start - 12, 0) : error.start + 12]  # an offset would count the template's text
            raise BadValue(f"The text is not valid Unicode near {near!r}. Send it as UTF-8.") from None
        if len(text) < LONG_TEXT:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        # Only the batch calls let other threads run meanwhile.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_raw(self, text: str, context: int | None = None) -> list[int]:
        """With the BOS that the model wants, unless the text starts with it."""
        ids, prefix = self.encode_within(text, context, "prompt"), self.settings.prefix_ids
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def encode_chat(
        self, messages: object, variables: Mapping[str, Any] | None = None, context: int | None = None
    ) -> list[int]:
        """Of a chat without images. The template alone decides whether there is a BOS, as in transformers."""
        text = self.template().render(chat_messages(messages), variables=variables or {})
        return self.encode_within(text, context, "messages")

    def decode(self, ids: Iterable[int]) -> str:
        """With special tokens by their names."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def encode_within(self, text: str, context: int | None, name: str, used: int = 0) -> list[int]:
        """Tokenizing takes 200 bytes a character, so a text is refused as soon as its start is far too long.

        `used` tokens of the prompt come before it.
        """
        size = max(8 * (context or 0), 16 * LONG_TEXT)
        while context and (size < len(text) or used > 2 * context):
            if used + len(self.encode(text[:size])) > 2 * context:
                raise ContextExceeded(
                    f"This model's maximum context length is {context} tokens, but the prompt has more than twice "
                    "as many. Shorten the prompt.",
                    name,
                )
            size *= 2
        return self.encode(text)
