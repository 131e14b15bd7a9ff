"""Find the mmproj file that holds a GGUF model's vision tower: the one that --mmproj names, or one beside the model."""

import os
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from qcompile._architectures.builder import advising
from qcompile._architectures.wrappers import WITHOUT_TOWER
from qcompile._containers import Contents, gguf_tower
from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile._locate import Location, absolute, ggufs, mmprojs

# The words of a file's name that do not tell which model it is of.
_TYPE = r"ud|i1|b?fp?(16|32)|[it]?q\d(_[a-z0-9]+)*|(mx|nv)fp4(_moe)?"
_GENERIC = re.compile(rf"-\d{{5}}-of-\d{{5}}|(?<![a-z0-9])(mmproj|model|gguf|{_TYPE})(?![a-z0-9])")
_PRECISIONS = (r"(?<!b)fp?16", r"bf16", r"fp?32", r"q8", r"")  # the best first


def given(contents: Contents, metadata: Settings | None, location: Location, typed: str) -> tuple[Contents, str]:
    """The model with its tower, and what the manifest may record of `typed`."""
    if metadata is None:
        raise CompileError(f"--mmproj is for a GGUF model, and {location.name} is not one. Leave it out.")
    if not gguf_tower.has_tower(metadata):
        raise CompileError(
            f"--mmproj: the vision tower of a {metadata.text('general.architecture')} model is not supported, only "
            "those of Gemma 3, Qwen3.5 and Qwen3.6. Leave it out."
        )
    if not typed or "\0" in typed:
        raise CompileError("--mmproj names nothing. Pass the model's mmproj file.")
    path, recorded = absolute(typed), ""
    if not os.path.lexists(path):
        if not (location.fetch and typed in location.listing):
            listed = " or ".join(mmprojs(location.listing)[:8])
            raise CompileError(f"--mmproj {typed} does not exist. Pass {listed or 'the path of an mmproj file'}.")
        path, recorded = location.fetch(typed), typed
    try:
        return gguf_tower.joined(contents, metadata, path), recorded
    except gguf_tower.Mismatch as mismatch:
        raise CompileError(
            f"--mmproj {typed} is not the vision tower of {location.name}: {mismatch}. "
            "Use the mmproj file that was converted from the same model."
        ) from None


def beside(contents: Contents, metadata: Settings, location: Location) -> Contents:
    """The model with its tower if there is no doubt which that is, and a note either way."""
    if not gguf_tower.has_tower(metadata):
        return contents
    folder = _folder(location.path)
    names = location.listing if location.fetch else _listing(folder, location.path.parent)
    if not (towers := mmprojs(names)):
        return contents
    if chosen := _choose(location.path.name, names, published=bool(location.fetch)):
        try:
            with advising(WITHOUT_TOWER):
                path = location.fetch(chosen) if location.fetch else folder / chosen
                contents = gguf_tower.joined(contents, metadata, path)
            note = f"The vision tower is that of {chosen}. --mmproj names another, and --text-only leaves it out."
        except gguf_tower.Mismatch as mismatch:
            note = f"The model takes text alone: {chosen} was not used, as {mismatch}."
    else:
        note = f"The model takes text alone: {towers[0]} may be another model's. If it is not, pass it as --mmproj."
    return replace(contents, notes=[*contents.notes, note])


def _choose(model: str, names: Collection[str], published: bool) -> str | None:
    """Equal widths prove nothing, so a tower must bear the model's name, or else have no other model to belong to."""
    own, alone = _identity(model), len({_identity(name) for name in ggufs(names)}) <= 1
    towers = {name: _identity(name) for name in mmprojs(names)}
    fitting = [name for name, identity in towers.items() if identity and identity in own]
    if not fitting and alone:
        one_repository = published and len(set(towers.values())) == 1
        fitting = [name for name, identity in towers.items() if not identity or one_repository]
    return min(fitting, key=lambda name: (-len(towers[name]), _precision(name), name), default=None)


def _identity(name: str) -> str:
    return re.sub(r"[\W_]", "", _GENERIC.sub("", PurePosixPath(name).name.lower()))


def _precision(name: str) -> int:
    return next(rank for rank, pattern in enumerate(_PRECISIONS) if re.search(pattern, name.lower()))


def _folder(model: Path) -> Path:
    """A large model's shards are often in a folder that is named after their type, below the tower."""
    return model.parent.parent if re.fullmatch(rf"(ud-)?({_TYPE})", model.parent.name.lower()) else model.parent


def _listing(folder: Path, own: Path) -> list[str]:
    return sorted({path.relative_to(folder).as_posix() for each in (folder, own) for path in each.glob("*")})
