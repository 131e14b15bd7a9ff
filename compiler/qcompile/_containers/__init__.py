"""Containers: files of named tensors. Each gives lazy tensors under Hugging Face names, and a config to match."""

from dataclasses import dataclass, field

from qcompile._containers.tensor import File, Tensor
from qcompile._json import Settings


@dataclass(frozen=True)
class Contents:
    container: str
    files: list[File]
    config: Settings  # in the spelling of config.json
    tensors: dict[str, Tensor]
    quantization: Settings  # empty, or a quantization_config that has a quant_method
    notes: list[str] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)  # stored tensors that `tensors` leaves out, and why
    wrapper: Settings | None = None  # for a tower in a file of its own: what a multimodal config would say of it
