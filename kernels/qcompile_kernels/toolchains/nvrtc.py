"""CUDA to a cubin, by NVIDIA's run-time compiler from its wheel. It needs no GPU and no driver."""

import ctypes
import re
import sys
from functools import cache
from pathlib import Path

from qcompile_kernels.cuda.chips import Chip
from qcompile_kernels.source import Binary, Source, ToolchainError

_FRUGAL = "--ptxas-options=--register-usage-level=0"  # in how it orders instructions
_ALONE = "--ptxas-options=--minnctapersm=1"  # or it may spill for the sake of more resident blocks
# A level of common.cuh's EASE, and more options.
_EASED_TRIES = [(ease, options) for ease in range(5) for options in ((), (_FRUGAL,))]
_OTHER_TRIES = [(0, ()), (0, (_FRUGAL,)), (0, (_ALONE,))]
_DROPPED_VOLTA = 13000
_INSTALL = "Run: pip install nvidia-cuda-nvrtc-cu12==12.9.86"
_FACTS = {
    "registers": r"Used (\d+) registers",
    "spilled_bytes": r"(\d+) bytes spill stores",
    "static_bytes": r"(\d+) bytes smem",
}


@cache
def _library_path() -> Path:
    # Version 12 comes first: what 13 builds needs a newer driver.
    for major in (12, 13):
        for folder in sys.path:
            for path in Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{major}"):
                return path
    raise ToolchainError(f"GPU targets need NVRTC, on Linux. {_INSTALL}")


def version() -> str:
    path = _library_path()
    pattern = "nvidia_cuda_nvrtc_cu12-*.dist-info" if path.suffix == ".12" else "nvidia_cuda_nvrtc-*.dist-info"
    releases = [info.stem.partition("-")[2] for info in path.parents[3].glob(pattern)]
    return releases[0] if releases else f"{path.suffix[1:]} ({path.stat().st_size} bytes)"


@cache
def release() -> int:
    """As CUDA numbers them, such as 12090 for 12.9."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        ctypes.CDLL(str(_library_path())).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except OSError as error:
        raise ToolchainError(f"NVRTC cannot be loaded: {error}. {_INSTALL} --force-reinstall") from None
    return 1000 * major.value + 10 * minor.value


def require(chip: Chip) -> None:
    found = release()
    if found < chip.first_cuda or (found >= _DROPPED_VOLTA and chip.capability < 75):
        age = "old" if found < chip.first_cuda else "new"
        raise ToolchainError(f"NVRTC {found // 1000}.{found % 1000 // 10} is too {age} for {chip.name}. {_INSTALL}")


def build(source: Source) -> Binary:
    """The first try that spills no register, or else the one that spills the fewest."""
    tries = []
    for ease, options in _EASED_TRIES if re.search("EASE|eased_", source.text) else _OTHER_TRIES:
        tries.append(_compile(source, ease, options))
        if not tries[-1].facts["spilled_bytes"]:
            break
    return min(tries, key=lambda binary: binary.facts["spilled_bytes"])


def _compile(source: Source, ease: int, more_options: tuple[str, ...]) -> Binary:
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
    options = [*source.options, f"-DEASE={ease}", "--ptxas-options=-v", *(["--no-cache"] if release() >= 12090 else [])]
    options += more_options
    failed = failed or nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
    if failed:
        raise ToolchainError(log)
    facts = {fact: max(map(int, re.findall(pattern, log)), default=0) for fact, pattern in _FACTS.items()}
    return Binary(output("CUBIN"), facts, output("PTX").rstrip(b"\0"))
