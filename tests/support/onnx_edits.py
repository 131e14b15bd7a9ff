"""Changes to an ONNX graph, for the `edit` of onnx_models.export."""

import onnx
from onnx import helper

ATTENTION, NORM, SKIP_NORM = "GroupQueryAttention", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"


def last(graph, kind):
    return [node for node in graph.node if node.op_type == kind][-1]


def attribute(kind, **changes):
    def edit(graph):
        node = last(graph, kind)
        kept = [old for old in node.attribute if old.name not in changes]
        node.ClearField("attribute")
        node.attribute.extend([*kept, *(helper.make_attribute(*item) for item in changes.items())])

    return edit


def wire(kind, index, source):
    """`source` is a name, or finds one in the graph."""

    def edit(graph):
        node = last(graph, kind)
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = source(graph) if callable(source) else source

    return edit


def insert(kind, index, new):
    def edit(graph):
        node = last(graph, kind)
        place, source = list(graph.node).index(node), node.input[index]
        node.input[index] = "inserted"
        graph.node.insert(place, helper.make_node(new, [source], ["inserted"]))

    return edit


def change(role, function):
    def edit(graph):
        tensor = next(tensor for tensor in graph.initializer if tensor.name.startswith(role))
        tensor.CopyFrom(onnx.numpy_helper.from_array(function(onnx.numpy_helper.to_array(tensor)), tensor.name))

    return edit


def together(*edits):
    return lambda graph: [edit(graph) for edit in edits]


def a_vector(graph):
    return last(graph, NORM).input[1]
