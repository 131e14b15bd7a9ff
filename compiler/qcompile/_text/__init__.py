"""The tokenizer, the chat templates, and the settings that go with them."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from qcompile._errors import CompileError
from qrun._artifact import TextSettings

# Special tokens that end a turn or a document. Checkpoints often list only one of theirs as the end token.
END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|EOT|>")
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>")
# gpt-oss replies in several messages, each closed by <|end|>. Only these end its turn.
HARMONY_ENDS = ("<|return|>", "<|call|>")
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
SAMPLING_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "top_k": (-1, 1 << 31),
    "min_p": (0, 1),
}
SAMPLING_RANGES |= {"repetition_penalty": (0.01, 100), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}


@dataclass(frozen=True)
class Text:
    tokenizer: str  # a tokenizer.json
    settings: TextSettings
    notes: list[str]
    markers: dict[str, int] = field(default_factory=dict)  # the added tokens


def turn_ends(tokens: Collection[str]) -> tuple[str, ...]:
    """The markers that end a turn, for a vocabulary with these tokens."""
    return HARMONY_ENDS if all(token in tokens for token in HARMONY_ENDS) else END_TOKENS


def with_visible_markers(tokenizer: str, tokens: Collection[str]) -> str:
    """Replies leave special tokens out, but without gpt-oss's markers its reasoning would run into its answer."""
    if turn_ends(tokens) != HARMONY_ENDS:
        return tokenizer
    described = json.loads(tokenizer)
    for token in described["added_tokens"]:
        token["special"] &= token["content"] not in HARMONY_MARKERS
    return json.dumps(described, ensure_ascii=False)


@contextmanager
def tokenizer_errors(origin: str) -> Iterator[None]:
    """The tokenizers library raises bare Exceptions, and a Rust panic is not even one of those."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, CompileError | KeyboardInterrupt | SystemExit):
            raise
        raise CompileError(f"{origin} has no valid tokenizer: {str(error)[:200]}. Download the file again.") from None


def encodable(strings: dict[str, str], origin: str) -> dict[str, str]:
    try:
        "".join([*strings, *strings.values()]).encode()
    except UnicodeEncodeError:
        raise CompileError(f"{origin} has a string that is not valid Unicode. Repair or replace it.") from None
    return strings


def sampling_defaults(values: Mapping[str, Any], origin: str) -> dict[str, float]:
    """Those that are set. A top_k below 1 means no limit, and is left out."""
    defaults = {}
    for key, (least, most) in SAMPLING_RANGES.items():
        if (value := values.get(key)) is None:
            continue
        if type(value) not in (int, float) or not least <= value <= most:
            raise CompileError(f"{origin}: {key} is {value!r:.60}, but must be from {least} to {most}. Correct it.")
        if key != "top_k":
            defaults[key] = float(f"{value:.6g}")  # float32 would turn 0.6 into 0.6000000238
        elif value >= 1:
            defaults[key] = int(value)
    return defaults
