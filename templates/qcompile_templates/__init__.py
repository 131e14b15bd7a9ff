"""Kernel sources for qcompile. Internal: nothing here is a stable interface."""

from functools import cache
from pathlib import Path

import jinja2

_ROOT = Path(__file__).parent


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ROOT),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, **parameters: object) -> str:
    """Fill a template. Pass only numbers and enums: text from a checkpoint must never reach source code."""
    return _environment().get_template(template).render(parameters)


def read(header: str) -> str:
    """Return a file that takes no parameters."""
    return (_ROOT / header).read_text(encoding="utf-8")
