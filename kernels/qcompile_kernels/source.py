"""What a toolchain takes and gives."""

from dataclasses import dataclass, field
from typing import Literal


class ToolchainError(Exception):
    """A toolchain is missing, or it failed on a source."""


@dataclass(frozen=True)
class Source:
    """One translation unit. `toolchain` names a module of `qcompile_kernels.toolchains`."""

    file: str  # its name in the artifact, unique in a plan
    toolchain: Literal["zig", "nvrtc", "triton"]
    text: str
    options: tuple[str, ...] = ()
    headers: tuple[tuple[str, str], ...] = ()  # (name, text)


@dataclass(frozen=True)
class Binary:
    image: bytes
    facts: dict[str, int] = field(default_factory=dict)  # what only the toolchain knows, such as shared memory
    ptx: bytes = b""
