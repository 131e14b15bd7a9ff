"""`qrun MODEL`: compile a checkpoint into a cache. The compiler runs as a program and is never imported."""

import fcntl
import hashlib
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from qrun._artifact import Artifact
from qrun._devices import gpu_index
from qrun._errors import RunError

_PACKAGES = ("qcompile", "qcompile_kernels", "qcompile_templates", "qrun")
# All that a folder's model may come from. The last two are for an entry of the Hugging Face cache.
_CHECKPOINT_FILES = ("*", "*/*.jinja", "*/*.onnx*", "*/model*.safetensors", "refs/main", "snapshots/*/*")
_PYTHON = (sys.executable, "-P")  # -P: a checkpoint in the working directory cannot stand in for a module
_LIST_GPUS = "from qrun._devices.cuda_driver import capabilities; print(*capabilities())"

log = logging.getLogger("qrun")


def compile_into_cache(model: Path | str, device: str | None) -> Path:
    """`model` is a local path, or a Hugging Face id. Each model and target has one entry, rebuilt when stale."""
    if find_spec("qcompile") is None:
        raise RunError(f"{model} is not an artifact, and qcompile is not installed. Run `qcompile {model}` elsewhere.")
    source = str(model.absolute()) if isinstance(model, Path) else model
    flags, hardware = _target(device)
    label = re.sub(r"[^\w.-]+", "_", Path(source).name)[:60]
    entry = _cache_folder() / f"{label}-{_digest([source, hardware])[:12]}"
    entry.mkdir(parents=True, exist_ok=True)
    artifact, stamp_file = entry / "artifact", entry / "stamp.json"
    with (entry / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        version = _digest(_stats(_checkpoint_files(model))) if isinstance(model, Path) else _hub_commit(model)
        stamp = {"compiler": _digest(_stats(_compiler_files())), "checkpoint": version}
        if _is_current(artifact, stamp_file, stamp):
            return artifact
        log.info(f"Compiling {model} into {artifact}")
        stamp_file.unlink(missing_ok=True)
        _compile([source, *flags, "--output", str(artifact)])
        stamp_file.write_text(json.dumps(stamp))
    return artifact


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qcompile"
    return Path(os.environ.get("QCOMPILE_CACHE") or usual).absolute() / "artifacts"


def _target(device: str | None) -> tuple[list[str], str]:
    """The compiler's flags, and a name for the hardware that it will build for."""
    if device == "cpu":
        return ["--target", "cpu"], "cpu"
    index = gpu_index(device) or 0
    # In another process: once this one has started the driver, the engine that it forks could not.
    gpus = subprocess.run([*_PYTHON, "-c", _LIST_GPUS], capture_output=True, text=True).stdout.split()
    if device is None:
        return [], " ".join(gpus) or "cpu"
    if index >= len(gpus):
        raise RunError(f"There is no GPU {device}: {len(gpus)} found. Check nvidia-smi, or use --device cpu.")
    from qrun._devices.cuda_match import target_for

    target, ptx = target_for(int(gpus[index]))
    if target == "cpu":
        raise RunError(f"{device} is sm{gpus[index]}, which is older than any target. Use --device cpu.")
    return ["--target", target, *["--ptx"] * ptx], f"sm{gpus[index]}"


def _is_current(artifact: Path, stamp_file: Path, stamp: dict[str, str | None]) -> bool:
    try:
        Artifact(artifact)
        built = json.loads(stamp_file.read_bytes())
    except (RunError, OSError, ValueError):
        return False
    if stamp["checkpoint"] is None and built["compiler"] == stamp["compiler"]:
        log.warning("The Hugging Face hub did not say whether the model has changed. Using the last build.")
        return True
    return bool(built == stamp)


def _compile(arguments: list[str]) -> None:
    with subprocess.Popen([*_PYTHON, "-m", "qcompile", *arguments], stdin=subprocess.DEVNULL, stdout=2) as compiler:
        try:
            status = compiler.wait()
        except BaseException as stop:
            with suppress(subprocess.TimeoutExpired):  # a terminal's Ctrl-C reaches it too; let it clear up
                compiler.wait(2 if isinstance(stop, KeyboardInterrupt) else 0)
            compiler.terminate()
            compiler.wait()
            raise
    if status:
        raise RunError("The model did not compile." if status > 0 else f"Signal {-status} ended the compiler.")


def _checkpoint_files(model: Path) -> Iterator[Path]:
    if model.is_dir():
        files = (file for pattern in _CHECKPOINT_FILES for file in model.glob(pattern))
        return (file for file in files if not file.name.startswith("."))
    if not _is_gguf(model):  # only GGUF holds its own config and tokenizer
        return _checkpoint_files(model.parent)
    split = re.fullmatch(r"(.*)-\d+-of-\d+\.\w+", model.name)
    parts = [file for file in model.parent.iterdir() if file.name.startswith(split[1])] if split else [model]
    return iter({*parts, *model.parent.glob("*[mM][mM][pP][rR][oO][jJ]*")})


def _is_gguf(model: Path) -> bool:
    if not model.is_file():
        return False
    with model.open("rb") as file:
        return file.read(4) == b"GGUF"


def _compiler_files() -> Iterator[Path]:
    for spec in filter(None, map(find_spec, _PACKAGES)):
        for folder in spec.submodule_search_locations or ():
            yield from (file for file in Path(folder).rglob("*") if "__pycache__" not in file.parts)


def _stats(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """ctime catches a file that was replaced by one of the same size and date."""
    found = ((str(file.resolve()), file.stat()) for file in files if file.is_file())
    return sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found)


def _hub_commit(model: str) -> str | None:
    try:
        from huggingface_hub import HfApi

        return HfApi().model_info(model.partition(":")[0], timeout=10).sha
    except Exception:  # offline, or a fault that the compiler will explain
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
