"""A decoder as onnxruntime-genai exports it: a graph, the data that it points to, and genai_config.json."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from qcompile._architectures.rope import DIVISORS
from qcompile._containers import Contents, onnx_decoder, onnx_rope, views
from qcompile._containers.onnx_file import REMEDY, Graph, inside
from qcompile._errors import CompileError
from qcompile._json import Settings, read_json

CONFIG = "genai_config.json"


def family(folder: Path) -> Settings:
    """The part of the config that is known without the graph."""
    model = _settings(folder).section("model")
    return Settings({"model_type": model.text("type")}, model.origin)


def read(folder: Path, chosen: str | None) -> Contents:
    """`chosen` is the graph's file, if the user named one."""
    model = _settings(folder).section("model")
    graph, context = Graph(folder / (chosen or graph_file(folder))), model.integer("context_length")
    names = model.section("decoder").section("inputs").values | model.section("decoder").section("outputs").values
    found = onnx_decoder.follow(graph, Settings(names, model.origin), context)

    frequencies = onnx_rope.frequencies(found.cos, found.sin, found.head_size)
    # Any base would do, since the divisors make up the difference. The true one lets --hf-overrides build on it.
    ratio = frequencies[0] / frequencies[1] if len(frequencies) > 1 else 1
    theta = float(f"{np.exp(np.clip(np.log(ratio) * len(frequencies), 1, 40)):.3g}")
    divisors = theta ** -(np.arange(len(frequencies)) / len(frequencies)) / frequencies
    tensors = found.tensors | {DIVISORS: views.computed(found.cos.name, found.cos.file, divisors.astype(np.float32))}

    config = {
        **family(folder).values,
        "num_hidden_layers": found.layers,
        "num_attention_heads": found.heads,
        "num_key_value_heads": found.kv_heads,
        "head_dim": found.head_size,
        "rms_norm_eps": found.epsilon,
        "rope_theta": theta,
        "max_position_embeddings": min(context, found.cos.shape[0]),
        "tie_word_embeddings": found.tied,
        "bos_token_id": model.values.get("bos_token_id"),
        "eos_token_id": model.values.get("eos_token_id"),
    }
    files = list(graph.files.values())
    return Contents("onnx", files, Settings(config, model.origin), tensors, Settings({}, model.origin))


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
