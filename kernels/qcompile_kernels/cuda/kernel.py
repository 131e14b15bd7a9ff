"""A CUDA kernel before it is built."""

import hashlib
from dataclasses import dataclass, replace

import qcompile_templates
from qcompile_kernels.cuda.chips import HOPPER, Chip
from qcompile_kernels.source import Source

_HEADERS = ("primitives.cuh", "common.cuh")
_OPTIONAL_HEADERS = ("hopper.cuh", "tile_loads.cuh")


@dataclass(frozen=True)
class Unbuilt:
    source: Source
    symbol: str
    threads: int
    shared_bytes: int = 0

    def on(self, chip: Chip) -> "Unbuilt":
        """The same text, for another card's compiler. Only Hopper has Triton's kernels."""
        if self.source.toolchain == "triton":
            assert chip == HOPPER
            return self
        return replace(self, source=replace(self.source, options=_options(chip)))


def _options(chip: Chip) -> tuple[str, ...]:
    return f"-arch={chip.architecture}", "-std=c++17"


def file_name(symbol: str, *content: str) -> str:
    return f"{symbol}_{hashlib.sha256(''.join(content).encode()).hexdigest()[:8]}.cubin"


def from_template(template: str, symbol: str, threads: int, shared_bytes: int = 0, **parameters: object) -> Unbuilt:
    text = qcompile_templates.render(f"cuda/{template}.cu.jinja", threads=threads, **parameters)
    names = (*_HEADERS, *(name for name in _OPTIONAL_HEADERS if f'#include "{name}"' in text))
    headers = tuple((name, qcompile_templates.read(f"cuda/{name}")) for name in names)
    source = Source(file_name(symbol, text), "nvrtc", text, _options(HOPPER), headers)
    return Unbuilt(source, symbol, threads, shared_bytes)


def block_threads(jobs: int, most: int) -> int:
    """The least power of two, from a warp up to `most`, that gives each job a thread."""
    return min(max(1 << (jobs - 1).bit_length(), 32), most)
