from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile import CompileError
from qcompile._dtypes import resolve
from qcompile._fuse import fuse
from qcompile._graph import Add, Linear, Rope
from qcompile._reference import evaluate
from qcompile._stages import GATE_RUN, AttendStage, EmbedStage, GateStage, NormStage, PermuteStage, ProjectStage
from support.graphs import BF16, INT4, INT8, random_graph

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down", "head")


def whole(matrix):
    return matrix.read(0, matrix.rows).weights().astype(np.float64)


def rms_norm(x, scaling):
    return x if scaling is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + scaling.epsilon) * scaling.weight


def silu(x):
    return x / (1 + np.exp(-x))


def attend(stage, source):
    heads = source.reshape(len(source), -1, stage.head_size)
    query, key, value = np.split(heads, [stage.heads, stage.heads + stage.kv_heads], axis=1)
    turns = np.exp(1j * np.arange(len(source))[:, None, None] * stage.frequencies.astype(np.float64))
    query, key = rms_norm(query, stage.query_scaling), rms_norm(key, stage.key_scaling)
    query, key = ((x[..., : turns.shape[2]] + 1j * x[..., turns.shape[2] :]) * turns for x in (query, key))
    result = np.empty((len(source), stage.heads, stage.head_size))
    for token, head in np.ndindex(result.shape[:2]):
        group = head * stage.kv_heads // stage.heads
        weights = np.exp((key[: token + 1, group] @ query[token, head].conj()).real * stage.scale)
        result[token, head] = weights @ value[: token + 1, group] / weights.sum()
    return result.reshape(len(source), -1)


def interpret(stages, tokens):
    """The stages as their docstrings define them, in float64, with equal edges sharing storage."""
    buffers = {}
    for stage in stages:
        output = buffers.setdefault(stage.output, np.full((len(tokens), stage.output.width), np.nan))
        source = None if isinstance(stage, EmbedStage) else buffers[stage.source]
        match stage:
            case EmbedStage():
                output[:] = whole(stage.table)[tokens]
            case NormStage():
                output[:] = rms_norm(source, stage.scaling)
            case PermuteStage():
                output[:] = source[:, stage.order]
            case AttendStage():
                output[:] = attend(stage, source)
            case GateStage():
                output[:] = silu(source[:, : output.shape[1]]) * source[:, output.shape[1] :]
            case ProjectStage():
                y = source @ whole(stage.weight).T + (0 if stage.bias is None else stage.bias)
                if stage.epilogue == "gate":
                    runs = y.reshape(len(y), -1, 2, GATE_RUN)
                    output[:] = (silu(runs[:, :, 0]) * runs[:, :, 1]).reshape(len(y), -1)[:, : output.shape[1]]
                elif stage.epilogue == "add":
                    output += y
                else:
                    output[:, stage.column : stage.column + y.shape[1]] = y
    return buffers[stages[-1].output]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    encodings=st.dictionaries(st.sampled_from(PROJECTIONS), st.sampled_from([INT8, BF16])),
    biased=st.sets(st.sampled_from(PROJECTIONS)),
    orders=st.dictionaries(st.sampled_from(PROJECTIONS), st.integers(0, 1)),
    head_norms=st.booleans(),
    hidden=st.integers(1, 70),
    target=st.sampled_from(["cpu", "sm90"]),
)
def test_stages_compute_what_the_graph_does(encodings, biased, orders, head_norms, hidden, target):
    graph = random_graph(encodings=encodings, biased=biased, orders=orders, head_norms=head_norms, hidden=hidden)
    tokens = [5, 299, 0, 17, 5, 123]
    logits = interpret(fuse(graph, resolve(graph, target)), tokens)
    np.testing.assert_allclose(logits, evaluate(graph, tokens).logits, atol=1e-4)


def projections(**encodings):
    stages = fuse(random_graph(layers=1, encodings=encodings))
    return [(s.weight.name, s.epilogue, s.column) for s in stages if isinstance(s, ProjectStage)]


def test_matching_projections_fuse_into_four_to_a_layer():
    assert projections() == [
        ("0.q+0.k+0.v", "store", 0),
        ("0.o", "add", 0),
        ("0.gate*0.up", "gate", 0),
        ("0.down", "add", 0),
        ("head", "store", 0),
    ]


def test_only_neighbours_of_one_encoding_stack():
    assert projections(v=INT8)[:2] == [("0.q+0.k", "store", 0), ("0.v", "store", 192)]
    assert projections(k=INT8)[:3] == [("0.q", "store", 0), ("0.k", "store", 128), ("0.v", "store", 192)]
    assert projections(up=INT8)[2:4] == [("0.gate", "store", 0), ("0.up", "store", 100)]


def test_neighbours_share_a_permutation_even_if_they_cannot_stack():
    graph = random_graph(layers=1, encodings={"k": INT8}, orders={"q": 0, "k": 0, "v": 1, "gate": 0, "up": 0})
    stages = [stage for stage in fuse(graph) if isinstance(stage, PermuteStage | ProjectStage)]
    names = [stage.weight.name if isinstance(stage, ProjectStage) else "order" for stage in stages]
    assert " ".join(names) == "order 0.q 0.k order 0.v 0.o order 0.gate*0.up 0.down head"


def test_only_the_last_norm_and_the_head_work_on_output_rows():
    *body, norm, head = fuse(random_graph())
    assert {stage.output.rows for stage in body} == {"tokens"}
    assert (norm.source.rows, norm.output.rows, head.output.rows) == ("tokens", "outputs", "outputs")
    assert (head.output.role, head.output.dtype) == ("logits", "f32")


def test_layers_share_their_edges():
    shallow, deep = ({stage.output for stage in fuse(random_graph(INT4, layers=layers))} for layers in (1, 4))
    assert shallow == deep


def rewired(name, kind, **changes):
    graph = random_graph()
    values = {operation.output.name: operation.output for operation in graph.operations}
    changes = {field: values[new] if isinstance(new, str) else new for field, new in changes.items()}
    (old,) = (op for op in graph.operations if op.output.name == name and isinstance(op, kind))
    return replace(graph, operations=tuple(replace(op, **changes) if op is old else op for op in graph.operations))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (rewired("0.end", Add, residual="embedded"), "embedded: it is not in a buffer"),
        (rewired("1.v", Linear, source="0.normed"), "0.normed: it is not in a buffer"),
        (rewired("0.k.rotated", Rope, frequencies=np.ones(16, np.float32)), "different ropes"),
        (rewired("0.k.rotated", Rope, source="0.q"), "feeds nothing else"),
    ],
)
def test_a_graph_that_the_stages_cannot_express_is_refused(graph, message):
    with pytest.raises(CompileError, match=message):
        fuse(graph)
