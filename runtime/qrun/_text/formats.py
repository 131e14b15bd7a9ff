"""How each family spells its reasoning and its tool calls. The parsers and the grammars both go by these."""

from typing import Literal, NamedTuple

# Placeholders in a spelling.
NAME, CALL_ID, MAYBE_SPACE = "\x01", "\x02", "\x03"
SHORT_ID = 9  # letters and digits in the ids of Mistral's calls

START, CHANNEL, CONSTRAIN, MESSAGE, END = HARMONY = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
)
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = DEEPSEEK = tuple(
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
TOOL_CALLS, CALL_ID_MARK, ARGS = MISTRAL = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
CALL_TAGS = ("<tool_call>", "</tool_call>")
PYTHON_TAG = "<|python_tag|>"


class ToolFormat(NamedTuple):
    """A run of calls is: trigger, opening, then head, arguments and tail for each with `between` them, closing."""

    title: str
    syntax: Literal["json", "xml", "mistral", "deepseek", "harmony"]  # which parser reads it
    markers: tuple[str, ...]  # those that a tokenizer may have as one token
    trigger: str
    head: str
    tail: str = ""
    between: str | None = None  # None if a turn has only one call
    opening: str = ""
    closing: str = ""
    gap: str = ""  # what the template puts between content and the trigger
    bare: str = ""  # a reply that starts with this bracket may be a call without the trigger


class ReasoningFormat(NamedTuple):
    title: str
    markers: tuple[str, ...]  # the first opens it and the last closes it
    closing: str  # all that a model writes to end it


_OBJECT = f'{{"name": "{NAME}", "arguments": '

TOOL_FORMATS = {
    "hermes": ToolFormat(
        "Hermes-style JSON", "json", CALL_TAGS, "<tool_call>", f"\n{_OBJECT}", "}\n</tool_call>", "\n<tool_call>",
        gap="\n",
    ),
    "qwen_xml": ToolFormat(
        "Qwen's XML", "xml", CALL_TAGS, "<tool_call>", f"\n<function={NAME}>\n", "</function>\n</tool_call>",
        "\n<tool_call>", gap="\n\n",
    ),
    "llama3": ToolFormat(
        "Llama 3's JSON", "json", (PYTHON_TAG,), PYTHON_TAG, f'{{"name": "{NAME}", "parameters": ', "}", bare="{"
    ),
    "mistral_list": ToolFormat(
        "Mistral's JSON list", "mistral", MISTRAL, TOOL_CALLS, _OBJECT, "}", ", ", f"{MAYBE_SPACE}[", "]"
    ),
    "mistral_ids": ToolFormat(
        "Mistral's [CALL_ID] form", "mistral", MISTRAL, TOOL_CALLS, f"{NAME}{CALL_ID_MARK}{CALL_ID}{ARGS}", "",
        TOOL_CALLS,
    ),
    "mistral_args": ToolFormat("Mistral's [ARGS] form", "mistral", MISTRAL, TOOL_CALLS, NAME + ARGS, "", TOOL_CALLS),
    "phi4_mini": ToolFormat(
        "Phi-4-mini's JSON list", "json", ("<|tool_call|>", "<|/tool_call|>"), "<|tool_call|>", _OBJECT, "}", ", ",
        "[", "]<|/tool_call|>", bare="[",
    ),
    "functools": ToolFormat("a JSON list after functools", "json", (), "functools", _OBJECT, "}", ", ", "[", "]"),
    "deepseek_v3": ToolFormat(
        "DeepSeek V3's markers", "deepseek", DEEPSEEK, CALLS_BEGIN, f"{CALL_BEGIN}function{SEPARATOR}{NAME}\n```json\n",
        f"\n```{CALL_END}", "\n", closing=CALLS_END,
    ),
    "deepseek_v31": ToolFormat(
        "DeepSeek V3.1's markers", "deepseek", DEEPSEEK, CALLS_BEGIN, f"{CALL_BEGIN}{NAME}{SEPARATOR}", CALL_END, "",
        closing=CALLS_END,
    ),
    "harmony": ToolFormat(
        "harmony channels", "harmony", HARMONY, CHANNEL, f"commentary to=functions.{NAME} {CONSTRAIN}json{MESSAGE}"
    ),
}  # fmt: skip

REASONING_FORMATS = {
    "think": ReasoningFormat("<think> tags", ("<think>", "</think>"), "\n</think>\n\n"),
    "mistral": ReasoningFormat("[THINK] tags", ("[THINK]", "[/THINK]"), "[/THINK]"),
    "harmony": ReasoningFormat("harmony channels", HARMONY, f"{END}{START}assistant"),
}


def markers(tool_format: str | None, reasoning_format: str | None) -> tuple[str, ...]:
    calls = TOOL_FORMATS[tool_format].markers if tool_format else ()
    return calls + (REASONING_FORMATS[reasoning_format].markers if reasoning_format else ())
