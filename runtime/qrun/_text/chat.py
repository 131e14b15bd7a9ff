"""From a request's messages and tools to a prompt, a grammar, and a parser for the reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qrun._options import BadValue
from qrun._text.codec import Codec
from qrun._text.formats import CHANNEL, MESSAGE, REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat
from qrun._text.grammar import Constraint, chat_grammar
from qrun._text.image_prompts import ImagePrompt
from qrun._text.messages import chat_messages, images_of
from qrun._text.parser import Expected, Start
from qrun._text.reply import ChatReply
from qrun._text.tools import read_tools
from qrun._vision.images import Counted, ImageReader, no_tower

_TAIL = 64  # characters: more than a template adds around the text that it leaves open


@dataclass(frozen=True)
class Chat:
    prompt: list[int]
    images: list[Counted]  # not yet decoded
    grammar: str | None
    expected: Expected
    _codec: Codec
    _constraint: Constraint | None

    def reply(self, stops: Sequence[str] = ()) -> ChatReply:
        continues = self.prompt if self.expected.start in ("continuing", "continuing_thought") else ()
        return ChatReply(self._codec, self.expected, continues, stops)

    def end_of_thought(self, reasoning: ReasoningFormat) -> tuple[list[int], str | None]:
        """The tokens that cut the reply's reasoning short, and the grammar for what follows them."""
        codec, closing, expected = self._codec, reasoning.closing, self.expected._replace(start="answer")
        if expected.harmony and not expected.form:  # with tools, the choice of a channel stays the model's
            closing, expected = f"{closing}{CHANNEL}final{MESSAGE}", expected._replace(start="continuing")
        ids = codec.encode("a" + closing)[len(codec.encode("a")) :]  # SentencePiece puts a space before a text
        return ids, chat_grammar(codec.markers, expected, self._constraint)


def read_chat(
    codec: Codec,
    messages: object,
    *,
    tools: object = None,
    tool_choice: object = None,
    parallel_tool_calls: object = None,
    constraint: Constraint | None = None,
    variables: Mapping[str, Any] | None = None,
    add_generation_prompt: object = None,
    continue_final_message: object = None,
    context: int | None = None,
    images: ImageReader | None = None,
) -> Chat:
    """Takes the fields of OpenAI's chat request as they came, with None for those left out."""
    checked, offered = chat_messages(messages), read_tools(tools, tool_choice, parallel_tool_calls)
    variables = dict(variables or {})
    if "messages" in variables or (offered.listed and "tools" in variables):
        raise BadValue("chat_template_kwargs cannot replace the messages or the tools.", "chat_template_kwargs")
    stated = variables.pop("continue_final_message", False)
    continues = _flag("continue_final_message", continue_final_message, stated)
    prompts = _flag(
        "add_generation_prompt", add_generation_prompt, variables.get("add_generation_prompt", not continues)
    )
    if continues and prompts:
        raise BadValue("continue_final_message and add_generation_prompt cannot both be true.", "add_generation_prompt")
    variables["add_generation_prompt"] = prompts
    if (parts := images_of(checked)) and not images:
        raise no_tower(codec.name, parts[0].name)
    pictured = ImagePrompt(codec, images) if parts and images else None
    text = codec.template(bool(offered.listed)).render(checked, offered.listed, variables, continues, pictured)
    prompt, placed = (
        pictured.encode(text, context) if pictured else (codec.encode_within(text, context, "messages"), [])
    )

    settings = codec.settings
    reasoning = REASONING_FORMATS[settings.reasoning_format] if settings.reasoning_format else None
    expected = Expected(
        reasoning,
        TOOL_FORMATS[settings.tool_format] if settings.tool_format and offered.callable else None,
        offered._replace(limited=True) if constraint else offered,
        _start(text, reasoning, checked[-1]["content"] if continues else None),
        constraint is not None,
        {call["id"] for message in checked for call in message.get("tool_calls", ()) if "id" in call},
    )
    return Chat(prompt, placed, chat_grammar(codec.markers, expected, constraint), expected, codec, constraint)


def _flag(name: str, value: object, default: object) -> bool:
    value = default if value is None else value
    if not isinstance(value, bool):
        raise BadValue(f"{name} must be true or false.", name)
    return value


def _start(prompt: str, reasoning: ReasoningFormat | None, continued: str | None) -> Start:
    """Judged by the prompt's end alone, so that a marker in someone's message changes nothing."""
    if reasoning and MESSAGE in reasoning.markers:
        return "fresh" if continued is None else "continuing"
    if reasoning:
        opener, closer = reasoning.markers
        tail = prompt[-_TAIL:].rstrip()
        if tail.endswith(opener):
            return "thinking"
        if continued and continued.lstrip().startswith(opener) and closer not in continued:
            return "continuing_thought"
        if tail.endswith(closer) and not continued:
            return "answer"
    return "continuing" if continued else "fresh"
