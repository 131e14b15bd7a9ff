"""Formats: ways to store a matrix in tensors. Every module here without a leading underscore is one, and defines

SUPPORTED: str                            what it reads, for error messages
METHODS: tuple[str, ...]                  the values of quant_method that it implements
read(module: Module) -> Matrix | None     None if the module is stored some other way
check(settings: Settings) -> list[str]    optional: refuse what the settings of its methods rule out, and give notes
"""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Protocol, cast

from qcompile._containers.tensor import Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile._matrix import Matrix

# Tensors that calibration leaves behind and that never enter a weight, by a pattern of their names.
CALIBRATION = {
    r".*\.(input|output|input_global|output_global|activation|act)_(scale|zero_point)|.*\.input_scale_ub": (
        "for quantizing activations, which are kept more precisely instead"
    ),
    r".*\.([qkv]|kv|prob|prob_output)_(scale|zero_point)|.*\.[kv]_proj\.[kv]_bias": (
        "a scale for 8-bit attention or for a cache, which is not used"
    ),
}
# Settings under which the stored weights are right only for inputs that are rotated at run time.
TRANSFORMS = ("transform_config", "rotation", "rotation_config", "hadamard_config", "spinquant_config")


@dataclass(frozen=True)
class Module:
    """The tensors of one linear layer or embedding, by the last part of their names."""

    name: str
    tensors: Mapping[str, Tensor]
    quantization: Settings
    used: set[str] = field(default_factory=set)

    @property
    def method(self) -> str:
        return _method(self.quantization)

    def take(self, part: str) -> Tensor:
        if part not in self.tensors:
            raise CompileError(f"The tensor {self.name}.{part} is missing. Download every file of the model again.")
        self.used.add(part)
        return self.tensors[part]


class Format(Protocol):
    SUPPORTED: str
    METHODS: tuple[str, ...]

    def read(self, module: Module) -> Matrix | None: ...


@lru_cache(maxsize=1)  # every format asks, for every module
def _method(quantization: Settings) -> str:
    return quantization.text("quant_method", "").lower()


@cache
def formats() -> list[Format]:
    """The plain format comes last, since it takes any weight of a float type."""
    names = [found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_")]
    names.sort(key=lambda name: (name == "plain", name))
    return [cast(Format, importlib.import_module(f"{__name__}.{name}")) for name in names]


def check_method(quantization: Settings) -> list[str]:
    """Refuse what the settings alone rule out. The notes say where we compute something other than they describe."""
    method = _method(quantization)
    owners = [known for known in formats() if method in known.METHODS]
    if method and not owners:
        raise unsupported(f"{quantization.origin}: the quantization method {method[:100]!r}")
    for key in TRANSFORMS:
        if (value := quantization.values.get(key)) and value != {"config_groups": {}}:
            raise unsupported(f"{quantization.origin}: a rotation or other transform of the weights ({key})")
    return [note for known in owners if hasattr(known, "check") for note in known.check(quantization)]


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
