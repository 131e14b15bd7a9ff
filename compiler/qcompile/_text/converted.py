"""Tokenizers in the files that came before tokenizer.json."""

import base64
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from qcompile._errors import CompileError
from qcompile._json import DOWNLOAD_AGAIN, Settings, read_bytes, read_json, read_text
from qcompile._text import pieces
from qcompile._text.splitters import SPLITTERS

UNIGRAM, BPE = 1, 2
MAX_MODEL_BYTES = 64 << 20
# vocab.json does not say how to cut text into words. transformers goes by the class, and so do we.
SPLITTER_OF_CLASS = {"Qwen2Tokenizer": "qwen2", "GPT2Tokenizer": "gpt-2"}
CLASS_OF_MODEL = {"qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
SENTENCEPIECE_CLASSES = ("", "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "PreTrainedTokenizer")
REMEDY = "Pass the original model's tokenizer.json, or its Hugging Face id, as --tokenizer."


def from_sentencepiece(path: Path, options: Settings) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and the special tokens that the file names."""
    if (name := _class(options)) not in SENTENCEPIECE_CLASSES:
        raise CompileError(f"{path} is for {name[:60]}, whose code may number the tokens its own way. {REMEDY}")
    proto = _parse(path)
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    if trainer.model_type not in (UNIGRAM, BPE) or trainer.treat_whitespace_as_suffix or not spec.escape_whitespaces:
        raise CompileError(f"{path} is not a BPE or unigram model with a mark before each word. {REMEDY}")
    tokens, scores, kinds = ([getattr(piece, field) for piece in proto.pieces] for field in ("piece", "score", "type"))
    unknown = kinds.index(pieces.UNKNOWN)
    if trainer.model_type == BPE:
        joinable = [token for token, kind in zip(tokens, kinds, strict=True) if kind == pieces.NORMAL]
        model = pieces.bpe({token: number for number, token in enumerate(tokens)}, scores, joinable, tokens[unknown])
    else:
        model = {"type": "Unigram", "unk_id": unknown, "vocab": list(zip(tokens, scores, strict=True))}
    model["byte_fallback"] = trainer.byte_fallback

    cleaners: list[dict[str, Any]] = []
    if spec.precompiled_charsmap:
        cleaners += [
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(spec.precompiled_charsmap).decode()}
        ]
    if spec.remove_extra_whitespaces:
        cleaners += [{"type": "Replace", "pattern": {"Regex": r"\A +| +\z|(?<= ) +"}, "content": ""}]
    prefix = options.flag("add_prefix_space", spec.add_dummy_prefix)
    parts = pieces.spaces(prefix, cleaners, first_only=not options.flag("legacy", True))
    described = {"version": "1.0", "added_tokens": pieces.added_tokens(tokens, kinds), **parts, "model": model}
    named = {"bos_token": trainer.bos_piece, "eos_token": trainer.eos_piece, "unk_token": tokens[unknown]}
    return Tokenizer.from_str(json.dumps(described)), {key: token for key, token in named.items() if token in tokens}


def from_merges(path: Path, options: Settings, config: Settings) -> tuple[Tokenizer, dict[str, str]]:
    """From vocab.json and the merges.txt beside it. Also gives the special tokens that the class implies."""
    name = _class(options) or CLASS_OF_MODEL.get(config.text("model_type", ""), "")
    if name not in SPLITTER_OF_CLASS:
        raise CompileError(
            f"{path} does not say how to cut text into words, and tokenizer_config.json's tokenizer_class is not "
            f"{' or '.join(SPLITTER_OF_CLASS)}. {REMEDY}"
        )
    vocabulary = read_json(path)
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(path.with_name("merges.txt"), vocabulary)))
    if options.flag("add_prefix_space"):
        if name != "GPT2Tokenizer":
            raise CompileError(f"{options.origin}: add_prefix_space is not supported with {name}. {REMEDY}")
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    else:
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in SPLITTERS[SPLITTER_OF_CLASS[name]].patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if name == "Qwen2Tokenizer":
        tokenizer.normalizer = normalizers.NFC()
    if tokenizer.token_to_id("<|endoftext|>") is None:
        return tokenizer, {}
    return tokenizer, {"eos_token": "<|endoftext|>"}


def _merges(path: Path, vocabulary: Collection[str]) -> list[tuple[str, str]]:
    lines = [line.strip(" \t") for line in read_text(path).split("\n")]
    parts = (line.partition(" ") for line in lines[lines[0].startswith("#version") :] if line)
    merges = [(left, right) for left, _, right in parts]
    # Nothing marks the file's end, but every longer token that is not a <marker> comes from a merge.
    made = {left + right for left, right in merges}
    unmade = [token for token in vocabulary if len(token) > 1 and token not in made and token[0] not in "<["]
    if len(unmade) > len(vocabulary) // 1000:
        raise CompileError(f"{path} is cut short: no merge makes {len(unmade):,} of the tokens. {DOWNLOAD_AGAIN}")
    return merges


def _class(options: Settings) -> str:
    return options.text("tokenizer_class", "").removesuffix("Fast").replace("LLaMA", "Llama")


def _parse(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(read_bytes(path, MAX_MODEL_BYTES))
    except DecodeError:
        proto.Clear()
    # The settings follow the pieces, so a file that is cut between two pieces lacks them.
    if not proto.pieces or not proto.HasField("normalizer_spec"):
        raise CompileError(f"{path} is cut short, or is not a SentencePiece model (Llama 3's is not). {REMEDY}")
    return proto
