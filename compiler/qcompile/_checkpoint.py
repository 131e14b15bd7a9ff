"""The first two stages: read a checkpoint, and describe it as a graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompile import _architectures, _formats, _quantize
from qcompile._architectures.builder import Builder, Weights
from qcompile._containers import gguf, safetensors
from qcompile._errors import CompileError
from qcompile._graph import Graph
from qcompile._json import Settings, read_json
from qcompile._locate import locate
from qcompile._text import folder as folder_text
from qcompile._text import gguf as gguf_text
from qcompile._weights import StoredWeights
from qcompile_kernels.encoding import Float
from qrun._artifact import TextSettings

__all__ = ["Checkpoint", "Weights", "describe", "load"]

DTYPES: dict[str, Float] = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    graph: Graph
    tokenizer: str  # a tokenizer.json, without truncation or padding
    text: TextSettings
    ignored: dict[str, str]  # why each unused tensor does not matter
    source: dict[str, Any]  # for the manifest: no absolute path and no time
    dtype: Float | None  # what the config declares
    notes: list[str]


def load(model: str | Path, *, revision: str | None = None, quantize: _quantize.Mode | None = None) -> Checkpoint:
    """Open a folder, a file or a Hugging Face id.

    Matrices stay on disk, except that a stored head is compared with the embedding when the config ties them.
    So a NaN among their weights or scales is a CompileError from `Matrix.read`, not from here.
    """
    if quantize is not None and quantize not in _quantize.BITS:
        raise CompileError(f"--quantize {quantize} is not supported. Use int8 or int4.")
    location = locate(model, revision, _vet)
    if location.container == "gguf":
        contents, metadata = gguf.read(location.path, _architectures.find)
    else:
        _vet(location.path / safetensors.CONFIG)
        contents, metadata = safetensors.read(location.path, location.chosen), None

    config, weights = contents.config, StoredWeights(contents)
    graph, graph_notes = _describe(config, weights)
    ignored = weights.account()
    vocabulary = graph.operations[-1].output.width
    text = gguf_text.read(metadata, vocabulary) if metadata else folder_text.read(location.path, config, vocabulary)
    notes = [*location.notes, *contents.notes, *graph_notes, *text.notes]
    if "auto_map" in config:
        notes.append(f"The checkpoint's own Python code was not run: it was compiled as a plain {graph.architecture}.")
    if quantize:
        graph, note = _quantize.quantize(graph, quantize)
        notes.append(note)

    files = {file.path.name: file.size for file in contents.files}
    source = {"name": location.name, **location.hub, "container": contents.container, "files": files}
    declared = str(config.values.get("dtype") or config.values.get("torch_dtype")).removeprefix("torch.")
    return Checkpoint(location.name, graph, text.tokenizer, text.settings, ignored, source, DTYPES.get(declared), notes)


def describe(config: Mapping[str, Any], tensors: Weights) -> Graph:
    """The graph for a config.json's content, over weights from anywhere.

    For weights that are made up as they are read, subclass `Weights` with

        matrix(module, rows, columns) -> Matrix     module is "model.layers.0.mlp.up_proj", "lm_head", ...
        vector(name, length) -> float32 array       name is "model.norm.weight", "....q_proj.bias", ...

    Each is called once for each weight that the config implies.
    """
    return _describe(Settings(config, "The config"), tensors)[0]


def _describe(config: Settings, weights: Weights) -> tuple[Graph, list[str]]:
    architecture = _architectures.find(config)
    model = Builder(config, weights, architecture.CONTEXT)
    architecture.describe(model)
    return Graph(architecture.MODEL_TYPE, tuple(model.operations), model.context), model.notes


def _vet(config_file: Path) -> None:
    """Refuse what the config alone rules out."""
    config = Settings(read_json(config_file), str(config_file))
    _architectures.find(config)
    _formats.check_method(safetensors.quantization(config, config_file.parent))
