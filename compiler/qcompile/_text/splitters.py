"""How byte-level BPE tokenizers cut text into words. A GGUF file stores only a name for this: tokenizer.ggml.pre."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...]  # applied in turn; a match and the text between matches both become pieces
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says otherwise


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
ONE_DIGIT, THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{CONTRACTION}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


_DEEPSEEK_V3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", ONE_DIGIT)
# Letters that have a case, less those that DeepSeek's own list of them leaves out.
_UNLISTED = "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
_UNLISTED += "\U00010570-\U000105bc\U00010d50-\U00010d85\U00016e40-\U00016ed3\U0001d400-\U0001df2a"
_DEEPSEEK_V2 = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    r"\p{N}+",
)
_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3": Splitter((_words(THREE_DIGITS),), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": Splitter((_words(THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen megrez stablelm2": Splitter((_words(ONE_DIGIT),)),
    "qwen35": Splitter((_words(ONE_DIGIT, r"\p{L}\p{M}"),)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitter((ONE_DIGIT, GPT2)),
    "gpt-2 phi-2 mpt olmo": Splitter((GPT2,)),
    "tekken pixtral": Splitter((_cased_words(ONE_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Splitter((_cased_words(THREE_DIGITS, f"{CONTRACTION}?"),)),
    "deepseek-v3": Splitter(_DEEPSEEK_V3),
    "deepseek-llm": Splitter(_DEEPSEEK_V2),
    "deepseek-coder": Splitter(_DEEPSEEK_CODER),
}
SPLITTERS = {name: splitter for names, splitter in _FAMILIES.items() for name in names.split()}
