"""What a chat template can take, found by rendering small chats and looking for their words in the result."""

from functools import cached_property
from typing import Any, Literal

from qrun._options import BadValue
from qrun._text.messages import Message
from qrun._text.template import ChatTemplate

_ARGUMENTS = '{"probe_key":"probe_value"}'
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _SCHEMA}}
_QUESTION = {"role": "user", "content": "probe_question"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_THOUGHT: dict[str, Any] = {"reasoning_content": "probe_thought", "thinking": "probe_thought"}


class Habits:
    """Each is tried when a chat first depends on it."""

    def __init__(self, template: ChatTemplate, source: str) -> None:
        self._template = template
        self._roles: dict[tuple[str, ...], bool] = {}
        self._image_roles: dict[str, bool] = {}
        self.knows_developer = "'developer'" in source or '"developer"' in source

    def takes(self, *roles: str) -> bool:
        """Whether it shows every message of a chat with these roles."""
        if roles not in self._roles:
            messages = [{"role": role, "content": f"probe_{index}"} for index, role in enumerate(roles)]
            text = self._render(messages)
            self._roles[roles] = all(message["content"] in text for message in messages)
        return self._roles[roles]

    def takes_images(self, role: str, marker: str) -> bool:
        """Whether it writes the marker for an image part of the user or of a tool."""
        if role not in self._image_roles:
            parts = [{"type": "image"}, {"type": "text", "text": "probe_caption"}]
            if role == "tool" and self.arguments:
                text = self._calls(result=parts, content=self.empty_content)
            else:
                text = self._render([_QUESTION, _ANSWER, {"role": role, "content": parts}])
            self._image_roles[role] = marker in text and "probe_caption" in text
        return self._image_roles[role]

    @cached_property
    def tools(self) -> Literal["variable", "system"] | None:
        """Where it looks for the list of tools."""
        if "probe_tool" in self._render([_QUESTION], tools=[_TOOL]):
            return "variable"
        system = {"role": "system", "content": "", "tools": "probe_tool"}
        return "system" if "probe_tool" in self._render([system, _QUESTION]) else None

    @cached_property
    def needs_whole_tools(self) -> bool:
        """Whether it fails on a tool without a description or parameters."""
        return not self._render([_QUESTION], tools=[{"type": "function", "function": {"name": "probe_tool"}}])

    @cached_property
    def empty_content(self) -> str | None:
        """For a message that has only calls. DeepSeek's take "" for an answer, and drop the calls or add a turn."""
        for arguments in ({"probe_key": "probe_value"}, _ARGUMENTS):
            empty, none = (self._calls(arguments, content=content) for content in ("", None))
            if "probe_value" in none and ("probe_value" not in empty or len(none) < len(empty)):
                return None
        return ""

    @cached_property
    def arguments(self) -> Literal["string", "mapping", "either"] | None:
        """How it takes a call's arguments, if it shows calls at all."""
        mapping = self._calls({"probe_key": "probe_value"}, content=self.empty_content)
        takes_mapping = "probe_value" in mapping and "{'probe_key': " not in mapping
        if _ARGUMENTS in self._calls(_ARGUMENTS, content=self.empty_content):
            return "either" if takes_mapping else "string"
        return "mapping" if takes_mapping else None

    @cached_property
    def shows_results(self) -> bool:
        if self.arguments:
            return "probe_result" in self._calls(content=self.empty_content)
        return self.takes("user", "assistant", "tool")

    @cached_property
    def needs_short_ids(self) -> bool:
        return bool(self.arguments) and not self._calls(ids=("call_probe_id_0",), content=self.empty_content)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        text = self._calls(ids=("probe0001", "probe0002"), content=self.empty_content)
        return text.count("probe_value") >= 2

    @cached_property
    def takes_content_with_reasoning(self) -> bool:
        """In a message with calls."""
        return bool(self._calls(content="probe_answer", **_THOUGHT)) or not self._calls(content="", **_THOUGHT)

    @cached_property
    def wants_reasoning_as_part(self) -> bool:
        parts = [{"type": "thinking", "thinking": "probe_thought"}, {"type": "text", "text": "probe_answer"}]
        field, part = (
            self._render([_QUESTION, _ANSWER | fields], add_generation_prompt=False)
            for fields in (_THOUGHT, {"content": parts})
        )
        return (
            "probe_thought" not in field and "probe_thought" in part and "'type'" not in part and '"type"' not in part
        )

    def _calls(
        self,
        arguments: object = None,
        ids: tuple[str, ...] = ("probe0001",),
        result: object = "probe_result",
        **fields: Any,
    ) -> str:
        if arguments is None:
            arguments = _ARGUMENTS if self.arguments == "string" else {"probe_key": "probe_value"}
        function = {"name": "probe_tool", "arguments": arguments}
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        results = [{"role": "tool", "tool_call_id": each, "content": result} for each in ids]
        return self._render([_QUESTION, {"role": "assistant", "tool_calls": calls, **fields}, *results], tools=[_TOOL])

    def _render(self, messages: list[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self._template.render(messages, variables)
        except BadValue:
            return ""
