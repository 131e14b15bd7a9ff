"""From what the user typed to the files of one model."""

import difflib
import os
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from qcompile._containers import gguf_file, onnx, onnx_file
from qcompile._containers.safetensors import ADAPTER, CONFIG, INDEX
from qcompile._containers.tensor import SHARD, File, shard_names
from qcompile._errors import CompileError
from qcompile._json import read_text

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>[\w.-]+))?", re.ASCII)
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".onnx", *PICKLES)
ACCEPTED = "Pass a model folder, a GGUF file, or a Hugging Face id such as org/name."


@dataclass(frozen=True)
class Location:
    name: str
    container: Literal["safetensors", "gguf", "onnx"]
    path: Path  # the folder, or a GGUF file
    chosen: str | None = None  # the safetensors or ONNX file in that folder, if one was named
    hub: dict[str, str] = field(default_factory=dict)  # the repository and its commit
    notes: list[str] = field(default_factory=list)
    listing: list[str] = field(default_factory=list)  # the repository's files
    fetch: Callable[[str], Path] | None = None  # downloads one more of them


def locate(
    model: str | Path, revision: str | None, vet: Callable[[Path], None], borrowing: ExitStack | None = None
) -> Location:
    """`vet` sees a downloaded config.json, and may refuse the model before its weights are fetched.

    With `borrowing`, no weights are downloaded, and the files from a hub last only until it closes.
    """
    typed = os.fspath(model)
    if not typed or "\0" in typed:
        raise CompileError(f"No model was named. {ACCEPTED}")
    path = absolute(typed)
    if os.path.lexists(path):
        if revision is not None:
            raise CompileError(f"--revision is for Hugging Face ids, and {typed} is a local path. Leave it out.")
        return _local(path)
    if not (match := HUB_ID.fullmatch(typed)) or match["repository"].lower().endswith(FILE_SUFFIXES):
        raise CompileError(f"{typed} does not exist.{_suggestion(path)} {ACCEPTED}")
    from qcompile import _hub  # imports huggingface_hub, which is slow

    try:
        fetched = _hub.fetch_model(match["repository"], match["quant"], revision, vet, borrowing)
    except _hub.Unavailable as error:
        raise CompileError(f"{typed} does not exist as a local path.{_suggestion(path)} {error}") from None
    found = _local(fetched.path)
    name = found.name if found.container == "gguf" else match["repository"].partition("/")[2]
    hub = {"repository": match["repository"], "revision": fetched.commit} | (
        {"quant": match["quant"]} if match["quant"] else {}
    )
    return replace(found, name=name, hub=hub, notes=fetched.notes, listing=fetched.listing, fetch=fetched.more)


def locate_tokenizer(given: str | Path, borrowing: ExitStack | None = None) -> Location:
    """The folder or file that --tokenizer names."""
    typed, accepted = os.fspath(given), "Pass a folder, a tokenizer.json or tokenizer.model, or a Hugging Face id."
    if not typed or "\0" in typed:
        raise CompileError(f"--tokenizer names nothing. {accepted}")
    path = absolute(typed)
    if os.path.lexists(path):
        if path.name in (CONFIG, "tokenizer_config.json"):
            path = path.parent
        if not path.is_dir() and not {".json", ".model", ".txt"} & set(path.suffixes):
            raise CompileError(f"--tokenizer {typed} is not a tokenizer's file. {accepted}")
        return Location(path.name, "safetensors", path)
    if not (match := HUB_ID.fullmatch(typed)) or match["quant"] or typed.lower().endswith((*FILE_SUFFIXES, ".model")):
        raise CompileError(f"--tokenizer {typed} does not exist.{_suggestion(path)} {accepted}")
    from qcompile import _hub

    try:
        fetched = _hub.fetch_tokenizer(typed, borrowing)
    except _hub.Unavailable as error:
        raise CompileError(f"--tokenizer {typed} does not exist as a local path.{_suggestion(path)} {error}") from None
    hub = {"repository": typed, "revision": fetched.commit}
    return Location(typed, "safetensors", fetched.path, hub=hub, notes=fetched.notes)


def choose_gguf(names: Collection[str], quant: str | None, where: str, remedy: str) -> str:
    """The first shard of the one model among these files, or of the one that has `quant` in its name."""
    models = sorted({shard_names(name)[0] for name in ggufs(names)})
    matching = models
    if quant:
        # Q4_K must not select Q4_K_M, nor F16 select BF16.
        pattern = rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9]|_[a-z0-9])"
        matching = [name for name in models if re.search(pattern, name, re.IGNORECASE)]
    if len(matching) == 1:
        return matching[0]
    listed = ", ".join((matching or models)[:30]) or "none"
    count = "several GGUF models" if matching else "no GGUF model"
    raise CompileError(f"{where} has {count}{f' for {quant}' if quant else ''}. It has: {listed}. {remedy}")


def ggufs(names: Collection[str]) -> list[str]:
    """Without vision projectors and importance matrices, which are GGUF files too."""
    aside = re.compile(r"(^|/)(\.|imatrix)|mmproj|imatrix\.gguf$", re.IGNORECASE)
    return [name for name in names if name.lower().endswith(".gguf") and not aside.search(name)]


def mmprojs(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if re.fullmatch(r"(.*/)?(?!\.)[^/]*mmproj[^/]*\.gguf", name, re.IGNORECASE))


def has_safetensors(names: Collection[str]) -> bool:
    weights = any(name.endswith(".safetensors") and name != ADAPTER and "/" not in name for name in names)
    return CONFIG in names and (weights or INDEX in names)


def no_model(names: Collection[str], where: str) -> CompileError:
    """Why these files are not a model that we can read."""
    if ADAPTER in names or "adapter_config.json" in names:
        return CompileError(f"{where} is a LoRA adapter. Merge it into its base model, and compile the result.")
    if any(name.endswith(".safetensors") and "/" not in name for name in names):
        return CompileError(f"{where} has no {CONFIG}. Put the model's config and tokenizer beside its weights.")
    if pickles := [name for name in names if name.endswith(PICKLES) and not name.startswith("training_args")]:
        return CompileError(
            f"{where} has its weights only as a pickle ({min(pickles)}), which can run code and is never opened. "
            "Convert it to safetensors, for example with transformers' save_pretrained."
        )
    if any(name.endswith(".onnx") for name in names):
        return CompileError(f"{where} has an ONNX model but no {onnx.CONFIG}. {onnx_file.REMEDY}")
    if towers := mmprojs(names):
        return CompileError(f"{where} has a vision tower ({towers[0]}), but no language model. Download that too.")
    if CONFIG in names:
        return CompileError(f"{where} has a {CONFIG} but no safetensors or GGUF weights. Download every file.")
    return CompileError(f"{where} holds no model: it has no {CONFIG} and no GGUF file. {ACCEPTED}")


def absolute(typed: str) -> Path:
    """Links are not followed: a file in the Hugging Face cache has its siblings only where the link is."""
    return Path(os.path.abspath(os.path.expanduser(typed)))


def _local(path: Path) -> Location:
    if not os.path.exists(path):
        raise CompileError(f"{path} is a link to a file that does not exist. Download the model again.")
    if not path.is_dir():
        file = File(path)
        if path.suffix.lower() == ".gguf" or file.read(0, min(file.size, 4)).tobytes() == gguf_file.MAGIC:
            return _gguf(path)
        if path.suffix == ".onnx" or path.name == onnx.CONFIG:
            return _onnx(path.parent, path.name if path.suffix == ".onnx" else None)
        if path.suffix in PICKLES or path.name == ADAPTER:
            raise no_model([path.name], str(path))
        if path.suffix != ".safetensors" and path.name not in (CONFIG, INDEX):
            raise CompileError(f"{path} is not a GGUF file, a safetensors file or a {CONFIG}. {ACCEPTED}")
    folder = path if path.is_dir() else path.parent
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise CompileError(f"Cannot list {folder}: {error.strerror}. Check its permissions.") from None
    chosen = path.name if path != folder and path.suffix == ".safetensors" else None
    if has_safetensors(names):
        cached = re.fullmatch(r"models--.+?--(.+)", folder.parent.parent.name)  # a snapshot is named by its commit
        return Location(cached[1] if cached else folder.name or "model", "safetensors", folder, chosen)
    if ggufs(names) and not chosen:
        return _gguf(folder / choose_gguf(names, None, str(folder), "Pass the path of the one that you want."))
    if onnx.CONFIG in names and not chosen:
        return _onnx(folder)
    below = [*folder.glob(f"*/{onnx.CONFIG}"), *folder.glob(f"*/*/{onnx.CONFIG}")]
    nested = [found.relative_to(folder).as_posix() for found in below]
    if nested and path == folder:
        export = onnx.choose(nested, None, str(folder), "Pass the folder of the one that you want.")
        return replace(_onnx(folder), path=folder / export, notes=[f"The ONNX model in {export} was used."])
    if folder.name.startswith("models--") and (folder / "refs" / "main").is_file():  # an entry of the hub's cache
        commit = read_text(folder / "refs" / "main").strip()
        if commit.isalnum() and (folder / "snapshots" / commit).is_dir():
            return _local(folder / "snapshots" / commit)
    inner = [*folder.glob(f"*/{CONFIG}"), *folder.glob("*/*.gguf")] if CONFIG not in names and not chosen else []
    raise CompileError(f"{no_model(names, str(folder))}" + (f" Did you mean {min(inner).parent}?" if inner else ""))


def _onnx(folder: Path, chosen: str | None = None) -> Location:
    return Location(folder.name or "model", "onnx", folder, chosen)


def _gguf(path: Path) -> Location:
    shard = SHARD.fullmatch(path.name)
    name = shard["stem"] if shard else path.stem if path.suffix.lower() == ".gguf" else path.name
    return Location(name or "model", "gguf", path)


def _suggestion(path: Path) -> str:
    try:
        close = difflib.get_close_matches(path.name, os.listdir(path.parent), n=1, cutoff=0.8)
    except OSError:
        return ""
    return f" Did you mean {path.with_name(close[0])}?" if close else ""
