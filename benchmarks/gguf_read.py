"""How fast one core unpacks each GGUF type, and how large it is once packed for sm90. Prints a Markdown table."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from qcompile import _formats
from qcompile._containers.gguf_file import TYPES
from qcompile._containers.tensor import FLOATS, File, Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile_kernels.cuda.layout import Layout

ROWS, COLUMNS, REPEATS = 1024, 4096, 21


def measure(path: Path, name: str, size: int) -> str | None:
    # Bytes under 0x40 are finite in every position of every type.
    np.random.default_rng(0).integers(0x40, size=size, dtype=np.uint8).tofile(path)
    tensor = Tensor("weight", name, (ROWS, COLUMNS), File(path), 0, size)
    try:
        matrix = _formats.read(_formats.Module("matrix", {"weight": tensor}, Settings({}, "")))
    except CompileError:
        return None
    seconds = []
    for _ in range(REPEATS):
        start = time.thread_time()
        matrix.read(0, ROWS)
        seconds.append(time.thread_time() - start)
    growth, speed = Layout(matrix.encoding).size(ROWS, COLUMNS) / size, ROWS * COLUMNS / statistics.median(seconds)
    return f"| {name} | `{matrix.encoding}` | {growth:.2f} | {speed / 1e9:.1f} |"


def main() -> None:
    print("| Type | Encoding | Size | Billion weights/s |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, weights, size in sorted(TYPES.values()):
            if name not in FLOATS and (row := measure(Path(folder) / name, name, ROWS * COLUMNS // weights * size)):
                print(row)


if __name__ == "__main__":
    main()
