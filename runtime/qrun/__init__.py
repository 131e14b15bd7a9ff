"""Run the artifacts that qcompile writes."""

from qrun._engine import Engine, load
from qrun._errors import RunError

__all__ = ["Engine", "RunError", "load"]
