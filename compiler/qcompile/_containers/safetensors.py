"""A Hugging Face model folder: config.json and one or more safetensors files."""

import json
import math
import re
from collections.abc import Collection
from functools import lru_cache
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any

from qcompile._architectures.wrappers import DRAFTING, OTHER_SENSES
from qcompile._containers import Contents
from qcompile._containers.tensor import MAX_TENSORS, File, Tensor, shard_names
from qcompile._errors import CompileError
from qcompile._json import Settings, read_json, require_few_values

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
USUAL_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
ADAPTER = "adapter_model.safetensors"
# Quantizers that keep their settings beside the config, and the method that each file implies.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
MAX_HEADER_BYTES = 100 << 20
PIECE_BYTES = 16 << 20
ITEM_BYTES = {"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "U16": 2, "I16": 2, "F16": 2}
ITEM_BYTES |= {"BF16": 2, "U32": 4, "I32": 4, "F32": 4, "U64": 8, "I64": 8, "F64": 8}


def read(folder: Path, chosen: str | None = None) -> Contents:
    """`chosen` is a safetensors file that the user named. Its sibling shards come with it."""
    config = Settings(read_json(folder / CONFIG), str(folder / CONFIG))
    present = [path.name for path in folder.iterdir()]
    index = read_index(folder / INDEX) if INDEX in present and (chosen or SINGLE not in present) else {}
    if chosen and chosen not in index.values():
        index, names, notes = {}, shard_names(chosen), list[str]()
    else:
        names, notes = weight_files(present, index, str(folder))
    files = {name: File(folder / name) for name in names}
    headers = {name: _read_header(file) for name, file in files.items()}
    if names == [SINGLE]:
        index |= (apart := extras(folder, present))
        for name in sorted(set(apart.values())):
            try:
                headers[name], files[name] = _read_header(file := File(folder / name)), file
            except CompileError as error:
                notes.append(f"{name} was left out. {error}")
    tensors, ignored = dict[str, Tensor](), dict[str, str]()
    for file_name, header in headers.items():
        for tensor in header:
            if (kept := tensors.setdefault(tensor.name, tensor)) is tensor:
                continue
            if index.get(tensor.name) == file_name:
                tensors[tensor.name], kept, tensor = tensor, tensor, kept
            elif index.get(tensor.name) not in files and not _same(kept, tensor):
                raise CompileError(f"{kept} is also in {file_name}, with other values. Remove the stale file.")
            ignored[str(tensor)] = "a second copy, which the index does not name" if index else "a second, equal copy"
    if absent := [name for name, file_name in index.items() if file_name in files and name not in tensors]:
        notes.append(f"{INDEX} lists {len(absent):,} tensors that no shard holds, such as {absent[0][:200]}.")
    if ADAPTER in present:
        notes.append(f"{ADAPTER} was not applied: merge the adapter into the model first.")
    return Contents("safetensors", list(files.values()), config, tensors, quantization(config, folder), notes, ignored)


def weight_files(present: Collection[str], index: dict[str, str], where: str) -> tuple[list[str], list[str]]:
    """The files to read, and notes. As in transformers, model.safetensors outranks an index, which is then empty."""
    listed = sorted(set(index.values()))
    if not listed:
        names = unindexed(present, where)
        if names == [SINGLE] and any(USUAL_SHARD.fullmatch(name) for name in present):
            return names, [f"{SINGLE} was used, not the shards beside it. To use those, name one as the model."]
        return names, []
    # A converter may copy the index of the model that it read, and then cut its own shards differently.
    sets = {tuple(shard_names(name)) for name in present if USUAL_SHARD.fullmatch(name)}
    if len(sets) == 1 and all(map(USUAL_SHARD.fullmatch, listed)) and not set(listed) & set(present):
        return list(sets.pop()), [f"{INDEX} names none of the shards that are present, so it was not used."]
    return listed, []


def extras(folder: Path, present: Collection[str]) -> dict[str, str]:
    """What the index lists beside model.safetensors: llm-compressor gives a tower and a head files of their own."""
    try:
        index = read_index(folder / INDEX) if {SINGLE, INDEX} <= set(present) else {}
    except CompileError:  # the model itself does not need it
        return {}
    optional = re.compile(f"{OTHER_SENSES}|{DRAFTING}")
    needed = {file for name, file in index.items() if file == SINGLE or not optional.fullmatch(name)}
    usable = set(present) - needed if needed == {SINGLE} else set()
    return {name: file for name, file in index.items() if file in usable}


def unindexed(present: Collection[str], where: str) -> list[str]:
    """The weight files of a folder that has no index."""
    if SINGLE in present:
        return [SINGLE]
    names = [name for name in present if name.endswith(".safetensors") and name != ADAPTER and name[0] != "."]
    names = [name for name in names if not name.startswith("consolidated")] or names  # Mistral's own layout
    sets = sorted({tuple(shard_names(name)) for name in names})
    if len(sets) > 1:
        listed = ", ".join(names[0] for names in sets[:8])
        raise CompileError(f"{where} has several sets of weights and no index: {listed}. Name the file that you want.")
    if not sets:
        raise CompileError(f"{where} has no safetensors weights. Download every file of the model.")
    return list(sets[0])


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file."""
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
        raise CompileError(f"{path} has no valid weight_map. Download the file again.")
    for name in set(places.values()):
        if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
            raise CompileError(f"{path} points outside its folder, to {name!r}. Keep the shards beside the index.")
    return places


def quantization(config: Settings, folder: Path) -> Settings:
    """The quantizer's settings. A side file supplies what the config leaves out."""
    places = config.section("quantization_config"), config.section("text_config").section("quantization_config")
    stated = next((place for place in (*places, config.section("compression_config")) if place.values), places[0])
    if "quant_method" not in stated and "quantization" in config:
        return Settings(config.section("quantization").values | {"quant_method": "mlx"}, config.origin)
    for name, method in SIDE_FILES.items():
        if side := Settings(read_json(folder / name, optional=True), str(folder / name)).values:
            layout = stated.values.get("checkpoint_format")
            if layout and side.get("checkpoint_format", layout) != layout:
                raise CompileError(f"{folder / name} and {CONFIG} differ on checkpoint_format. Correct the wrong one.")
            origin = config.origin if stated.values else str(folder / name)
            return Settings({"quant_method": method} | side | stated.values, origin)
    return stated


def _same(first: Tensor, second: Tensor) -> bool:
    if (first.dtype, first.shape, first.size) != (second.dtype, second.shape, second.size):
        return False
    if first.file.fetch or second.file.fetch:  # a dry run leaves this to the build
        return True
    for at in range(0, first.size, PIECE_BYTES):
        ours, theirs = (each.file.read(each.start + at, min(PIECE_BYTES, each.size - at)) for each in (first, second))
        if (ours != theirs).any():
            return False
    return True


def _read_header(file: File) -> list[Tensor]:
    lead = file.read(0, 9).tobytes()
    size = int.from_bytes(lead[:8], "little")
    if lead[8:] != b"{" or size > MAX_HEADER_BYTES:
        raise file.damaged(f"it does not start with a safetensors header of at most {MAX_HEADER_BYTES >> 20} MB")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        for name, entry in pairs if len(entries) < len(pairs) else ():
            if entries[name] != entry:
                raise file.damaged(f"its header has two different entries for {name[:200]}")
        return entries

    try:
        text = file.read(8, size).tobytes().decode()
        require_few_values(text, file.path)
        header = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        raise file.damaged("its header is not valid JSON") from None
    if len(header) > MAX_TENSORS:
        raise file.damaged(f"it claims {len(header):,} tensors, and the limit is {MAX_TENSORS:,}")
    tensors = [_tensor(file, 8 + size, name, entry) for name, entry in header.items() if name != "__metadata__"]
    end = 0
    for tensor in sorted(tensors, key=attrgetter("start", "size")):
        if tensor.start < end:
            raise file.damaged(f"{tensor.name} overlaps another tensor")
        end = tensor.start + tensor.size
    file.require(end)
    return tensors


def _tensor(file: File, data_start: int, name: str, entry: Any) -> Tensor:
    try:
        (start, stop), listed = entry["data_offsets"], entry["shape"]
        valid = type(start) is type(stop) is int and 0 <= start <= stop < 1 << 62
        layout = _layout(entry["dtype"], *listed) if valid and type(listed) is list and len(listed) <= 8 else None
    except (KeyError, TypeError, ValueError):
        layout = None
    if layout is None:
        raise file.damaged(f"the header's entry for {name[:200]} is not valid")
    dtype, shape, size = layout
    if size is not None and size != stop - start:
        raise file.damaged(f"{name} is {dtype} {listed}, but takes {stop - start:,} bytes")
    return Tensor(name, dtype, shape, file, data_start + start, stop - start)


@lru_cache(maxsize=256, typed=True)  # 300,000 tensors have a few dozen of these between them
def _layout(dtype: Any, *shape: Any) -> tuple[str, tuple[int, ...], int | None] | None:
    """A valid type and shape, with their bytes if the type is known."""
    if type(dtype) is not str or not all(type(side) is int and 0 <= side < 1 << 40 for side in shape):
        return None
    return dtype, shape, math.prod(shape) * ITEM_BYTES[dtype] if dtype in ITEM_BYTES else None
