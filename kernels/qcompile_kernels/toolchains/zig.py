"""C to a shared library, with the clang inside the ziglang wheel."""

import importlib.metadata
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

from qcompile_kernels.source import Binary, Source, ToolchainError

# Nothing is linked in. So a library loads under any C library, and zig need not first build its own stubs and
# compiler runtime, which takes six seconds with a cold cache. `-z defs` makes a stray call a build error.
_OPTIONS = ("-shared", "-fPIC", "-ffreestanding", "-nostdlib", "-fno-stack-protector", "-s", "-Wl,-z,defs")
_MISSING = "The cpu target needs the ziglang package. Install it with `pip install ziglang`."


def version() -> str:
    try:
        return f"ziglang {importlib.metadata.version('ziglang')} {' '.join(_OPTIONS)}"
    except importlib.metadata.PackageNotFoundError:
        raise ToolchainError(_MISSING) from None


def build(source: Source) -> Binary:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise ToolchainError(_MISSING)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, text in (("source.c", source.text), *source.headers):
            (folder / name).write_text(text, encoding="utf-8")
        # The user's include paths and zig settings must not change the code.
        environment = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch, "PATH": os.defpath}
        zig = Path(package.origin).with_name("zig")
        command = [str(zig), "cc", *_OPTIONS, *source.options, "source.c", "-o", "library.so"]
        try:
            result = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        except OSError as error:
            raise ToolchainError(f"Cannot run {zig}: {error.strerror}. Reinstall the ziglang package.") from None
        if result.returncode:
            raise ToolchainError(result.stderr.decode(errors="replace"))
        return Binary((folder / "library.so").read_bytes())
