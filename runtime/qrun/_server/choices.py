"""What OpenAI's chats and completions share: their options, and answers that are a list of choices."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar

from qrun._options import BadValue, whole_number
from qrun._server.answer import Answer, compact, spliced
from qrun._server.calls import MOST_CHOICES, Call, Generation, Model, other_limits
from qrun._server.errors import ApiError
from qrun._server.fields import Fields
from qrun._text.grammar import Constraint, read_constraint
from qrun._text.reply import ChatReply, Reply, stop_strings

DONE = "data: [DONE]\n\n"
OTHER_NAMES = {
    **other_limits("max_tokens"),
    "stop_sequences": "stop",
    **dict.fromkeys(("system", "instructions"), "a message with the role system"),
    **dict.fromkeys(("text", "output_format"), "response_format"),
    "output_config": "response_format or reasoning_effort",
}
_STRUCTURED_UNSUPPORTED = {
    **dict.fromkeys(("grammar", "structural_tag", "whitespace_pattern"), ()),
    **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
}


def read_generation(fields: Fields, model: Model) -> Generation:
    n = whole_number("n", fields.take("n", default=1), 1, MOST_CHOICES)
    if fields.peek("best_of") == n:
        fields.drop("best_of")
    return Generation(fields, model, stop_strings(fields.take("stop")), n)


def read_structure(fields: Fields) -> Constraint | None:
    """From response_format, or from vLLM's and llama.cpp's fields for the same."""
    structured = fields.part("structured_outputs")
    structured.refuse(_STRUCTURED_UNSUPPORTED)
    given: dict[str, tuple[str, Any]] = {}  # read_constraint's argument and its value, by the request's field
    if (response_format := fields.take("response_format")) not in (None, {"type": "text"}):
        given["response_format"] = "response_format", response_format
    if structured.take("json_object", bool):
        given[structured.path("json_object")] = "response_format", {"type": "json_object"}
    for holder, key in ((fields, "guided_json"), (fields, "json_schema"), (structured, "json")):
        if key in holder:
            schema = _schema(holder.take(key), holder.path(key))
            given[holder.path(key)] = "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}
    for kind in ("regex", "choice"):
        for holder, key in ((fields, f"guided_{kind}"), (structured, kind)):
            if key in holder:
                given[holder.path(key)] = kind, holder.take(key)
    if not given:
        return None
    name, *others = given
    if others:
        raise BadValue(f"{' and '.join(given)} cannot be combined. Give one.", others[0])
    argument, value = given[name]
    try:
        constraint = read_constraint(**{argument: value})
    except BadValue as error:
        raise BadValue(str(error).replace(argument, name, 1), name) from None
    return constraint and constraint._replace(field=name)


def _schema(value: object, name: str) -> object:
    try:
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise BadValue(f"{name} must be a JSON schema: an object, or a string that holds one.", name)
    return schema


def read_usage_options(fields: Fields) -> tuple[bool, bool]:
    """Whether a stream ends with its usage, and whether each chunk has it too."""
    options = fields.part("stream_options")
    options.drop("include_obfuscation")
    at_end, in_each = (options.take(name, bool, False) for name in ("include_usage", "continuous_usage_stats"))
    return at_end, at_end and in_each


class Choices(Answer):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, replies: Sequence[Reply | ChatReply], usage: tuple[bool, bool]) -> None:
        super().__init__(call, replies)
        self._usage_at_end, self._usage_in_each = usage
        kind = self.chunk_object if call.stream else self.whole_object
        self._head = {"id": self.id, "object": kind, "created": self.created, "model": call.model.name}
        self._chunk_start = f'data: {compact(self._head)[:-1]},"choices":[{{"index":'
        self._chunk_end = '}],"usage":null}\n\n' if self._usage_at_end else "}]}\n\n"

    def chunk(self, index: int, member: str, logprobs: str = "null", finish: str | None = None) -> str:
        """`member` is the choice's delta or text, with its name."""
        end, reason = self._chunk_end, f'"{finish}"' if finish else "null"
        if self._usage_in_each:
            prompt, completion = self.prompt_tokens, self.completion_tokens
            counts = f'"prompt_tokens":{prompt},"completion_tokens":{completion},"total_tokens":{prompt + completion}'
            end = f'}}],"usage":{{{counts}}}}}\n\n'
        return f'{self._chunk_start}{index},{member},"logprobs":{logprobs},"finish_reason":{reason}{end}'

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def end(self) -> str:
        if not self._usage_at_end:
            return DONE
        return f"data: {compact(self._head | {'choices': [], 'usage': self.usage()})}\n\n{DONE}"

    def fail(self, error: ApiError) -> str:
        return f"data: {compact(error.body())}\n\n{DONE}"

    def with_choices(self, choices: Sequence[str]) -> str:
        return spliced(self._head, choices=f"[{','.join(choices)}]", usage=compact(self.usage()))
