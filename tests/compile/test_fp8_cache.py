"""The scales of an E4M3 cache, and the second plan that has them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import qrun
from qcompile import _checkpoint, _fp8_cache, _pipeline
from qcompile._dtypes import Rounding
from qcompile._graph import Attention
from qcompile._program import prepare
from qcompile._progress import Progress
from qcompile._reference import evaluate
from qcompile._stages import AttendStage, LatentStage
from qrun._artifact import Artifact
from qrun._split import Split
from support import checkpoints, stages
from support.extremes import stretched
from support.graphs import FAMILIES, random_graph

TOKENS = [5, 299, 0, 17, 5, 123, 160, 159, 256]
IN_FP8 = Rounding("int8", "f32", fp8_cache=True)


def prepared(graph, target="cpu", **options):
    program = prepare(graph, target, peaks=evaluate(graph, TOKENS).peaks, **options)
    return program, program.dtypes.choices[-1].reason


def scales_of(rank):
    return [stage.fp8_scales for stage in rank.stages if isinstance(stage, AttendStage)]


def with_scales(graph, scales):
    def given(operations):
        return [replace(each, cache_scales=scales) if isinstance(each, Attention) else each for each in operations]

    return graph.rewritten(given)


def test_scales_are_the_checkpoints_or_else_one_and_only_the_second_plan_has_them():
    for given, expected, words in ((None, (1, 1), "scales of 1"), ((0.03, 0.7), (0.03, 0.7), "checkpoint's scales")):
        program, reason = prepared(with_scales(random_graph(), given), split=Split(2))
        assert reason.endswith(words)
        for rank in program.ranks:
            assert (scales_of(rank), scales_of(rank.fp8)) == ([None] * 2, [expected] * 2)


def test_a_checkpoints_scale_that_clips_is_warned_of():
    peaks = evaluate(graph := random_graph(), TOKENS).peaks
    assert not _fp8_cache.warnings(graph, peaks) and not _fp8_cache.warnings(with_scales(graph, (0.02, 0.02)), peaks)
    (warning,) = _fp8_cache.warnings(with_scales(graph, (0.02, 0.001)), peaks)
    assert ".v reaches" in warning and "clips it at 0.448" in warning


@pytest.mark.parametrize(("gain", "danger"), [(3000, "saturate"), (0.001, "underflow")])
def test_a_scale_moves_only_for_the_tensors_that_need_it(gain, danger):
    program, reason = prepared(random_graph(gains={"v": gain}))
    assert ".v reaches" in reason and f"could {danger}" in reason and "1 more" in reason
    for key, value in scales_of(program.ranks[0].fp8):
        assert key == 1 and np.log2(value).is_integer() and (value > 1) == (gain > 1)


@pytest.mark.parametrize("target", ["sm75", "sm86"])
@pytest.mark.parametrize("family", ["gpt-oss", "latent"])
def test_what_is_cached_fits_e4m3_even_where_it_is_held_rescaled(family, target):
    reached = []

    def watch(stage, buffers):
        if isinstance(stage, AttendStage):
            values = buffers[stage.source][:, -stage.kv_heads * stage.head_size :]
            reached.append(np.abs(values).max() / stage.fp8_scales[1])
        elif isinstance(stage, LatentStage):
            latent, rows = stage.latent, buffers[stage.source]
            normed = stages.rms_norm(
                rows[:, -latent.rank - latent.turned : -latent.turned], latent.norm, latent.epsilon
            )
            reached.append(np.abs(normed).max() / stage.fp8_scale)

    program, _ = prepared(stretched(FAMILIES[family]()), target)
    stages.interpret(program.ranks[0].fp8.stages, TOKENS, watch=watch)
    assert len(reached) == 2 and all(10 < each <= 56 for each in reached)


def test_the_rounded_pass_is_transformers_with_its_cache_in_e4m3(tmp_path, monkeypatch):
    from transformers import DynamicCache

    case, scales, update = checkpoints.safetensors(tmp_path), (0.004, 3.0), DynamicCache.update

    def rounding(cache, keys, values, *others, **options):
        pairs = zip((keys, values), scales, strict=True)
        rounded = ((each / by).clamp(-448, 448).to(torch.float8_e4m3fn).float() * by for each, by in pairs)
        return update(cache, *rounded, *others, **options)

    reference = evaluate(with_scales(_checkpoint.load(case.path).graph, scales), case.tokens, [IN_FP8])
    monkeypatch.setattr(DynamicCache, "update", rounding)
    with torch.no_grad():
        want = case.model(torch.tensor([case.tokens]), use_cache=True).logits[0].numpy()
    assert np.median(checkpoints.relative_errors(reference.rounded[IN_FP8], want)) < 1e-4
    assert np.median(checkpoints.relative_errors(reference.logits, want)) > 0.02


def test_a_model_beyond_e4m3_passes_its_self_test_only_with_its_scales(
    one_instruction_set, tiny, tmp_path, monkeypatch
):
    checkpoint = replace(_checkpoint.load(tiny.path), graph=random_graph(gains={"v": 1000, "o": 0.001}))

    def compiled():
        return _pipeline.compile_checkpoint(checkpoint, _pipeline.Options(("cpu",), tmp_path / "out"), Progress()).path

    with qrun.load(path := compiled(), kv_cache_dtype="fp8") as engine:
        assert engine._self_test.error < 0.6 * engine._self_test.limit
    sizes = Artifact(path).report()["targets"]["cpu"]
    assert 2 * sizes["fp8_cache_bytes_per_token"] == sizes["cache_bytes_per_token"] == 2 * 2 * 64 * 2

    choose = _fp8_cache.choose
    monkeypatch.setattr(_fp8_cache, "choose", lambda graph, peaks, rescales: choose(graph, {}, rescales))
    qrun.load(path := compiled()).close()
    with pytest.raises(qrun.RunError, match=r"self-test failed on cpu\.fp8"):
        qrun.load(path, kv_cache_dtype="fp8")
