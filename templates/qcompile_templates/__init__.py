"""Kernel sources, and a bundle's text files, for qcompile. Internal: nothing here is a stable interface."""

import hashlib
import re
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


@cache
def fingerprint(*names: str) -> str:
    """A hash of these files, and of all that they include."""
    paths = [_ROOT / name for name in names]
    for path in paths:
        for line in re.findall(r"include .*", path.read_text(encoding="utf-8")):
            included = (path.with_name(name) for name in re.findall(r'"(?:\w+/)?(\w+\.[\w.]+)"', line))
            paths += [each for each in included if each not in paths and each.exists()]
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:12]
