"""Tell an artifact from a model that has to be compiled first."""

import os
import re
from pathlib import Path

from qrun._artifact import MANIFEST

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")
_CHECKPOINT_FILES = ("config.json", "*.gguf", "*.safetensors", "*.onnx", "snapshots/*/*")


def is_model(given: str) -> bool:
    path = Path(os.path.expanduser(given))
    if path.name in (MANIFEST, "weights") and all((path.parent / part).exists() for part in (MANIFEST, "targets")):
        return False  # a part of an artifact
    if path.is_dir():
        is_artifact = (path / "targets").is_dir() or ((path / MANIFEST).exists() and (path / "text").is_dir())
        return not is_artifact and any(any(path.glob(pattern)) for pattern in _CHECKPOINT_FILES)
    # "artifacts/typo" is a mistake in a path, not a repository
    return path.exists() or (bool(_HUB_ID.fullmatch(given)) and not Path(path.parts[0]).exists())


def locate(given: str, device: str | None) -> Path:
    """The artifact to open. What is neither kind is returned as it is, for Artifact to say what is wrong."""
    path = Path(os.path.expanduser(given))
    if not is_model(given):
        return path

    from qrun._compiled import compile_into_cache

    return compile_into_cache(path if path.exists() else given, device)
