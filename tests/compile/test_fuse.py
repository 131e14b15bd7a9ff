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
from qcompile._stages import ExpertsStage, LatentStage, PermuteStage, ProjectStage
from support.graphs import BF16, FAMILIES, INT4, INT8, random_graph
from support.stages import interpret

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down", "head")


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


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("length", [80, 100])
def test_each_familys_stages_compute_what_its_graph_does(family, length):
    graph, tokens = FAMILIES[family](), np.random.default_rng(0).integers(300, size=length).tolist()
    stages = fuse(graph, resolve(graph, "sm90"))
    rounds_weights = any(isinstance(stage, LatentStage) for stage in stages)
    logits = interpret(stages, tokens, long_rope=0 < graph.long_rope < length)
    np.testing.assert_allclose(logits, evaluate(graph, tokens).logits, atol=4e-3 if rounds_weights else 2e-4)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    encodings=st.dictionaries(st.sampled_from(["0.gate", "0.up", "2.up", "2.down", "up"]), st.just(INT8)),
    biased=st.sets(st.sampled_from(["gate", "up", "down", "router"])),
    orders=st.dictionaries(st.sampled_from(["gate", "up", "down"]), st.integers(0, 1)),
    hidden=st.integers(1, 70),
)
def test_banks_hold_every_expert_whatever_their_encodings(encodings, biased, orders, hidden):
    graph = FAMILIES["experts"](encodings=encodings, biased=biased, orders=orders, hidden=hidden, experts=3, layers=1)
    tokens = [5, 299, 0, 17, 123, 40, 41]
    np.testing.assert_allclose(interpret(fuse(graph), tokens), evaluate(graph, tokens).logits, atol=1e-4)


def test_a_bank_reads_the_same_in_any_spans():
    (stage,) = (each for each in fuse(FAMILIES["experts"](layers=1, hidden=41)) if isinstance(each, ExpertsStage))
    (bank,) = stage.first
    whole, rng = bank.weight.read(0, bank.weight.rows).weights(), np.random.default_rng(0)
    assert (bank.epilogue, bank.rows, bank.stride) == ("gate", 96, 96)
    (down,) = (each for each in fuse(FAMILIES["experts"](layers=1, width=40)) if isinstance(each, ExpertsStage))
    padded = down.down[0].weight.read(0, 8 * 64).weights()
    assert not padded.reshape(8, 64, -1)[:, 40:].any()
    for matrix, rows in ((bank.weight, whole), (down.down[0].weight, padded)):
        for start in rng.integers(matrix.rows, size=40):
            stop = min(start + rng.integers(1, 90), matrix.rows)
            np.testing.assert_array_equal(matrix.read(start, stop).weights(), rows[start:stop])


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
