"""Cards with no bf16 hold every tensor in f16, under a power of two where it would not fit."""

import numpy as np
import pytest

from qcompile import CompileError
from qcompile._dtypes import resolve
from qcompile._program import prepare
from qcompile._reference import evaluate
from qcompile._stages import AttendStage, ExpertsStage, ProjectStage
from support import checkpoints, stages
from support.extremes import stretched
from support.graphs import BF16, FAMILIES, random_graph

TOKENS = np.random.default_rng(0).integers(300, size=12).tolist()


def fits(values):
    return 2**-10 <= np.abs(values).max() <= 65504 / 8


@pytest.mark.parametrize("factor", [2.0**18, 2.0**-16])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_rescaled_model_is_the_same_function_and_fits_f16(family, factor):
    graph = stretched(FAMILIES[family](), factor)
    reference = evaluate(graph, TOKENS)
    program = prepare(graph, "sm75", peaks=reference.peaks)
    narrow = []

    def watch(stage, buffers):
        if stage.output.dtype != "f32":
            narrow.append(stage.output.dtype == "f16" and fits(buffers[stage.output]))
        if isinstance(stage, ProjectStage):
            narrow.append(fits(stages.whole(stage.weight) * stage.gains.weights))
        if isinstance(stage, ExpertsStage):
            narrow.extend(fits(stages.whole(bank.weight) * bank.gains.weights) for bank in stage.first + stage.down)
        if isinstance(stage, AttendStage):
            values = buffers[stage.source][:, (stage.heads + stage.kv_heads) * stage.head_size :]
            narrow.append(stage.cache_dtype == "f16" and fits(values[:, : stage.kv_heads * stage.head_size]))

    got = stages.interpret(program.ranks[0].stages, TOKENS, watch=watch)
    assert len(narrow) > 15 and all(narrow)
    assert checkpoints.relative_errors(got, reference.logits).max() < 2e-3  # kv_b_proj is rounded to f16


@pytest.mark.parametrize("target", ["sm70", "sm75"])
def test_bf16_weights_get_f16_and_a_model_that_fits_is_left_alone(target):
    graph = random_graph(BF16)
    dtypes = resolve(graph, target, "bf16", evaluate(graph, TOKENS).peaks)
    assert {*dtypes.edges.values(), dtypes.cache} == {"f16"} and not dtypes.scales
    repairs = [choice.reason for choice in dtypes.choices if choice.repaired]
    assert len(repairs) == 5 and all(reason.startswith(f"{target} has no bf16") for reason in repairs)


def test_the_reason_names_what_was_rescaled_and_newer_cards_take_bf16():
    graph = random_graph(BF16, gains={"up": 3e4, "down": 1 / 3e4}, layers=1)
    peaks = evaluate(graph, TOKENS).peaks
    (reason,) = (choice.reason for choice in resolve(graph, "sm75", None, peaks).choices if "gated" in choice.what)
    assert "0.gated reaches" in reason and "held times 2^-8, and 1 more" in reason
    newer = resolve(graph, "sm80", None, peaks)
    assert set(newer.edges.values()) == {"bf16"} and not newer.scales


def test_a_spread_that_no_scale_covers_is_refused():
    graph = random_graph(BF16, gains={"q": 1e5, "k": 1e-5}, layers=1)
    with pytest.raises(CompileError, match=r"0\.q\.rotated reaches .*, while 0\.k\.rotated .*sm70 has no bf16.*sm80"):
        resolve(graph, "sm70", None, evaluate(graph, TOKENS).peaks)
