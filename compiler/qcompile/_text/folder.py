"""Text assets from Hugging Face's files: the model's own, or those that --tokenizer names."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from qcompile._errors import CompileError
from qcompile._json import Settings, read_json
from qcompile._text import (
    Text,
    encodable,
    sampling_defaults,
    templates,
    tokenizer,
    tokenizer_errors,
    turn_ends,
    with_visible_markers,
)
from qcompile._text.replies import with_formats
from qrun._artifact import TextSettings

OPTIONS, SPECIAL, GENERATION = "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"
# Generation settings that would change a reply and are not carried over, and the value at which each does nothing.
UNAPPLIED = {"no_repeat_ngram_size": 0, "num_beams": 1, "suppress_tokens": []}
UNAPPLIED |= {"typical_p": 1, "stop_strings": [], "bad_words_ids": []}


@dataclass(frozen=True)
class Companions:
    """What a model says about its text, apart from the tokenizer itself."""

    options: Settings  # tokenizer_config.json
    special: Settings  # special_tokens_map.json
    generation: Settings  # generation_config.json
    templates: dict[str, str]
    tokens: Sequence[str] = ()  # the vocabulary, where the weights' own file lists it


def files(names: Collection[str]) -> list[str]:
    """Those of a repository's files that are read here."""
    named = [name for name in names if name.startswith(f"{templates.NAMED}/") and name.endswith(".jinja")]
    return [name for name in (OPTIONS, SPECIAL, GENERATION, *templates.FILES) if name in names] + named


def companions(folder: Path) -> Companions:
    options, special, generation = (_side_file(folder / name) for name in (OPTIONS, SPECIAL, GENERATION))
    return Companions(options, special, generation, templates.read(folder, options))


def read(source: Path, model: Companions, config: Settings, vocabulary: int, template: str | None = None) -> Text:
    """`source` is the tokenizer's folder or file. What its folder does not say comes from `model`."""
    path = tokenizer.find(source) if source.is_dir() else source
    described = any(os.path.lexists(path.with_name(name)) for name in (OPTIONS, SPECIAL))
    options, mapped = model.options, _special_tokens(model.special)
    if described:
        options, mapped = _side_file(path.with_name(OPTIONS)), _special_tokens(_side_file(path.with_name(SPECIAL)))
    special = mapped | _special_tokens(options)
    loaded = tokenizer.load(path, options, config, special)
    made, generation = loaded.tokenizer, model.generation
    notes = [*loaded.notes, *_check_size(made, vocabulary, path), *_compare(made, model.tokens)]
    for name in ("bos_token", "eos_token"):
        # Qwen's configs have a bos_token_id although its tokenizer has none, and templates test for one.
        unstated = name not in special and name not in options.nulls
        if unstated and (ids := _ids(config, f"{name}_id")) and (token := made.id_to_token(ids[0])):
            special[name] = token
    special = loaded.implied | special
    chat = {"default": template} if template else templates.read(path.parent, options) or model.templates

    added = {token.content: number for number, token in made.get_added_tokens_decoder().items()}
    ends = [token for token in turn_ends(added) if token in added and token in chat.get("default", "")]
    ends += [tokens["eos_token"] for tokens in (special, mapped) if "eos_token" in tokens]
    stops = {*_ids(generation, "eos_token_id"), *_ids(config, "eos_token_id"), *map(made.token_to_id, ends)}
    stop_ids = sorted(token for token in stops if token is not None and token < vocabulary)

    defaults = sampling_defaults(generation.values, generation.origin)
    if not generation.flag("do_sample", True):
        defaults["temperature"] = 0.0
    if unapplied := [key for key, idle in UNAPPLIED.items() if generation.values.get(key, idle) != idle]:
        notes.append(f"These settings of generation_config.json are not applied: {', '.join(unapplied)}.")
    with tokenizer_errors(str(path)):
        prefix, text = _prefix(loaded, options, special), with_visible_markers(made.to_str(), added)
    if any(token >= vocabulary for token in prefix):
        raise CompileError(f"{path}: the embedding has no row for the BOS token. Use this model's own tokenizer.")
    return with_formats(Text(text, TextSettings(chat, special, prefix, stop_ids, defaults), notes, added))


def _side_file(path: Path) -> Settings:
    return Settings(read_json(path, optional=True), str(path))


def _check_size(made: Tokenizer, vocabulary: int, path: Path) -> list[str]:
    if (size := max(made.get_vocab(with_added_tokens=False).values(), default=0) + 1) > vocabulary:
        raise CompileError(
            f"{path} has {size:,} tokens, but the embedding has only {vocabulary:,} rows. "
            "Use this model's own tokenizer."
        )
    beyond = [token.content for number, token in made.get_added_tokens_decoder().items() if number >= vocabulary]
    if (unnamed := vocabulary - made.get_vocab_size()) > max(vocabulary // 10, 2048):  # far more than padding
        return [f"{unnamed:,} of the embedding's {vocabulary:,} rows have no token. Is {path.name} this model's?"]
    return [f"The embedding has no rows for these added tokens: {', '.join(beyond[:8])}."] if beyond else []


def _compare(made: Tokenizer, tokens: Sequence[str]) -> list[str]:
    # Converters respell a few added tokens, so only the ordinary ones are compared.
    ordinary = made.get_vocab(with_added_tokens=False).items()
    count = sum(number < len(tokens) and tokens[number] != token for token, number in ordinary)
    return [f"--tokenizer and the model's own vocabulary differ at {count:,} ids."] if count else []


def _special_tokens(settings: Settings) -> dict[str, str]:
    found = {}
    for key, value in settings.values.items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str) and content:
            found[key] = content
    return encodable(found, settings.origin)


def _ids(settings: Settings, key: str) -> list[int]:
    ids = [settings.values[key]] if type(settings.values.get(key)) is int else settings.items(key, int, [])
    return [token for token in ids if 0 <= token < 1 << 31]  # old configs say -1 for none


def _prefix(loaded: tokenizer.Loaded, options: Settings, special: dict[str, str]) -> list[int]:
    """What the post-processor puts before a text. Llama's tokenizer class lets add_bos_token switch that off."""
    if not options.flag("add_bos_token", True) and "Llama" in options.text("tokenizer_class", ""):
        return []
    probe = loaded.tokenizer.encode("a")
    prefix: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
    if not prefix and options.flag("add_bos_token", loaded.adds_bos) and "bos_token" in special:
        return [token for token in [loaded.tokenizer.token_to_id(special["bos_token"])] if token is not None]
    return prefix
