"""Log probabilities in the shapes of OpenAI's chats and completions."""

from functools import lru_cache

from qrun._request import Logprobs
from qrun._server.answer import compact, quoted
from qrun._text.pieces import Pieces

MOST_KEPT = 1 << 21  # for one request: its prompts', and its replies' unless they are streamed
LEAST = -9999.0  # OpenAI's stand-in for what JSON cannot hold
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def _number(value: float) -> str:
    return repr(min(value, 0.0) if value > LEAST else LEAST)


def token_text(spelled: bytes) -> str:
    """Part of a character is escaped as by OpenAI, so that two such tokens stay distinct."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


@lru_cache(1 << 16)
def _name(pieces: Pieces, token: int) -> str:
    return quoted(token_text(pieces.spelled(token)))


@lru_cache(1 << 16)
def _entry_start(pieces: Pieces, token: int) -> str:
    return f'{{"token":{_name(pieces, token)},"bytes":{compact(list(pieces.spelled(token)))},"logprob":'


def chat_entry(pieces: Pieces, token: int, logprobs: Logprobs) -> str:
    top = ",".join(f"{_entry_start(pieces, other)}{_number(value)}}}" for other, value in logprobs.top)
    return f'{_entry_start(pieces, token)}{_number(logprobs.chosen)},"top_logprobs":[{top}]}}'


class Columns:
    """A completion's, which are four lists side by side."""

    def __init__(self, pieces: Pieces) -> None:
        self.offset = 0  # in characters of the choice's text
        self._pieces = pieces
        self._rows: list[tuple[str, str, str, str]] = []

    def add(self, token: int, logprobs: Logprobs | None, shown: bytes) -> None:
        """`shown` is what the token adds to the text. A prompt's first token has no `logprobs`."""
        name, chosen, top = _name(self._pieces, token), "null", "null"
        if logprobs:
            chosen, best = _number(logprobs.chosen), dict[str, str]()
            for other, value in logprobs.top:
                best.setdefault(_name(self._pieces, other), _number(value))  # two ids may be spelled alike
            best.setdefault(name, chosen)
            top = "{" + ",".join(map(":".join, best.items())) + "}"
        self._rows.append((name, chosen, top, str(self.offset)))
        self.offset += len(shown.translate(None, _CONTINUATION_BYTES))

    def take(self) -> str:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        columns = zip(names, zip(*rows, strict=True), strict=True)
        return "{" + ",".join(f'"{name}":[{",".join(column)}]' for name, column in columns) + "}"
