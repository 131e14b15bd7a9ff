"""Formats: ways to store a matrix in tensors. Every module in this package is one, and defines

SUPPORTED: str                            what it reads, for error messages
METHODS: tuple[str, ...]                  the values of quant_method that it implements
read(module: Module) -> Matrix | None     None if the module is stored some other way
"""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol, cast

from qcompile._containers.tensor import Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile._matrix import Matrix


@dataclass(frozen=True)
class Module:
    """The tensors of one linear layer or embedding, by the last part of their names."""

    name: str
    tensors: Mapping[str, Tensor]
    quantization: Settings
    used: set[str] = field(default_factory=set)

    @property
    def method(self) -> str:
        return self.quantization.text("quant_method", "").lower()

    def take(self, part: str) -> Tensor:
        if part not in self.tensors:
            raise CompileError(f"The tensor {self.name}.{part} is missing. Download every file of the model again.")
        self.used.add(part)
        return self.tensors[part]


class Format(Protocol):
    SUPPORTED: str
    METHODS: tuple[str, ...]

    def read(self, module: Module) -> Matrix | None: ...


@cache
def formats() -> list[Format]:
    names = sorted(found.name for found in pkgutil.iter_modules(__path__))
    return [cast(Format, importlib.import_module(f"{__name__}.{name}")) for name in names]


def check_method(quantization: Settings) -> None:
    method = quantization.text("quant_method", "").lower()
    if method and not any(method in known.METHODS for known in formats()):
        raise unsupported(f"{quantization.origin}: the quantization method {method!r}")


def read(module: Module) -> Matrix:
    for known in formats():
        if matrix := known.read(module):
            return matrix
    if "weight" in module.tensors:
        raise unsupported(f"{module.tensors['weight']} is {module.tensors['weight'].dtype}, which")
    parts = ", ".join(sorted(module.tensors))
    raise unsupported(f"{module.name} is stored as {parts} with quant_method {module.method or 'unset'}, which")


def unsupported(what: str) -> CompileError:
    listed = "; ".join(known.SUPPORTED for known in formats())
    return CompileError(
        f"{what} is not supported. Supported: {listed}. "
        "Use one of those, or the unquantized model with --quantize int8 or int4."
    )
