"""Architectures. A module here that defines these is found by itself:

MODEL_TYPE: str                     the config's model_type
CLASS: str                          the entry in the config's architectures
DEFAULTS: dict[str, Any]            that class's defaults. They also name the options that only some families take
describe(model: Builder) -> None    adds the operations
"""

import importlib
import pkgutil
from functools import cache
from typing import Any, Protocol, cast

from qcompile._architectures.builder import Builder
from qcompile._errors import CompileError
from qcompile._json import Settings


class Architecture(Protocol):
    MODEL_TYPE: str
    CLASS: str
    DEFAULTS: dict[str, Any]

    def describe(self, model: Builder) -> None: ...


@cache
def architectures() -> list[Architecture]:
    names = sorted(found.name for found in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return [cast(Architecture, module) for module in modules if hasattr(module, "MODEL_TYPE")]


def find(config: Settings) -> Architecture:
    """Where the config gives both a model type and classes, both must fit."""
    model_type, classes = config.text("model_type", ""), config.items("architectures", str, [])
    plain = [name.removeprefix("FSDP").lower() for name in classes]  # sharded training renames the class
    # A language model that was saved out of its wrapper may keep the wrapper's class, or have a type of its own.
    plain = [name.replace("forconditionalgeneration", "forcausallm") for name in plain]
    for known in architectures():
        # transformers changes a Mistral's type to ministral as it reads the config, and leaves the class.
        alike = [other for other in architectures() if other.describe is known.describe] if model_type else [known]
        type_fits = model_type.removesuffix("_text") == known.MODEL_TYPE
        class_fits = any(other.CLASS.lower() in plain for other in alike)
        if (type_fits and (class_fits or not classes)) or (class_fits and not model_type):
            return known
    listed = ", ".join(known.MODEL_TYPE for known in architectures()) + ", each with its ForCausalLM class"
    if not model_type and not classes:
        raise CompileError(f"{config.origin} has no model_type or architectures. Use a model of these types: {listed}.")
    named = f"{model_type} ({', '.join(classes)})" if model_type and classes else model_type or ", ".join(classes)
    raise CompileError(f"{config.origin}: the architecture {named[:200]} is not supported. Use one of: {listed}.")
