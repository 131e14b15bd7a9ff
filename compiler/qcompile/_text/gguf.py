"""Text assets from GGUF metadata: a tokenizer.json that gives the ids that llama.cpp gives."""

import json
import re
from typing import Any

from tokenizers import Tokenizer

from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile._text import (
    END_OF_TEXT,
    Text,
    pieces,
    sampling_defaults,
    tokenizer_errors,
    turn_ends,
    with_visible_markers,
)
from qcompile._text.folder import Companions
from qcompile._text.pieces import BYTE, CONTROL, NORMAL, UNUSED, USER_DEFINED
from qcompile._text.replies import with_formats
from qcompile._text.splitters import SPLITTERS, Splitter
from qrun._artifact import TextSettings

KEY = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
SPECIAL_IDS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # where the file gives none
END_IDS = ("eos", "eot", "eom")
GEMMA_MARKERS = ("<start_of_turn>", "<start_of_image>", "<end_of_image>")  # besides the one that ends a turn
GEMMA_SYMBOL = re.compile(r"<(?!0x)/?\w+>")


def read(metadata: Settings, vocabulary: int, template: str | None = None) -> Text:
    kind = metadata.text(KEY + "model")
    if kind not in ("gpt2", "llama"):
        raise metadata.unsupported(
            f"the tokenizer {kind!r}", "BPE (gpt2) or SentencePiece (llama), or pass --tokenizer"
        )
    tokens: list[str] = metadata.items(KEY + "tokens", str)
    types = _for_each_token(metadata, "token_type", int, [NORMAL] * len(tokens))
    if not 0 < len(tokens) <= vocabulary:
        raise CompileError(
            f"{metadata.origin} has {len(tokens):,} tokens for an embedding of {vocabulary:,} rows. Convert it again."
        )
    ids = _special_ids(metadata, len(tokens))
    stops, ends = {ids[name] for name in END_IDS if name in ids}, turn_ends(tokens)
    for number, token in enumerate(tokens):
        # Old converters left turn markers as ordinary tokens; llama.cpp repairs those by name too.
        if token in ends or (token in END_OF_TEXT and types[number] == CONTROL):
            stops.add(number)
            types[number] = CONTROL

    if kind == "gpt2":
        splitter = _splitter(metadata)
        parts, adds_bos = _byte_level(metadata, tokens, types, splitter), splitter.adds_bos
    else:
        parts, adds_bos = _sentencepiece(metadata, tokens, types, ids.get("unknown", 0)), True
    added = pieces.added_tokens(tokens, types)
    if re.search("phi-?3", metadata.text("general.name", ""), re.IGNORECASE):
        for entry in added:  # no key says that Phi-3's markers swallow the space after them: llama.cpp goes by name
            entry["rstrip"] = entry["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    tokenizer = json.dumps({"version": "1.0", "added_tokens": added, **parts}, ensure_ascii=False)
    with tokenizer_errors(metadata.origin):
        Tokenizer.from_str(tokenizer)

    settings = TextSettings(
        chat_templates={"default": template} if template else _templates(metadata),
        special_tokens={variable: tokens[ids[name]] for variable, name in SPECIAL_IDS.items() if name in ids},
        prefix_ids=[ids["bos"]] if metadata.flag(KEY + "add_bos_token", adds_bos) and "bos" in ids else [],
        stop_ids=sorted(stops),
        generation=sampling_defaults(_sampling(metadata), metadata.origin),
    )
    markers = {entry["content"]: entry["id"] for entry in added}
    return with_formats(Text(with_visible_markers(tokenizer, tokens), settings, [], markers))


def companions(metadata: Settings) -> Companions:
    """What still holds when --tokenizer replaces the file's tokenizer, in the spelling of Hugging Face's files."""
    tokens = metadata.items(KEY + "tokens", str, [])
    ids = _special_ids(metadata, len(tokens))
    options: dict[str, Any] = {variable: tokens[ids[name]] for variable, name in SPECIAL_IDS.items() if name in ids}
    options["add_bos_token"] = metadata.values.get(KEY + "add_bos_token")
    stops, ends = [ids[name] for name in END_IDS if name in ids], turn_ends(tokens)
    stops += [number for number, token in enumerate(tokens) if token in ends]
    sections: tuple[dict[str, Any], ...] = options, {}, _sampling(metadata) | {"eos_token_id": stops}
    stated, special, generation = (Settings(section, metadata.origin) for section in sections)
    return Companions(stated, special, generation, _templates(metadata), tokens)


def _special_ids(metadata: Settings, count: int) -> dict[str, int]:
    ids = dict(SENTENCEPIECE_IDS) if metadata.values.get(KEY + "model") == "llama" and count > 2 else {}
    for name in (*SPECIAL_IDS.values(), *END_IDS):
        number = metadata.values.get(f"{KEY}{name}_token_id")
        if type(number) is int and 0 <= number < count:  # some converters wrote -1 for none
            ids[name] = number
    return ids


def _sampling(metadata: Settings) -> dict[str, Any]:
    names = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
    if metadata.values.get("general.sampling.penalty_last_n") != 0:  # which switches the penalty off
        names["repetition_penalty"] = "penalty_repeat"
    return {key: metadata.values.get(f"general.sampling.{name}") for key, name in names.items()}


def _for_each_token(metadata: Settings, key: str, kind: type, default: list[Any]) -> list[Any]:
    values = metadata.items(KEY + key, kind, default)
    if len(values) != len(default):
        raise metadata.invalid(KEY + key, f"a list of {len(default):,} numbers")
    return list(values)


def _templates(metadata: Settings) -> dict[str, str]:
    keys = [key for key in metadata.values if key == TEMPLATE or key.startswith(TEMPLATE + ".")]
    return {key[len(TEMPLATE) + 1 :] or "default": metadata.text(key) for key in keys if metadata.text(key)}


def _splitter(metadata: Settings) -> Splitter:
    name = metadata.text(KEY + "pre", "default")
    if name not in SPLITTERS:
        raise CompileError(
            f"{metadata.origin}: the pre-tokenizer {name!r} ({KEY}pre) is not supported, and a guess would give wrong "
            f"token ids. Pass the original model as --tokenizer, or use a GGUF with: {', '.join(sorted(SPLITTERS))}."
        )
    return SPLITTERS[name]


def _vocabulary(tokens: list[str], types: list[int]) -> dict[str, int]:
    """Without the fillers that pad the list to the embedding's rows, so that those decode to nothing."""
    count = len(tokens)
    while count and types[count - 1] == UNUSED:
        count -= 1
    return {token: number for number, token in enumerate(tokens[:count]) if token}


def _byte_level(metadata: Settings, tokens: list[str], types: list[int], splitter: Splitter) -> dict[str, Any]:
    for option in ("lowercase", "strip_accents"):
        if metadata.flag(f"{KEY}normalizer.{option}"):
            raise metadata.unsupported(f"{KEY}normalizer.{option}", "no normalizer, or NFC")
    vocabulary, merges = _vocabulary(tokens, types), []
    for merge in dict.fromkeys(metadata.items(KEY + "merges", str)):
        left, _, right = merge.partition(" ")
        if left in vocabulary and right in vocabulary and left + right in vocabulary:
            merges.append((left, right))
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitter.patterns
    ]
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if metadata.flag(KEY + "normalizer.nfc") else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
        "model": {"type": "BPE", "ignore_merges": splitter.whole_words, "vocab": vocabulary, "merges": merges},
    }


def _sentencepiece(metadata: Settings, tokens: list[str], types: list[int], unknown: int) -> dict[str, Any]:
    scores = _for_each_token(metadata, "scores", float, [0.0] * len(tokens))
    # Google's own Gemma files leave out add_space_prefix, and store whole symbols as ordinary pieces that score 0.
    is_gemma = metadata.text("general.architecture", "").startswith("gemma")
    for number, token in enumerate(tokens if is_gemma else ()):
        if types[number] == NORMAL and not scores[number] and GEMMA_SYMBOL.fullmatch(token):
            types[number] = CONTROL if token in GEMMA_MARKERS else USER_DEFINED
    vocabulary = _vocabulary(tokens, types)
    joinable = [token for token, number in vocabulary.items() if types[number] != BYTE]
    model = pieces.bpe(vocabulary, scores, joinable, tokens[unknown])
    return pieces.spaces(metadata.flag(KEY + "add_space_prefix", not is_gemma)) | {"model": model}
