import pytest

from qcompile import CompileError
from qcompile._checkpoint import load
from qcompile._dtypes import parse, resolve
from qcompile._fuse import fuse
from qcompile._graph import Linear, Value
from qcompile._reference import evaluate
from qcompile._stages import AttendStage, ProjectStage
from support import schemes
from support.editing import edit_json, edit_tensors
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


def reasons(checkpoint, target, requested=None):
    peaks = evaluate(checkpoint.graph, list(range(8))).peaks
    choices = resolve(checkpoint.graph, target, requested, peaks, checkpoint.dtype).choices
    return {choice.what: (choice.dtype, choice.reason) for choice in choices}


@pytest.mark.parametrize("target", ["cpu", "sm90"])
def test_f16_scales_and_a_tied_f16_embedding_under_a_bf16_config(tmp_path, target):
    schemes.quantized(tmp_path, schemes.awq(), dtype="float16", tie_word_embeddings=True)
    edit_json(tmp_path / "config.json", dtype="bfloat16")
    found = reasons(load(tmp_path), target)
    kept = ["f16 scales", "embedding, tied to the head"]
    for what in kept + ["head input (f16 weights)", "gated activations (quantized weights)"] * (target == "sm90"):
        assert found[what][0] == "f16" and "the config declares bf16" in found[what][1], what


@pytest.mark.parametrize("requested", [None, "f16", "bf16"])
def test_an_f16_head_whose_input_would_overflow(tmp_path, requested):
    schemes.quantized(tmp_path, schemes.ct_nvfp4(), dtype="float16", tie_word_embeddings=True)
    edit_tensors(tmp_path, {"model.norm.weight": lambda weight: weight.float() * 1e5})
    dtype, reason = reasons(load(tmp_path), "sm90", requested)["head input (f16 weights)"]
    assert dtype == "bf16" and "f16 weights are converted to bf16" in reason
    assert ("model.norm reaches" in reason) == (requested != "bf16")


@pytest.mark.parametrize(("shift", "words"), [(25, "beyond f16"), (-15, "too small for f16")])
def test_power_of_two_scales_outside_f16_overrule_the_flag(tmp_path, shift, words):
    schemes.quantized(tmp_path, schemes.quark())
    edit_tensors(tmp_path, {"model.layers.0.mlp.down_proj.weight_scale": lambda scales: (scales.int() + shift).byte()})
    types, repairs = chosen(load(tmp_path).graph, "sm90", "f16")
    assert types["down_proj"] == "bf16" and types["o_proj"] == "f16"
    assert len(repairs) == 1 and words in repairs[0]


def test_projections_of_one_input_in_three_types():
    graph = random_graph(encodings={"q": BF16, "k": F16})
    (choice,) = (c for c in resolve(graph, "sm90").choices if c.what == "normed activations (bf16 weights)")
    assert choice.dtype == "bf16" and "f16 weights are converted" in choice.reason
