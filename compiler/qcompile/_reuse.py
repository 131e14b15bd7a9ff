"""Name all that a weights file is packed from, so that an older artifact's can stand in for it."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from pathlib import Path

import qcompile_kernels
from qcompile import _stages_file, _weights_file
from qcompile._checkpoint import Checkpoint
from qcompile._containers import Contents
from qcompile._containers.tensor import File
from qcompile._program import Program, weights_files
from qcompile._threads import in_order, thread_pool
from qrun._artifact import FORMAT, MANIFEST, FileEntry, sealed

_CHUNK = 16 << 20
_PACKING_LIBRARIES = ("gguf", "numpy")


def _code_digest() -> str:
    """A version number would miss an edit, so this is of the sources themselves."""
    digest = hashlib.sha256()
    for root in (Path(__file__).parent, Path(qcompile_kernels.__file__).parent):
        for name in sorted(path.relative_to(root).as_posix() for path in root.rglob("*.py")):
            if "/." not in f"/{name}":
                digest.update(name.encode() + hashlib.sha256((root / name).read_bytes()).digest())
    return digest.hexdigest()


_CODE = _code_digest()  # now, as an upgrade may change the files under a process that has imported them


def recipes(checkpoint: Checkpoint, programs: Sequence[Program]) -> dict[str, str]:
    """A digest for each weights file. Weights that come from no file have none."""
    if checkpoint.contents is None:
        return {}
    libraries = [_version(name) for name in _PACKING_LIBRARIES]
    common = [FORMAT, _CODE, libraries, checkpoint.source["flags"].get("quantize"), _describe(checkpoint.contents)]
    digests = {}
    for name, tensors in weights_files(programs).items():
        ranks = (rank for program in programs for rank in program.ranks if rank.weights_file == name)
        stages = {_sha256(_stages_file.to_bytes(rank.listing)) for rank in ranks}
        own = [name, sorted(stages), _sha256(_weights_file.header(tensors))]
        digests[name] = _sha256(json.dumps([common, own]).encode())
    return digests


def on_offer(output: Path) -> dict[str, FileEntry]:
    """What the manifest at `output` says of its weights files, by recipe. The files themselves may be damaged."""
    try:
        manifest = json.loads((output / MANIFEST).read_bytes())
        if manifest != sealed(manifest):
            return {}
        ranks = (rank for target in manifest["targets"].values() for rank in target.get("ranks", [target]))
        return {rank["recipe"]: manifest["files"][rank["weights"]] for rank in ranks}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def require_unchanged(checkpoint: Checkpoint) -> None:
    """Or the recipe, the weights and the self-test could each be of another version of a file."""
    for file in checkpoint.contents.files if checkpoint.contents else ():
        file.require_unchanged()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:  # a model that needs it will have said so
        return None


def _describe(contents: Contents) -> list[object]:
    """By content, never by path or date."""
    files = sorted(contents.files, key=lambda file: file.path.name)
    chunks = (partial(_chunk_digest, file, start) for file in files for start in range(0, file.size, _CHUNK))
    with thread_pool() as pool:
        data = _sha256("".join(in_order(pool, chunks)).encode())
    places = sorted((name, each.file.path.name, each.start, each.size) for name, each in contents.tensors.items())
    settings = [[each.values, sorted(each.nulls)] for each in (contents.config, contents.quantization)]
    return [[(file.path.name, file.size) for file in files], data, places, json.dumps(settings, sort_keys=True)]


def _chunk_digest(file: File, start: int) -> str:
    return _sha256(file.read(start, min(_CHUNK, file.size - start)).data)


def _sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()
