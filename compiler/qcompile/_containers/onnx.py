"""A decoder as onnxruntime-genai exports it: a graph, the data that it points to, and genai_config.json."""

import re
from collections.abc import Collection
from pathlib import Path

from qcompile._containers import Contents, onnx_config, onnx_decoder
from qcompile._containers.onnx_file import REMEDY, Graph, inside
from qcompile._errors import CompileError
from qcompile._json import Settings, read_json

CONFIG = "genai_config.json"


def family(folder: Path) -> Settings:
    """The part of the config that is known without the graph."""
    model = _settings(folder).section("model")
    return Settings({"model_type": onnx_config.MODEL_TYPES.get(model.text("type"), model.text("type"))}, model.origin)


def read(folder: Path, chosen: str | None) -> Contents:
    """`chosen` is the graph's file, if the user named one."""
    model = _settings(folder).section("model")
    graph, context = Graph(folder / (chosen or graph_file(folder))), model.integer("context_length")
    decoder = model.section("decoder")
    names = decoder.section("inputs").values | decoder.section("outputs").values
    for_cpu = not decoder.section("session_options").values.get("provider_options")
    found = onnx_decoder.follow(graph, Settings(names, model.origin), for_cpu)

    config, baked = onnx_config.translate(graph, found, family(folder).text("model_type"), context)
    config |= {key: model.values.get(key) for key in ("bos_token_id", "eos_token_id")}
    tensors = found.tensors | baked
    notes, window = [], decoder.section("sliding_window").values.get("window_size")
    if "layer_types" not in config and type(window) is int and 0 < window < context:  # the builder drops Mistral's
        notes.append(
            f"{CONFIG} has a sliding window of {window} tokens, but the graph has none, so none was used. "
            f"""To restore it, pass --hf-overrides '{{"sliding_window": {window}}}'."""
        )
    origin = f"{graph.file.path} and {CONFIG}"
    return Contents("onnx", list(graph.files.values()), Settings(config, origin), tensors, Settings({}, origin), notes)


def exports(names: Collection[str]) -> list[str]:
    """The folders that hold one, each empty or ending in a slash. Repositories often have one for each device."""
    return sorted(name.removesuffix(CONFIG) for name in names if name.rpartition("/")[2] == CONFIG)


def choose(names: Collection[str], word: str | None, where: str, remedy: str) -> str:
    """The only export, or the one with `word` in its path."""
    found = matching = exports(names)
    if word:
        pattern = rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])"
        matching = [folder for folder in found if word.lower() in folder.lower().split("/")]
        matching = matching or [folder for folder in found if re.search(pattern, folder, re.IGNORECASE)]
    if len(matching) == 1 or (not word and "" in found):
        return matching[0]
    listed = ", ".join(folder.rstrip("/") or "its top folder" for folder in (matching or found)[:10])
    count = "several ONNX models" if matching else "no ONNX model"
    raise CompileError(f"{where} has {count}{f' for {word}' if word else ''}. It has: {listed}. {remedy}")


def generation(folder: Path) -> Settings:
    """The sampling defaults, which are spelled as in generation_config.json."""
    return _settings(folder).section("search")


def graph_file(folder: Path) -> str:
    decoder = _settings(folder).section("model").section("decoder")
    if "pipeline" in decoder:
        raise CompileError(f"{decoder.origin}: a decoder in several parts (pipeline) is not supported. {REMEDY}")
    return inside(decoder.text("filename", "model.onnx"), f"{decoder.origin}: the decoder")


def data_files(folder: Path) -> list[str]:
    graph = Path(graph_file(folder))
    return sorted((graph.parent / name).as_posix() for name in Graph(folder / graph).data_files())


def _settings(folder: Path) -> Settings:
    if not (folder / CONFIG).exists():
        raise CompileError(f"{folder} has an ONNX model but no {CONFIG}. {REMEDY}")
    return Settings(read_json(folder / CONFIG), str(folder / CONFIG))
