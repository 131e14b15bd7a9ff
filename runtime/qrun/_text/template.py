"""Render a checkpoint's chat template as transformers does. It is untrusted, so it runs in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from qrun._options import BadValue


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
        environment.globals |= {"dict": _Dict(), "namespace": _Namespace}
        try:
            self._template = environment.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise BadValue(
                f"The model's chat template is not valid Jinja: {error}. Repair it and compile again.",
                "messages",
            ) from None
        self._variables = {"tools": None, "documents": None, "add_generation_prompt": True, **special_tokens}

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise BadValue(f"The model's chat template refused these messages: {error}", "messages") from None


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_show"), [], [], body).set_lineno(line)

    def _show(self, caller: Callable[[], str]) -> str:
        return caller()


class _Dict:
    """The class itself would lend a template the methods that change other mappings."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


class _Namespace(Namespace):
    """Without names that Python looks up for itself, through which a template could get past the sandbox."""

    def __init__(self, /, *pairs: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


def _to_json(
    value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)
