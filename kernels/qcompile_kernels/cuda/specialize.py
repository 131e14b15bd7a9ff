"""A Triton kernel of this package, specialised but not yet built."""

import json
from collections.abc import Mapping
from pathlib import Path

from qcompile_kernels.cuda.kernel import Unbuilt, file_name
from qcompile_kernels.source import Source

POINTERS = {"f16": "*fp16", "bf16": "*bf16"}


def from_triton(
    symbol: str, parameters: Mapping[str, str], constants: Mapping[str, float | None], warps: int, stages: int
) -> Unbuilt:
    """Its file has the symbol's name. Its shared memory, and the parameters that Triton adds, are known once built."""
    settings = {
        "symbol": symbol,
        "capability": 90,
        "parameters": parameters,
        "constants": constants,
        "options": {"num_warps": warps, "num_stages": stages},
    }
    text, options = Path(__file__).with_name(f"{symbol}.py").read_text(encoding="utf-8"), json.dumps(settings)
    return Unbuilt(Source(file_name(symbol, text, options), "triton", text, (options,)), symbol, warps * 32)
