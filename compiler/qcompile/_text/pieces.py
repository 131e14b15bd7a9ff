"""SentencePiece vocabularies, as parts of a tokenizer.json."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF numbers the kinds as SentencePiece does
SPACE = "\u2581"
MAX_PIECE = 256  # characters in a token that merging can make


def bpe(
    vocabulary: Mapping[str, int], scores: Sequence[float], joinable: Collection[str], unknown: str
) -> dict[str, Any]:
    """SentencePiece joins the neighbours that make the best-scoring token: BPE with a merge for each way to cut one."""
    pieces = {token for token in joinable if len(token) <= MAX_PIECE}
    # Among equal scores the leftmost pair wins. Preferring a long left part does the same in runs of one character.
    ranked = sorted(
        (-scores[number], -cut, number, token[:cut], token[cut:])
        for token, number in vocabulary.items()
        if token in pieces
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    )
    model = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return model | {"vocab": vocabulary, "merges": [entry[3:] for entry in ranked]}


def spaces(prefix: bool, cleaners: Sequence[dict[str, Any]] = (), *, first_only: bool = False) -> dict[str, Any]:
    """Turn spaces into marks and back. A `prefix` space goes before each stretch between special tokens."""
    normalizers = [*cleaners, {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    parts: dict[str, Any] = {}
    if prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if first_only:
            parts["pre_tokenizer"] = {
                "type": "Metaspace",
                "replacement": SPACE,
                "prepend_scheme": "first",
                "split": False,
            }
        else:
            normalizers.insert(-1, {"type": "Prepend", "prepend": SPACE})
    return parts | {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def added_tokens(tokens: Sequence[str], kinds: Sequence[int]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": number, "content": token, **flags, "special": kinds[number] != USER_DEFINED}
        for number, token in enumerate(tokens)
        if token and kinds[number] in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
