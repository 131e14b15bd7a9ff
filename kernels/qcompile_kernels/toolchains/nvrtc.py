"""CUDA to a cubin, by NVIDIA's run-time compiler from its wheel. It needs no GPU and no driver."""

import ctypes
import sys
from functools import cache
from pathlib import Path

from qcompile_kernels.source import Binary, Source, ToolchainError


@cache
def _library_path() -> Path:
    # Version 12 comes first: what 13 builds needs a newer driver.
    for major in (12, 13):
        for folder in sys.path:
            for path in Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{major}"):
                return path
    raise ToolchainError("GPU targets need NVRTC, on Linux. Run: pip install nvidia-cuda-nvrtc-cu12==12.9.86")


def version() -> str:
    path = _library_path()
    pattern = "nvidia_cuda_nvrtc_cu12-*.dist-info" if path.suffix == ".12" else "nvidia_cuda_nvrtc-*.dist-info"
    releases = [info.stem.partition("-")[2] for info in path.parents[3].glob(pattern)]
    return releases[0] if releases else f"{path.suffix[1:]} ({path.stat().st_size} bytes)"


def build(source: Source) -> Binary:
    path = _library_path()
    for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))  # NVRTC opens it by name, and the wheel is not on the loader's path
    nvrtc = ctypes.CDLL(str(path))

    def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
        return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))

    def output(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    program = ctypes.c_void_p()
    names, texts = strings([name for name, _ in source.headers]), strings([text for _, text in source.headers])
    name = Path(source.file).with_suffix(".cu").name.encode()
    failed = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.text.encode(), name, len(names), texts, names)
    if failed or nvrtc.nvrtcCompileProgram(program, len(source.options), strings(list(source.options))):
        raise ToolchainError(output("ProgramLog").rstrip(b"\0").decode(errors="replace"))
    return Binary(output("CUBIN"))
