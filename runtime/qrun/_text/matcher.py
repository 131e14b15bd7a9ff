"""Which tokens a grammar allows next. llguidance is imported with the first grammar."""

from __future__ import annotations

import copy
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from qrun._options import BadValue

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from qrun._text.codec import Codec

_SPECIAL = b"\xff"  # llguidance's prefix for a token that matches no text
_WIDEST_ROW = 10_000  # of its parser; the default is too few for as many optional properties as a schema may have


class GrammarFailed(BadValue):
    pass


class _Vocabulary:
    """The tokenizer as llguidance wants it, with the very bytes that a reply gives each token.

    Its end token is one past the model's, because each request has end tokens of its own.
    """

    bos_token_id = None

    def __init__(self, codec: Codec, width: int) -> None:
        self._codec = codec
        markers = set(codec.markers.values())
        texts = [b"" if token in markers else codec.pieces.look_up(token) for token in range(width)]
        self._ids = {text: token for token, text in enumerate(texts) if text}
        self._longest = max(map(len, self._ids), default=1)
        self.tokens = [text or b"%b<[%d]>" % (_SPECIAL, token) for token, text in enumerate([*texts, b""])]
        self.eos_token_id = width
        self.special_token_ids: list[int] = []

    def __call__(self, text: bytes | str) -> list[int]:
        """The tokens for text that the grammar forces: the tokenizer's own, if they spell it in mid-reply."""
        data = text if isinstance(text, bytes) else text.encode()
        words = data.decode(errors="replace")
        for lead in ("", "\n"):  # SentencePiece puts a space before a text's first word
            ids = self._codec.encode(lead + words)[len(self._codec.encode(lead)) :]
            if all(token < self.eos_token_id for token in ids) and b"".join(self.tokens[i] for i in ids) == data:
                return ids
        ids, start = [], 0
        while start < len(data):
            stops = range(min(len(data), start + self._longest), start, -1)
            stop = next((stop for stop in stops if data[start:stop] in self._ids), None)
            if stop is None:
                break
            ids.append(self._ids[data[start:stop]])
            start = stop
        return ids


class Grammars:
    def __init__(self, codec: Codec, vocabulary: int) -> None:
        """`vocabulary` is the width of the model's logits, which may differ from the tokenizer's size."""
        self._codec = codec
        self._width = vocabulary
        self._lock = threading.Lock()
        self._tokenizer: Any = None

    def prepare(self) -> None:
        """Build llguidance's tokenizer, if no grammar has yet."""
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(TokenizerWrapper(_Vocabulary(self._codec, self._width)))

    def matcher(self, grammar: str, stop_ids: Collection[int]) -> Matcher:
        from llguidance import LLMatcher, LLParserLimits

        self.prepare()
        limits = LLParserLimits(max_items_in_row=_WIDEST_ROW, verbose_errors=False)
        inner = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        ends, own = ([t for t in ids if t < self._width] for ids in (stop_ids, self._codec.settings.stop_ids))
        return Matcher(inner, self._width, ends, ends or own or [0])


class Matcher:
    def __init__(self, inner: Any, width: int, ends: Collection[int], last_resort: Collection[int]) -> None:
        """`ends` may end the reply wherever it is complete. `last_resort` ends it when nothing can follow."""
        self._inner = inner
        self._width = width
        self._words = (width + 31) // 32
        self._ends = frozenset(ends)
        self._end_bits, self._last_bits = _bits(ends, self._words), _bits(last_resort, self._words)
        self._exhausted = False
        self._check()

    def mask(self, may_end: bool = True) -> NDArray[np.uint32]:
        """A bit for each token, lowest first. Without `may_end`, end tokens are set only if nothing else is."""
        bits = np.frombuffer(self._inner.compute_bitmask(), np.uint32).copy()
        self._check()
        word, bit = divmod(self._width, 32)
        complete = bool(bits[word] >> bit & 1)
        bits[word] &= np.uint32((1 << bit) - 1)
        allowed = bits[: self._words]
        onward: NDArray[np.uint32] = allowed & ~self._end_bits
        if onward.any():
            return onward | self._end_bits if complete and may_end else onward
        if not complete and not allowed.any():
            raise GrammarFailed("No token of this model can continue the reply as its schema or grammar requires.")
        self._exhausted = True
        return self._last_bits.copy() if complete else allowed  # the client made a needed token an end token

    def advance(self, token: int) -> bool:
        """Returns whether the token ends the reply."""
        if self._exhausted or token in self._ends:
            return True
        self._inner.consume_token(token)
        self._check()
        return False

    def copy(self) -> Matcher:
        twin = copy.copy(self)
        twin._inner = self._inner.deep_copy()
        return twin

    def _check(self) -> None:
        if self._inner.is_error():
            from qrun._text.grammar import cause

            raise GrammarFailed(f"The reply's schema or grammar cannot be enforced: {cause(self._inner.get_error())}")


def _bits(tokens: Collection[int], words: int) -> NDArray[np.uint32]:
    bits = np.zeros(words, np.uint32)
    for token in tokens:
        bits[token >> 5] |= np.uint32(1 << (token & 31))
    return bits
