"""Build CUDA sources against the host's headers."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
FAULTS = {1: "deadlocked", 2: "overran its shared memory", 3: "never waited for the previous kernel"}


class HostLibrary:
    def __init__(self, sources, folder):
        """One translation unit for all: starting the compiler costs more than a kernel does."""
        lines = ['#include "hopper.cuh"', '#include "common.cuh"']
        (folder / "hopper.cuh").write_text((HERE / "hopper.cuh").read_text())
        for source in sources:
            name, symbol = (
                Path(source.file).stem,
                re.search(r"(\w+)\([^()]*\) \{", source.text.split("__global__")[1])[1],
            )
            lines += [f"namespace in_{name} {{", "using ::exchange;", source.text.replace('extern "C" ', ""), "}"]
            lines += [f'extern "C" void {name}(void** p) {{ call(in_{name}::{symbol}, p); }}']
            for header, text in source.headers:
                (folder / header).write_text((HERE / header).read_text() if (HERE / header).exists() else text)
        (folder / "kernels.cpp").write_text(re.sub(r"#pragma unroll.*", "", "\n".join(lines)))
        # This process has the C library loaded already, so zig need not build its stubs.
        zig = [sys.executable, "-m", "ziglang", "cc", "-O2", "-g0", "-fPIC", "-fno-strict-aliasing", "-nostdlib", "-w"]
        # zig takes -O1 for -O2, which is slow to build. Unoptimised code misses misaligned vectors and some overruns.
        effort = ["-Xclang", "-O1", "-fno-vectorize", "-fno-slp-vectorize", "-fno-unroll-loops"]
        checks = ["-fsanitize=alignment,bounds,shift-exponent", "-fsanitize-trap=all"]
        language = ["-std=c++20", "-fno-exceptions", "-fno-rtti", "-ffp-contract=off"]
        subprocess.run([*zig, *effort, *language, *checks, "-c", "kernels.cpp", "-o", "k.o"], cwd=folder, check=True)
        subprocess.run([*zig, "-shared", HERE / "threads.c", "k.o", "-o", "k.so"], cwd=folder, check=True)
        self._library = ctypes.CDLL(str(folder / "k.so"))

    def launch(self, file, parameters, grid, threads, shared_bytes):
        entry = getattr(self._library, Path(file).stem)
        fault = self._library.run_grid(entry, ctypes.c_void_p(parameters), *grid, threads, shared_bytes)
        assert not fault, f"{file} {FAULTS[fault]}"
