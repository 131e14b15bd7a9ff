"""Multi-token heads, against the head in plain torch."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from qcompile._checkpoint import load
from qcompile._errors import CompileError
from qcompile._graph import Add, Carried, Embed, Join, Linear, Value, matrices_of
from qcompile._matrix import Matrix
from qcompile._reference import evaluate
from qcompile_kernels.encoding import Block, Encoding
from support import checkpoints, exported, families, heads
from support.checkpoints import relative_errors
from support.editing import assert_matches, edit_json, edit_tensors, values
from support.marks import slow

OFF = {"num_nextn_predict_layers": 0}


def dense(rows):
    encoding, rows = Encoding.dense("f32"), np.float32(rows)
    return Matrix("made", *rows.shape, encoding, lambda start, stop: Block(encoding, rows[start:stop]))


def first_drafts(graph, tokens):
    """The reference evaluates no draft. So its inputs become tables with a row for each place, and Join a sum."""
    carried, width, steps = graph.draft[0], graph.draft[0].output.width, []
    normed = replace(graph.operations[-2], weight=carried.weight, epsilon=carried.epsilon)
    shown = replace(graph.operations[-1], weight=dense(np.eye(graph.operations[-1].output.width, width)))
    hidden = evaluate(replace(graph, operations=(*graph.operations[:-2], normed, shown)), tokens).logits[:, :width]
    for step in graph.draft:
        if isinstance(step, Carried | Embed):
            rows = hidden[:-1] if isinstance(step, Carried) else values(step.table)[tokens[1:]]
            steps.append(Embed(step.output, dense(rows)))
        elif isinstance(step, Join):
            halves = [Value(name, step.output.width) for name in ("first", "second")]
            spreads = map(dense, np.hsplit(np.eye(step.output.width), 2))
            steps += [*map(Linear, halves, (step.first, step.second), spreads), Add(step.output, *halves)]
        else:
            steps.append(step)
    return evaluate(replace(graph, operations=tuple(steps)), range(len(tokens) - 1)).logits


def assert_drafts(case, path=None):
    checkpoint, tokens = assert_matches(case, path), case.tokens
    graph = checkpoint.graph
    assert relative_errors(first_drafts(graph, tokens), case.drafts(tokens)[0]).max() < 1e-4
    np.testing.assert_array_equal(graph.draft[0].own_weight, graph.draft[-2].weight)
    names = [step.output.name for step in (*graph.operations, *graph.draft)]
    assert len(set(names)) == len(names)
    return checkpoint


def shares_both_ends(graph):
    return graph.draft[2].table is graph.operations[0].table and graph.draft[-1].weight is graph.operations[-1].weight


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return heads.random_head(tmp_path_factory.mktemp("head"))


@pytest.fixture
def case(original, tmp_path):
    return replace(original, path=shutil.copytree(original.path, tmp_path / "model"))


@pytest.mark.parametrize("family", heads.FAMILIES)
def test_heads(tmp_path, family):
    checkpoint = assert_drafts(heads.random_head(tmp_path, family))
    assert shares_both_ends(checkpoint.graph) and not checkpoint.notes
    assert ["exact copy" in why for why in checkpoint.ignored.values()] == [True, True] * (family == "deepseek_v3")


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3"])
def test_heads_in_gguf(tmp_path, family):
    pytest.importorskip("gguf")
    from support.gguf_models import convert

    model = checkpoints.random_model(family, **exported.FAMILIES[family][1])
    head = heads.head_for(model)

    drafting = heads.head_tensors(model, head, fused=True, as_layer=True)
    path = convert(tmp_path, family, model=model, drafting=drafting).path
    assert shares_both_ends(assert_drafts(heads.Drafting(path, model, head)).graph)


def test_an_unquantized_head_in_a_quantized_checkpoint(tmp_path):
    case = checkpoints.gptq(tmp_path, "qwen3_5_text", dtype="bfloat16", **families.FAMILIES["qwen3_5_text"])
    graph = assert_drafts(heads.add_head(case)).graph
    assert not any(matrix.encoding.quantized for step in graph.draft for matrix in matrices_of(step))
    rounded = load(tmp_path, quantize="int4").graph
    assert {matrix.encoding.bits for step in rounded.draft[3:-1] for matrix in matrices_of(step)} == {4}
    assert shares_both_ends(rounded) and rounded.draft[-1].weight.encoding.bits == 8


def test_a_head_with_an_embedding_of_its_own(case):
    edit_tensors(case.path, {"mtp.embed_tokens.weight": torch.ones(320, 128), "mtp.layers.1.mlp.weight": torch.ones(1)})
    checkpoint = load(case.path)
    assert (values(checkpoint.graph.draft[2].table) == 1).all()
    assert list(checkpoint.ignored) == ["mtp.layers.1.mlp.weight"]


def test_a_head_in_a_file_of_its_own(case):
    tensors = load_file(case.path / "model.safetensors")
    apart = {name: tensor.clone() for name, tensor in tensors.items() if name.startswith("mtp.")}
    save_file(apart, case.path / "model_mtp.safetensors")
    edit_tensors(case.path, dict.fromkeys(apart))
    places = {name: "model_mtp.safetensors" if name in apart else "model.safetensors" for name in tensors}
    edit_json(case.path / "model.safetensors.index.json", weight_map=places)
    assert_drafts(case)
    (case.path / "model_mtp.safetensors").unlink()
    assert not assert_matches(case).graph.draft


@pytest.mark.parametrize(
    ("changes", "overrides", "word"),
    [
        ({"mtp.norm.weight": None}, None, "is missing"),
        ({"mtp.layers.0.mlp.down_proj.weight": torch.ones(2, 2)}, None, "2 x 2"),
        ({"mtp.fc.weight": torch.ones(128, 256, dtype=torch.int16)}, None, "I16"),
        ({"mtp.layers.0.novel.weight": torch.ones(1)}, None, "no place"),
        ({}, OFF, "num_nextn_predict_layers is 0"),
    ],
)
def test_a_head_that_cannot_be_used_is_left_out(case, changes, overrides, word):
    edit_tensors(case.path, changes)
    checkpoint = assert_matches(case, hf_overrides=overrides)
    assert not checkpoint.graph.draft and "left out" in checkpoint.notes[0] and word in checkpoint.notes[0]
    assert checkpoint.ignored.keys() == {name for name in load_file(case.path / "model.safetensors") if "mtp" in name}
    assert not any(name.startswith("model.layers.2.") for name in checkpoint.stored)


def test_a_nan_in_the_head_names_the_way_round(case):
    edit_tensors(case.path, {"mtp.fc.weight": lambda weight: weight * torch.nan})
    with pytest.raises(CompileError, match=r"mtp\.fc\.weight.*NaN.*num_nextn_predict_layers"):
        first_drafts(load(case.path).graph, case.tokens)


@slow
def test_the_trained_head_needs_both_of_its_inputs(tmp_path):
    case, tokens = heads.trained(tmp_path), heads.toy_text(120)
    graph = load(case.path).graph

    def acceptance(draft):
        return np.mean(first_drafts(replace(graph, draft=draft), tokens)[:-1].argmax(1) == tokens[2:])

    join = graph.draft[4]
    assert acceptance(graph.draft) > 0.95
    for first, second in ((join.second, join.first), (join.first, join.first), (join.second, join.second)):
        assert acceptance((*graph.draft[:4], Join(join.output, first, second), *graph.draft[5:])) < 0.25
