import pytest

from qcompile import CompileError
from qcompile._dtypes import parse, resolve
from qcompile._fuse import fuse
from qcompile._graph import Linear, Value
from qcompile._reference import evaluate
from qcompile._stages import AttendStage, ProjectStage
from support.graphs import BF16, F16, F32, INT4, random_graph


def chosen(graph, target, requested=None):
    """The types that the stages end up with, by the projection that reads them, and the repairs."""
    dtypes = resolve(graph, target, requested, evaluate(graph, list(range(8))).peaks)
    types = {}
    for stage in fuse(graph, dtypes):
        if isinstance(stage, ProjectStage):
            types.setdefault(stage.weight.name.rpartition(".")[2], set()).add(stage.source.dtype)
        if isinstance(stage, AttendStage):
            types.setdefault("cache", set()).add(stage.cache_dtype)
    assert all(len(found) == 1 for found in types.values()), "layers must agree"
    assert all(choice.reason for choice in dtypes.choices)
    return {name: found.pop() for name, found in types.items()}, [c.reason for c in dtypes.choices if c.repaired]


def everywhere(dtype, **exceptions):
    return dict.fromkeys(("v", "o", "up", "down", "head", "cache"), dtype) | exceptions


@pytest.mark.parametrize(
    ("encoding", "target", "requested", "expected"),
    [
        (INT4, "cpu", None, everywhere("f32", cache="f16")),
        (BF16, "cpu", "bf16", everywhere("f32", cache="bf16")),
        (INT4, "sm90", None, everywhere("f16")),
        (F16, "sm90", None, everywhere("f16")),
        (F32, "sm90", None, everywhere("f16")),
        (BF16, "sm90", None, everywhere("bf16", cache="f16")),
        (BF16, "sm90", "f16", everywhere("f16")),
        (INT4, "sm90", "bf16", everywhere("bf16")),
    ],
)
def test_types_follow_the_weights_and_the_flag(encoding, target, requested, expected):
    assert chosen(random_graph(encoding), target, requested) == (expected, [])


def test_a_bf16_head_leaves_the_quantized_layers_in_f16():
    assert chosen(random_graph(encodings={"head": BF16}), "sm90")[0] == everywhere("f16", head="bf16")


@pytest.mark.parametrize("requested", [None, "f16"])
def test_only_the_edge_without_headroom_widens(requested):
    types, repairs = chosen(random_graph(gains={"gate": 100, "up": 100}), "sm90", requested)
    assert types == everywhere("f16", down="bf16")
    assert ["gated reaches" in repair for repair in repairs] == ([True] if requested else [])


@pytest.mark.parametrize(
    ("projection", "target", "cache"),
    [("k", "cpu", "f32"), ("v", "cpu", "f32"), ("q", "cpu", "f16"), ("k", "sm90", "bf16"), ("q", "sm90", "bf16")],
)
def test_the_cache_widens_for_what_it_holds(projection, target, cache):
    assert chosen(random_graph(gains={projection: 1e4}), target)[0]["cache"] == cache


@pytest.mark.parametrize(("peak", "dtype"), [(8188, "f16"), (8189, "bf16"), (1e-2, "f16"), (1e-5, "bf16"), (0, "f16")])
def test_the_range_that_f16_takes(peak, dtype):
    gated = Value("1.gated", 100)
    assert resolve(random_graph(), "sm90", None, {gated: peak}).edges[gated] == dtype


def test_weights_beyond_f16_widen_their_input():
    graph = random_graph(encodings={"head": F32}, gains={"head": 1e6})
    assert chosen(graph, "sm90")[0] == everywhere("f16", head="bf16")
    head = graph.operations[-1]
    assert isinstance(head, Linear)
    assert evaluate(graph, [1, 2]).peaks[head.weight] == abs(head.weight.read(0, 300).codes).max()


def test_spellings():
    assert [parse(name) for name in ("auto", "bf16", "fp16", "half")] == [None, "bf16", "f16", "f16"]
    with pytest.raises(CompileError, match="auto, bf16 or fp16"):
        parse("fp8")
