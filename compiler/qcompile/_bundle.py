"""The files that let an artifact run where qcompile is not installed."""

import re
from collections.abc import Sequence

from qcompile import _wheel
from qcompile_templates import render
from qrun._artifact import MAIN, MANIFEST, REPORT, SELF_TEST, WHEEL
from qrun._split import WHOLE, Split
from qrun._version import VERSION

REQUIREMENTS = "requirements.txt"
_RENDERED = (MAIN, "Dockerfile", "README.md", REQUIREMENTS)


def files(name: str, targets: Sequence[str], split: Split = WHOLE) -> dict[str, str | bytes]:
    gpu = any(target != "cpu" for target in targets)
    facts = {
        "name": plain_name(name),
        "targets": targets,
        "gpu": gpu,
        "split": split,
        "version": VERSION,
        "python": _wheel.OLDEST_PYTHON,
        "modules": [*_wheel.REQUIREMENTS, *(_wheel.GPU_REQUIREMENTS if gpu else ())],
        "wheel": WHEEL,
        "requirements": REQUIREMENTS,
        "main": MAIN,
        "manifest": MANIFEST,
        "report": REPORT,
        "top_files": sorted({*_RENDERED, MANIFEST, REPORT, SELF_TEST} - {REQUIREMENTS}),
    }
    return {WHEEL: _wheel.to_bytes(), **{file: render(f"bundle/{file}.jinja", **facts) for file in _RENDERED}}


def plain_name(name: str) -> str:
    """A model's name, safe in a path or a heading."""
    return re.sub(r"[^\w.+-]+", "-", name.rpartition("/")[2]).strip(".-")[:100] or "model"
