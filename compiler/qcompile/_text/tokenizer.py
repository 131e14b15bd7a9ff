"""Find a tokenizer among a folder's files, and make it ready to serve."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from qcompile._errors import CompileError
from qcompile._json import MAX_SIZE, Settings, read_json, read_text, require_few_values
from qcompile._text import converted, tokenizer_errors

CHOICES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))  # the best first
ADDED = "added_tokens.json"
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Loaded:
    tokenizer: Tokenizer
    implied: dict[str, str]  # special tokens that no other file needs to name
    adds_bos: bool  # unless add_bos_token says otherwise
    notes: list[str]


def files(names: Collection[str]) -> list[str]:
    """Those of a folder's files that the tokenizer is made from."""
    chosen = next((choice for choice in CHOICES if choice[0] in names), ())
    return [name for name in (*chosen, ADDED) if name in names]


def find(folder: Path) -> Path:
    for name, *_ in CHOICES:
        if os.path.lexists(folder / name):
            return folder / name
    raise CompileError(
        f"{folder / 'tokenizer.json'} is missing, and there is no tokenizer.model or vocab.json either. "
        f"{converted.REMEDY}"
    )


def load(path: Path, options: Settings, config: Settings, special: Mapping[str, str]) -> Loaded:
    """`options` is tokenizer_config.json, and `special` has the tokens that it and its companions name."""
    if path.name == "merges.txt":
        path = path.with_name("vocab.json")
    is_sentencepiece, implied, notes = ".model" in path.suffixes, dict[str, str](), []
    is_converted = is_sentencepiece or path.name == "vocab.json"
    with tokenizer_errors(str(path)):
        if is_sentencepiece:
            tokenizer, implied = converted.from_sentencepiece(path, options)
        elif is_converted:
            tokenizer, implied = converted.from_merges(path, options, config)
            notes.append("There is no tokenizer.json, so text is cut into words as the tokenizer's class does it.")
        else:
            text = read_text(path)
            require_few_values(text, path)
            tokenizer = Tokenizer.from_str(text)
        # Saving a tokenizer takes memory for every id up to its largest.
        if (largest := max(tokenizer.get_vocab().values(), default=0)) >= MAX_SIZE:
            raise ValueError(f"it has the id {largest:,}, and the limit is {MAX_SIZE:,}")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None

    marked = [*special.values(), *implied.values(), *_more_special(options)]
    listed = options.section("added_tokens_decoder").values
    with tokenizer_errors(options.origin if listed else str(path.with_name(ADDED))):
        if not listed:
            older = read_json(path.with_name(ADDED), optional=True)
            listed = {number: {"content": token, "special": token in marked} for token, number in older.items()}
        for number, entry in sorted(((int(number), entry) for number, entry in listed.items()), key=lambda x: x[0]):
            # Tokens added by fine-tuning are sometimes missing from tokenizer.json.
            is_new = tokenizer.id_to_token(number) is None and tokenizer.token_to_id(entry["content"]) is None
            if is_new or is_converted:
                _add(tokenizer, number, entry)
        if is_converted:
            added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
            tokenizer.add_special_tokens([t for t in marked if t not in added and tokenizer.token_to_id(t) is not None])
    return Loaded(tokenizer, implied, is_sentencepiece, notes)


def _add(tokenizer: Tokenizer, number: int, entry: Mapping[str, Any]) -> None:
    flags = {"normalized": False} | {flag: entry[flag] for flag in FLAGS if flag in entry}
    tokenizer.add_tokens([AddedToken(entry["content"], **flags)])
    if tokenizer.token_to_id(entry["content"]) != number:
        raise ValueError(f"the added token {entry['content']!r} cannot have the id {number}")


def _more_special(options: Settings) -> list[str]:
    lists = (options.values.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    entries = [entry for each in lists if isinstance(each, list) for entry in each]
    return [t for entry in entries if isinstance(t := entry.get("content") if isinstance(entry, dict) else entry, str)]
