"""A tower's stages, cut and rescaled, compute what transformers does. No kernel runs here."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from qcompile import _checkpoint
from qcompile._graph import Activate, LayerNorm, Linear, Merge, PatchAttention
from qcompile._program import prepare
from qcompile._reference import evaluate_tower
from qcompile._rescale import F16_MAX, HEADROOM
from qcompile._stages import PatchAttendStage, by_program, matrices_in
from qrun._plan import VISION
from qrun._split import Split
from support import towers
from support.checkpoints import relative_errors
from support.extremes import LARGE, times
from support.stages import Patches, interpret, interpret_ranks

IMAGE = towers.picture(30, 50)
FAMILIES = {"gemma3": towers.gemma3, "qwen3.5": towers.qwen35}
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    @cache
    def read(family):
        case = FAMILIES[family](tmp_path_factory.mktemp("model"))
        features = case.features(IMAGE)
        return _checkpoint.load(case.path).graph, Patches(*case.patches(IMAGE), len(features)), features

    return read


def towers_of(program):
    return [by_program(rank.stages).get(VISION) for rank in program.ranks]


@every_family
@pytest.mark.parametrize("split", [Split(), Split(2), Split(7), Split(2, 2)], ids=str)
def test_every_rank_of_the_first_group_ends_with_the_embeddings(read, family, split):
    graph, image, want = read(family)
    ranks = towers_of(prepare(graph, "cpu", split=split))
    assert not any(ranks[split.tp :])
    for got in interpret_ranks(ranks[: split.tp], image):
        assert relative_errors(got, want).max() < 1e-5


@every_family
def test_ranks_share_out_a_towers_weights(read, family):
    def held(split):
        ranks = towers_of(prepare(read(family)[0], "cpu", split=split))
        return [sum(matrix.code_bytes for stage in rank for matrix in matrices_in(stage)) for rank in ranks]

    assert max(held(Split(2))) < 0.7 * held(Split())[0]


def stretched(graph):
    """Its normed rows, values and activations are far beyond f16, and the weights that read them make up for it."""
    operations, large, factor = [], set(), np.float32(LARGE)
    raised = {each.source for each in graph.tower.operations if isinstance(each, Activate)}
    raised |= {each.value for each in graph.tower.operations if isinstance(each, PatchAttention)}
    for each in graph.tower.operations:
        if isinstance(each, LayerNorm):
            each = replace(each, weight=each.weight * factor, bias=each.bias * factor)
        elif isinstance(each, Linear):
            grows = each.output in raised
            weight = times(each.weight, LARGE ** (grows - (each.source in large)))
            each = replace(each, weight=weight, bias=each.bias * factor if grows else each.bias)
        if isinstance(each, LayerNorm | Merge | Activate | PatchAttention):
            large.add(each.output)
        operations.append(each)
    return replace(graph, tower=replace(graph.tower, operations=tuple(operations)))


@every_family
def test_a_tower_beyond_f16_is_rescaled_or_takes_bf16_and_leaves_the_text_alone(read, family):
    graph, image, _ = read(family)
    graph, reached = stretched(graph), []
    reference = evaluate_tower(graph.tower, *image[:2])

    def watch(stage, buffers):
        held = [stage.output, *[getattr(stage, "source", None)] * isinstance(stage, PatchAttendStage)]
        reached.extend(np.abs(buffers[edge]).max() for edge in held if stage.output.dtype == "f16")

    (stages,) = towers_of(prepare(graph, "sm75", peaks=reference.peaks))
    assert relative_errors(interpret(stages, image, watch=watch), reference.embeddings).max() < 1e-4
    assert len(reached) > 10 and max(reached) <= F16_MAX / HEADROOM < max(reference.peaks.values())

    dtypes = prepare(graph, "sm86", "f16", reference.peaks).dtypes
    assert (dtypes.rounding.inputs, dtypes.of(VISION).rounding[:2]) == ("f16", ("bf16", "bf16"))
    assert sum(choice.repaired for choice in dtypes.choices) >= 3
