"""The first two stages: read a checkpoint, and describe it as a graph."""

import gc
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from qcompile import _architectures, _formats, _mmproj, _overrides, _quantize
from qcompile._architectures import processor, towers, wrappers
from qcompile._architectures.builder import Builder, Weights
from qcompile._containers import Contents, gguf, onnx, safetensors
from qcompile._errors import CompileError
from qcompile._graph import Graph
from qcompile._json import Settings, read_json
from qcompile._locate import Location, locate, locate_tokenizer
from qcompile._overrides import Overrides
from qcompile._text import Text, templates
from qcompile._text import folder as folder_text
from qcompile._text import gguf as gguf_text
from qcompile._weights import Stored, StoredWeights
from qcompile_kernels.encoding import Float
from qrun._artifact import TextSettings

__all__ = ["Checkpoint", "Weights", "collector_paused", "describe", "load"]

DTYPES: dict[str, Float] = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}
_Reading = tuple[Settings, StoredWeights, dict[str, str], Graph, Text, list[str]]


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
    stored: dict[str, Stored] = field(default_factory=dict)  # how the checkpoint holds each matrix, by its name
    contents: Contents | None = None  # what the matrices are read from, with any overrides


@contextmanager
def collector_paused() -> Iterator[None]:
    """Describing 300,000 tensors makes millions of lasting objects, which the collector would scan many times."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@collector_paused()
def load(
    model: str | Path,
    *,
    revision: str | None = None,
    quantize: _quantize.Mode | None = None,
    tokenizer: str | Path | None = None,
    chat_template: str | Path | None = None,
    hf_overrides: str | Overrides | None = None,
    text_only: bool = False,
    mmproj: str | Path | None = None,
    dry_run: bool = False,
) -> Checkpoint:
    """Open a folder, a file or a Hugging Face id. After a `dry_run`, only the graph's shapes mean anything.

    Matrices stay on disk, except that a stored head is compared with the embedding when the config ties them.
    So a NaN among their weights or scales is a CompileError from `Matrix.read`, not from here.
    """
    overrides = _overrides.parse(hf_overrides)
    template = None if chat_template is None else templates.given(chat_template)
    if tokenizer is not None and os.fspath(tokenizer) == os.fspath(model):
        tokenizer = None
    with ExitStack() as stack:
        borrowing = stack if dry_run else None
        other = None if tokenizer is None else locate_tokenizer(tokenizer, borrowing)  # before a long download
        location = locate(model, revision, partial(_vet, overrides), borrowing)
        stated, metadata = _open(location, overrides)
        recorded = None
        if mmproj is not None:
            stated, recorded = _mmproj.given(stated, metadata, location, os.fspath(mmproj))
        elif metadata and not text_only:
            stated = _mmproj.beside(stated, metadata, location)
        wrapper = stated.wrapper or _wrapper(stated.config)

        def interpret(changes: Overrides, quick: bool) -> _Reading:
            contents = _overrides.apply(stated, changes)
            weights = StoredWeights(contents, quick)
            built, graph = _describe(contents.config, weights)
            vocabulary = graph.operations[-1].output.width
            if metadata and not other:
                text = gguf_text.read(metadata, vocabulary, template)
            else:
                companions = gguf_text.companions(metadata) if metadata else folder_text.companions(location.path)
                if location.container == "onnx":
                    companions = replace(companions, generation=onnx.generation(location.path))
                text = folder_text.read((other or location).path, companions, contents.config, vocabulary, template)
            if wrapper and text_only:
                built.notes.append(towers.text_alone(graph, "of --text-only"))
            elif wrapper:
                graph = towers.attach(built, graph, wrapper, partial(_processor, stated, location), text.markers)
            return contents.config, weights, weights.account(), graph, text, built.notes

        config, weights, ignored, graph, text, graph_notes = interpret(overrides, dry_run)
        if mmproj is not None and not graph.tower:
            raise CompileError(f"--mmproj cannot be used. {graph_notes[-1]} Leave it out.")
        _overrides.require_effect(overrides, stated.config, partial(interpret, quick=True))

    notes = [*location.notes, *(other.notes if other else []), *stated.notes, *graph_notes, *text.notes]
    notes += weights.notes
    notes += _remarks(config, graph, text)
    if quantize:
        graph, note = _quantize.quantize(graph, quantize)
        notes.append(note)

    files = {file.path.name: file.size for file in stated.files}
    source = {"name": location.name, **location.hub, "container": stated.container, "files": files}
    # For building it again. A flag whose value is a local path, or is long, is recorded as empty.
    flags: dict[str, object] = {"quantize": quantize, "hf_overrides": json.dumps(overrides) if overrides else None}
    flags |= {"tokenizer": other.hub.get("repository", "") if other else None, "chat_template": template and ""}
    flags |= {"text_only": text_only or None, "mmproj": recorded}
    source["flags"] = {name: value for name, value in flags.items() if value is not None}
    dtype = DTYPES.get(str(config.values.get("dtype") or config.values.get("torch_dtype")).removeprefix("torch."))
    contents = _overrides.apply(stated, overrides)
    return Checkpoint(
        location.name, graph, text.tokenizer, text.settings, ignored, source, dtype, notes, weights.stored, contents
    )


def describe(config: Mapping[str, Any], tensors: Weights, markers: Mapping[str, int] | None = None) -> Graph:
    """The graph for a config.json's content, over weights from anywhere.

    For weights that are made up as they are read, subclass `Weights` with

        matrix(module, rows, columns) -> Matrix     module is "model.layers.0.mlp.up_proj", "lm_head", ...
        vector(name, length) -> float32 array       name is "model.norm.weight", "....q_proj.bias", ...

    Each is called once for each weight that the config implies. With `markers`, the ids of the tokenizer's added
    tokens by their text, a vision tower is described too, with its family's usual processor.
    """
    stated = Settings(config, "The config")
    built, graph = _describe(wrappers.unwrap(stated), tensors)
    if markers is None or not _wrapper(stated):
        return graph
    return towers.attach(built, graph, stated, lambda: Settings({}, stated.origin), markers)


def _describe(config: Settings, weights: Weights) -> tuple[Builder, Graph]:
    architecture = _architectures.find(config)
    model = Builder(config, architecture.DEFAULTS, weights)
    architecture.describe(model)
    return model, model.graph(architecture.MODEL_TYPE)


def _wrapper(config: Settings) -> Settings | None:
    return None if wrappers.unwrap(config) is config else config


def _processor(contents: Contents, location: Location) -> Settings:
    return contents.wrapper.section(processor.NESTED) if contents.wrapper else processor.read(location.path)


def _open(location: Location, overrides: Overrides) -> tuple[Contents, Settings | None]:
    """The container's contents, and its metadata if that holds the tokenizer."""
    if location.container == "gguf":
        return gguf.read(location.path, lambda config: _architectures.find(_overrides.config(config, overrides)))
    if location.container == "onnx":
        _vet(overrides, location.path / onnx.CONFIG)
        return onnx.read(location.path, location.chosen), None
    _vet(overrides, location.path / safetensors.CONFIG)
    return safetensors.read(location.path, location.chosen), None


def _vet(overrides: Overrides, config_file: Path) -> None:
    """Refuse what the config alone rules out."""
    if config_file.name == onnx.CONFIG:
        _architectures.find(_overrides.config(onnx.family(config_file.parent), overrides))
        return
    config = Settings(read_json(config_file), str(config_file))
    quantization = safetensors.quantization(config, config_file.parent)
    changed = _overrides.apply(Contents("safetensors", [], config, {}, quantization), overrides)
    _architectures.find(changed.config)
    _formats.check_method(changed.quantization)


def _remarks(config: Settings, graph: Graph, text: Text) -> list[str]:
    notes = []
    if "auto_map" in config:
        notes.append(f"The checkpoint's own Python code was not run: it was compiled as a plain {graph.architecture}.")
    if problem := templates.fault(text.settings.chat_templates.get("default", "")):
        notes.append(f"The chat template is not valid Jinja ({problem}), so chats will fail. Pass --chat-template.")
    return notes
