"""A Triton kernel to a cubin, with no GPU. The source's one option is JSON that says how to specialise it."""

import importlib.metadata
import importlib.util
import json
import os
import re
import tempfile
from pathlib import Path

from qcompile_kernels.source import Binary, Source, ToolchainError


def version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        raise ToolchainError("GPU targets need Triton, on Linux. Run: pip install 'triton>=3.6'") from None


def build(source: Source) -> Binary:
    settings = json.loads(source.options[0])
    parameters, constants = settings["parameters"], settings["constants"]
    with tempfile.TemporaryDirectory() as scratch:
        # Line information would put this folder's path into the cubin.
        os.environ.update(TRITON_CACHE_DIR=scratch, TRITON_DISABLE_LINE_INFO="1", TRITON_INTERPRET="0")
        import triton
        from triton.backends.compiler import GPUTarget

        file = Path(scratch) / "kernel.py"
        file.write_text(source.text, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("kernel", file)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)

        # Without a promise of alignment, loads are neither vectorised nor pipelined.
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(parameters.values()) if kind[0] == "*"}
        signature = parameters | dict.fromkeys(constants, "constexpr")
        tree = triton.compiler.ASTSource(getattr(module, settings["symbol"]), signature, constants, aligned)
        kernel = triton.compile(tree, GPUTarget("cuda", settings["capability"], 32), settings["options"])
        if kernel.metadata.global_scratch_size:
            raise ToolchainError("the kernel asks for scratch memory, which a plan does not provide")
        # Triton appends scratch pointers, and how many depends on its version.
        entry = re.search(r"\.entry[^(]*\(([^)]*)\)", kernel.asm["ptx"])
        assert entry
        added = entry[1].count(".param") - len(parameters)
        return Binary(kernel.asm["cubin"], {"shared_bytes": kernel.metadata.shared, "added_parameters": added})
