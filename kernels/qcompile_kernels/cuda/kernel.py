"""A CUDA kernel before it is built."""

import hashlib
from dataclasses import dataclass

import qcompile_templates
from qcompile_kernels.source import Source

ARCHITECTURE = "sm_90a"
_HEADERS = ("primitives.cuh", "common.cuh", "hopper.cuh")


@dataclass(frozen=True)
class Unbuilt:
    source: Source
    symbol: str
    threads: int
    shared_bytes: int = 0


def file_name(symbol: str, *content: str) -> str:
    return f"{symbol}_{hashlib.sha256(''.join(content).encode()).hexdigest()[:8]}.cubin"


def from_template(template: str, symbol: str, threads: int, shared_bytes: int = 0, **parameters: object) -> Unbuilt:
    text = qcompile_templates.render(f"cuda/{template}.cu.jinja", threads=threads, **parameters)
    headers = tuple((name, qcompile_templates.read(f"cuda/{name}")) for name in _HEADERS)
    source = Source(file_name(symbol, text), "nvrtc", text, (f"-arch={ARCHITECTURE}", "-std=c++17"), headers)
    return Unbuilt(source, symbol, threads, shared_bytes)


def block_threads(jobs: int, most: int) -> int:
    """The least power of two, from a warp up to `most`, that gives each job a thread."""
    return min(max(1 << (jobs - 1).bit_length(), 32), most)
