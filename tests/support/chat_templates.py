"""A small chat template for each reply format, with the habits of its family, and tokenizers to go with them."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from qcompile._text import Text
from qcompile._text.replies import with_formats
from qrun._artifact import TOKENIZER, TextSettings
from qrun._text.codec import Codec


def deepseek(text):
    """Spell <calls begin> and the like with DeepSeek's bars and blocks."""
    for name in ("calls begin", "call begin", "sep", "call end", "calls end"):
        text = text.replace(f"<{name}>", f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581"))
    return text


def _template(assistant, prompt="", before=""):
    """Turns are <role>...</s>. `assistant` writes the body of the message `m`."""
    return (
        "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
        + before
        + "<{{ m.role }}>{% if m.role == 'assistant' %}"
        + assistant
        + "{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}</s>{% endfor %}"
        + "{% if add_generation_prompt %}<assistant>"
        + prompt
        + "{% endif %}"
    )


def _each(call, between="", first="", last=""):
    return (
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        f"{{% if loop.first %}}{first}{{% else %}}{between}{{% endif %}}{call}"
        f"{{% if loop.last %}}{last}{{% endif %}}{{% endfor %}}"
    )


_LINE = "{{ '\\n' }}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
_JSON = "{{ f.arguments | tojson }}"
_EITHER = "{{ f.arguments if f.arguments is string else f.arguments | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": ' + _EITHER + "}"
_SHORT_ID = "{% if call.id | length != 9 %}{{ raise_exception('Ids have 9 characters') }}{% endif %}"
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('One call a turn') }}{% endif %}"
_XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"

TEMPLATES = {
    "hermes": _template(
        _THOUGHT + _each(f"<tool_call>\n{_OBJECT}\n</tool_call>", _LINE, "{{ '\\n' if m.content }}"),
        _SWITCH + "{% endif %}",
    ),
    "qwen_xml": _template(
        _THOUGHT + _each(_XML, _LINE, "{{ '\\n\\n' if m.content }}"), _SWITCH + "{% else %}<think>\n{% endif %}"
    ),
    "llama3": _template(
        _ONE_CALL + "{{ m.content }}" + _each('{{ \'{"name": "\' }}{{ f.name }}", "parameters": ' + _JSON + "}"),
        before="{# results have the role ipython #}",
    ),
    "mistral_list": _template("{{ m.content }}" + _each(_SHORT_ID + "{{ f | tojson }}", ", ", "[TOOL_CALLS][", "]")),
    "mistral_ids": _template(
        "{{ m.content }}" + _each(_SHORT_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]" + _JSON)
    ),
    "mistral_args": _template(
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'thinking' %}[THINK]{{ part.thinking }}[/THINK]{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}" + _each("[TOOL_CALLS]{{ f.name }}[ARGS]" + _EITHER)
    ),
    "phi4_mini": (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"
        "</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    ),
    "functools": _template("{{ m.content }}" + _each(_OBJECT, ", ", "functools[", "]")),
    "deepseek_v3": _template(
        deepseek(
            "{% if m.content is none %}"
            + _each(
                "<call begin>function<sep>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```<call end>",
                _LINE,
                "<calls begin>",
                "<calls end>",
            )
            + "{% else %}{{ m.content }}{% endif %}"
        )
    ),
    "deepseek_v31": _template(
        deepseek(
            "{{ m.content }}"
            + _each("<call begin>{{ f.name }}<sep>{{ '' + f.arguments }}<call end>", "", "<calls begin>", "<calls end>")
        ),
        "{% if thinking %}<think>{% else %}</think>{% endif %}",
    ).replace("== 'assistant' %}", "== 'assistant' %}</think>"),
    "harmony": _template(
        "{% if m.tool_calls and m.thinking and m.content %}{{ raise_exception('Thinking or content') }}{% endif %}"
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>" + _JSON + "{% else %}"
        "<|channel|>final<|message|>{{ m.content }}{% endif %}"
    ),
}

MARKERS = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<tool_call>", "</tool_call>", "<|python_tag|>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|tool_call|>", "<|/tool_call|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    *map(deepseek, ("<calls begin>", "<call begin>", "<sep>", "<call end>", "<calls end>")),
]
_UNWRITTEN = {"llama3": ["<|python_tag|>"], "phi4_mini": ["<|tool_call|>", "<|/tool_call|>"]}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
BOS, EOS, OTHER_EOS = 0, 1, 2
_ENDS = ["<s>", "</s>", "<eot>"]
_CORPUS = ['{"name": "weather", "arguments": {"city": "Paris", "days": 3}}\n</parameter>\n</function>\n\n  "}}\n'] * 3


def byte_level(markers=MARKERS):
    """The model has to spell out any marker that is not among these special tokens."""
    tokenizer = Tokenizer.from_str(_trained())
    tokenizer.add_special_tokens(list(markers))
    return tokenizer


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=_ENDS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer.to_str()


def sentencepiece(markers=MARKERS):
    """It puts a space before a text's first word, and drops it again in decoding."""
    merges = [("▁", "{"), ("▁", "["), ("▁", '"'), ('"', ":"), ("▁", "a"), ("n", "a")]
    pieces = [*_ENDS, *(f"<0x{byte:02X}>" for byte in range(256)), *'▁{[":an', *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in (*_ENDS, *markers)])
    return tokenizer


def three_codecs(folder, name):
    """With the format's markers as special tokens, spelled out, and as special tokens of SentencePiece."""
    own = [marker for marker in MARKERS if marker in TEMPLATES[name] or marker in _UNWRITTEN.get(name, ())]
    return [make_codec(folder, TEMPLATES[name], each) for each in (byte_level(own), byte_level(()), sentencepiece(own))]


def make_codec(folder, template, tokenizer=None, vision=None):
    """With the formats that the compiler chooses for this template, or these named ones."""
    templates = {"default": template} if isinstance(template, str) else template
    settings = with_formats(Text("", TextSettings(templates, SPECIAL, [BOS], [EOS, OTHER_EOS]), [])).settings
    (folder / TOKENIZER).parent.mkdir(exist_ok=True)
    (tokenizer or byte_level()).save(str(folder / TOKENIZER))
    parts = {"name": "tiny", "path": folder, "text_settings": lambda: settings, "vision_settings": lambda: vision}
    return Codec(type("Artifact", (), parts))
