"""Text assets from a Hugging Face model folder."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from qcompile._errors import CompileError
from qcompile._json import Settings, read_json, read_text
from qcompile._text import END_TOKENS, Text, sampling_defaults, tokenizer_errors
from qrun._artifact import TextSettings

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
NAMED_TEMPLATES = "additional_chat_templates"
# Generation settings that would change a reply and are not carried over, and the value at which each does nothing.
UNAPPLIED = {"repetition_penalty": 1, "min_p": 0, "no_repeat_ngram_size": 0, "num_beams": 1, "suppress_tokens": []}


def read(folder: Path, config: Settings, vocabulary: int) -> Text:
    def side_file(name: str) -> Settings:
        return Settings(read_json(folder / name, optional=True), str(folder / name))

    options, generation = side_file("tokenizer_config.json"), side_file("generation_config.json")
    tokenizer = _tokenizer(folder / "tokenizer.json", options)
    notes = _check_size(tokenizer, vocabulary, folder)
    mapped = _special_tokens(side_file("special_tokens_map.json"))
    special = mapped | _special_tokens(options)
    for name in ("bos_token", "eos_token"):
        if name not in special and (ids := _ids(config, f"{name}_id")) and (token := tokenizer.id_to_token(ids[0])):
            special[name] = token
    templates = _templates(folder, options if "chat_template" in options else side_file("chat_template.json"))

    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    ends = [token for token in END_TOKENS if token in added and token in templates.get("default", "")]
    ends += [tokens["eos_token"] for tokens in (special, mapped) if "eos_token" in tokens]
    stops = {*_ids(generation, "eos_token_id"), *_ids(config, "eos_token_id"), *map(tokenizer.token_to_id, ends)}
    stop_ids = sorted(token for token in stops if token is not None and token < vocabulary)

    defaults = sampling_defaults(generation.values, generation.origin)
    if not generation.flag("do_sample", True):
        defaults["temperature"] = 0.0
    if unapplied := [key for key, idle in UNAPPLIED.items() if generation.values.get(key, idle) != idle]:
        notes.append(f"These settings of generation_config.json are not applied: {', '.join(unapplied)}.")
    with tokenizer_errors(str(folder / "tokenizer.json")):
        prefix, text = _prefix(tokenizer, options, special), tokenizer.to_str()
    if any(token >= vocabulary for token in prefix):
        raise CompileError(f"{folder}: the embedding has no row for the BOS token. Use this model's own tokenizer.")
    return Text(text, TextSettings(templates, special, prefix, stop_ids, defaults), notes)


def _tokenizer(path: Path, options: Settings) -> Tokenizer:
    if not path.exists():
        raise CompileError(
            f"{path} is missing. Copy it from the original model, or write it with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    with tokenizer_errors(str(path)):
        tokenizer = Tokenizer.from_str(read_text(path))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    # Tokens added by fine-tuning are sometimes listed only in tokenizer_config.json.
    with tokenizer_errors(options.origin):
        for number, entry in sorted((int(n), e) for n, e in options.section("added_tokens_decoder").values.items()):
            if tokenizer.id_to_token(number) is None and tokenizer.token_to_id(entry["content"]) is None:
                flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
                tokenizer.add_tokens([AddedToken(entry["content"], **{f: entry[f] for f in flags if f in entry})])
                if tokenizer.token_to_id(entry["content"]) != number:
                    raise ValueError(f"the added token {entry['content']!r} cannot have the id {number}")
    return tokenizer


def _check_size(tokenizer: Tokenizer, vocabulary: int, folder: Path) -> list[str]:
    if (size := tokenizer.get_vocab_size(with_added_tokens=False)) > vocabulary:
        raise CompileError(
            f"{folder / 'tokenizer.json'} has {size:,} tokens, but the embedding has only {vocabulary:,} rows. "
            "Use this model's own tokenizer."
        )
    beyond = [token.content for number, token in tokenizer.get_added_tokens_decoder().items() if number >= vocabulary]
    return [f"The embedding has no rows for these added tokens: {', '.join(beyond[:8])}."] if beyond else []


def _special_tokens(settings: Settings) -> dict[str, str]:
    found = {}
    for key, value in settings.values.items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str) and content:
            found[key] = content
    return _encodable(found, settings.origin)


def _ids(settings: Settings, key: str) -> list[int]:
    ids = [settings.values[key]] if type(settings.values.get(key)) is int else settings.items(key, int, [])
    return [token for token in ids if 0 <= token < 1 << 31]  # old configs say -1 for none


def _templates(folder: Path, settings: Settings) -> dict[str, str]:
    """Files outrank the JSON, as in transformers."""
    stated: Any = settings.values.get("chat_template", {})
    if isinstance(stated, str):
        stated = {"default": stated}
    elif isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    if not isinstance(stated, dict) or not all(isinstance(template, str) for template in stated.values()):
        raise settings.invalid("chat_template", "a template, or a list of named ones")
    paths = {path.stem: path for path in sorted(folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    templates = stated | {name: read_text(path) for name, path in paths.items()}
    return _encodable({name: template for name, template in templates.items() if template}, settings.origin)


def _encodable(strings: dict[str, str], origin: str) -> dict[str, str]:
    try:
        "".join([*strings, *strings.values()]).encode()
    except UnicodeEncodeError:
        raise CompileError(f"{origin} has a string that is not valid Unicode. Repair or replace the file.") from None
    return strings


def _prefix(tokenizer: Tokenizer, options: Settings, special: dict[str, str]) -> list[int]:
    """What the post-processor puts before a text. Llama's tokenizer class lets add_bos_token switch that off."""
    if not options.flag("add_bos_token", True) and "Llama" in options.text("tokenizer_class", ""):
        return []
    probe = tokenizer.encode("a")
    prefix: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
    if not prefix and options.flag("add_bos_token") and "bos_token" in special:
        return [token for token in [tokenizer.token_to_id(special["bos_token"])] if token is not None]
    return prefix
