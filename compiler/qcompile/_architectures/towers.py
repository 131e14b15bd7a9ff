"""Add a multimodal checkpoint's vision tower to the graph of its language model, or say why it takes text alone."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from qcompile._architectures import gemma_vision, qwen_vision, rope, wrappers
from qcompile._architectures.builder import Builder, advising
from qcompile._architectures.vision import Images, Unimplemented
from qcompile._graph import Attention, Graph, Operation, Rope, Tower
from qcompile._json import Settings
from qrun._vision.settings import VisionSettings

# By the wrapper's model_type, which is also that of its language model.
FAMILIES = {"gemma3": gemma_vision, "qwen3_5": qwen_vision, "qwen3_5_moe": qwen_vision}
SECTION = "vision_config"


def attach(
    model: Builder, graph: Graph, wrapper: Settings, processor: Callable[[], Settings], markers: Mapping[str, int]
) -> Graph:
    """`markers` are the tokenizer's added tokens."""
    try:
        with advising(wrappers.WITHOUT_TOWER), model.weights.attempt():
            return _with_tower(model, graph, wrapper, processor, markers)
    except Unimplemented as reason:
        model.notes.append(text_alone(graph, str(reason)))
        return graph


def text_alone(graph: Graph, reason: str) -> str:
    return f"The model takes text alone, as a plain {graph.architecture}, because {reason}."


def _with_tower(
    model: Builder, graph: Graph, wrapper: Settings, processor: Callable[[], Settings], markers: Mapping[str, int]
) -> Graph:
    if graph.architecture not in FAMILIES or wrapper.text("model_type", "") != graph.architecture:
        raise Unimplemented("only the vision towers of Gemma 3, Qwen3.5 and Qwen3.6 are supported")
    if SECTION not in wrapper or not model.weights.has_any(f"{wrappers.TOWER}."):
        raise Unimplemented("the checkpoint has no vision tower")
    family = FAMILIES[graph.architecture]
    width, vocabulary = (graph.operations[end].output.width for end in (0, -1))
    usable = {text: number for text, number in markers.items() if number < vocabulary}
    tower = model.branch(wrapper.section(SECTION), family.DEFAULTS)
    settings = family.describe(tower, Images(wrapper, processor(), usable), width)
    model.weights.require_used((f"{wrappers.TOWER}.", f"{wrappers.PROJECTOR}."))

    # An override that names a type of rope replaces the whole section, but says nothing of the axes.
    turning = Settings(rope.parameters(wrappers.unwrap(wrapper)) | rope.parameters(model.config), wrapper.origin)
    operations = tuple(_for_images(operation, settings, turning) for operation in graph.operations)
    model.notes += tower.notes
    return replace(graph, operations=operations, tower=Tower(tuple(tower.operations), settings))


def _for_images(operation: Operation, settings: VisionSettings, turning: Settings) -> Operation:
    if isinstance(operation, Rope) and settings.axes:
        return replace(operation, axes=qwen_vision.axes(turning, len(operation.frequencies)))
    if isinstance(operation, Attention):
        return replace(operation, mutual=settings.mutual)
    return operation
