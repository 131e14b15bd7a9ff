"""The bytes that each token adds to a text. A character may span tokens, so strings would not do."""

import re
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable Latin-1 byte as itself, and the rest as U+0100 onwards."""
    unprintable = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
    moved = {chr(0x100 + index): byte for index, byte in enumerate(unprintable)}
    return {chr(byte): byte for byte in range(256) if byte not in unprintable} | moved


class Pieces:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._decode = tokenizer.decoder.decode if tokenizer.decoder else " ".join
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        self._special = {index: token.content.encode() for index, token in added.items() if token.special}
        self._alphabet = _byte_alphabet() if self._decode(["a", "Ġb"]) == "a b" else {}
        self._letters = frozenset(self._alphabet)
        self._has_byte_tokens = self._decode(["<0x41>"]) == "A"
        self._known: dict[int, bytes] = {}

    def within(self, token: int) -> bytes:
        """After other text. Empty for a special token, and for a padding row that the tokenizer does not know."""
        if (piece := self._known.get(token)) is None:
            piece = self._known[token] = self.look_up(token)
        return piece

    def spelled(self, token: int) -> bytes:
        """As `within`, but a special token gives its name."""
        return self._special.get(token) or self.within(token)

    def opening(self, token: int) -> bytes:
        """At the start of a text, where SentencePiece drops the space that it put before the first word."""
        piece = self.within(token)
        if self._alphabet or not piece.startswith(b" "):
            return piece
        return str(self._decode([self._tokenizer.id_to_token(token)])).encode()

    def look_up(self, token: int) -> bytes:
        """As `within`, without keeping the result."""
        spelling = None if token in self._special else self._tokenizer.id_to_token(token)
        if spelling is None:
            return b""
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        if self._letters.issuperset(spelling):
            return bytes(map(self._alphabet.__getitem__, spelling))
        return str(self._decode(["a", spelling])).removeprefix("a").encode()
