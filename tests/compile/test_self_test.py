from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import qrun
from qcompile import _checkpoint, _pipeline, _split
from qcompile._fuse import fuse
from qcompile._progress import Progress
from qcompile._stages import ExpertsStage, ProjectStage
from qrun import RunError, _self_test
from qrun._artifact import SELF_TEST, Artifact
from qrun._plan import REPLAY, REPLAYING
from qrun._self_test import Answers
from support.graphs import FAMILIES, attention, random_graph

LONG_ROPE = {"mixers": [partial(attention, long=True)], "long_rope": 40}

pytestmark = pytest.mark.usefixtures("one_instruction_set")


def compile_graph(tiny, graph, output):
    checkpoint = replace(_checkpoint.load(tiny.path), graph=graph)
    return _pipeline.compile_checkpoint(checkpoint, _pipeline.Options(("cpu",), output), Progress()).path


def swap_tiles(block):
    codes = block.codes.copy()
    codes[:16, :32], codes[16:32, :32] = block.codes[16:32, :32], block.codes[:16, :32]
    return replace(block, codes=codes)


def double_a_scale(block):
    scales = block.scales.copy()
    scales[:16, 0] *= 2
    return replace(block, scales=scales)


@pytest.mark.parametrize("damage", [swap_tiles, double_a_scale])
@pytest.mark.parametrize("matrix", ["0.q+0.k+0.v", "0.o", "1.down", "head"])
def test_a_fault_in_repacking_fails_it(tiny, tmp_path, monkeypatch, damage, matrix):
    """The damage is done before the files are hashed, so that only the self-test can see it."""

    def spoil(stage):
        if not isinstance(stage, ProjectStage) or stage.weight.name != matrix:
            return stage
        return replace(stage, weight=replace(stage.weight, read=lambda *span: damage(stage.weight.read(*span))))

    monkeypatch.setattr(_split, "fuse", lambda *arguments: [spoil(stage) for stage in fuse(*arguments)])
    path = compile_graph(tiny, random_graph(), tmp_path / "spoiled")
    Artifact(path).verify()
    with pytest.raises(RunError, match="self-test failed on cpu in prefill"):
        qrun.load(path)


def weaken_the_router(stage):
    def read(*span):
        block = stage.weight.read(*span)
        return replace(block, codes=block.codes * np.float16(0.8))

    if isinstance(stage, ProjectStage) and "1.experts.router" in stage.weight.name:
        return replace(stage, weight=replace(stage.weight, read=read))
    return stage


def halve_the_routing_bias(stage):
    if isinstance(stage, ExpertsStage):
        return replace(stage, routing=replace(stage.routing, bias=stage.routing.bias / 2))
    return stage


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(weaken_the_router, "at router 1, the logits are"), (halve_the_routing_bias, "at router 0, it takes the wrong")],
)
def test_a_fault_in_a_router_fails_it(tiny, tmp_path, monkeypatch, spoil, message):
    monkeypatch.setattr(_split, "fuse", lambda *arguments: [spoil(stage) for stage in fuse(*arguments)])
    with pytest.raises(RunError, match=f"in prefill: {message}"):
        qrun.load(compile_graph(tiny, FAMILIES["latent"](), tmp_path / "spoiled"))


def test_a_deep_expert_model_needs_the_replay_which_is_off_afterwards(tiny, tmp_path):
    path = compile_graph(tiny, FAMILIES["experts"](layers=8), tmp_path / "deep")
    answers = Answers.from_bytes(Artifact(path).read(SELF_TEST))
    with qrun.load(path) as engine:
        device = engine._runner.device
        assert engine._self_test.error < 0.6 * engine._self_test.limit
        device.write(REPLAY, np.zeros(100, np.int32))
        free = answers.errors(engine.logits(answers.tokens))
        assert not device.read(REPLAYING, 1).any() and not device.read(REPLAY, 100).any()
    assert free.position > answers.limits("cpu").position


def test_weights_damaged_on_disk_fail_it(artifact):
    image = Artifact(artifact).image("cpu")
    start = image.data_start + image.tensors["model.layers.0.mlp.down_proj"][0]
    content = np.memmap(image.weights, np.uint8, "r+")
    content[start : start + 512] = np.roll(content[start : start + 512], 256)
    content.flush()
    with pytest.raises(RunError, match="self-test failed"):
        qrun.load(artifact)


@pytest.mark.parametrize(
    "shape",
    [{}, {"layers": 60}, {"layers": 8, "gains": {"q": 4, "k": 3}}, {"context": 3}, {"context": 40}, LONG_ROPE],
    ids=["plain", "deep", "sharp attention", "context 3", "context 40", "long rope"],
)
def test_sound_models_pass_with_room_to_spare(tiny, tmp_path, shape):
    with qrun.load(compile_graph(tiny, random_graph(**shape), tmp_path / "sound")) as engine:
        assert 0 < engine._self_test.error < 0.6 * engine._self_test.limit


def test_it_runs_a_step_of_every_class_and_decodes_across_a_page(tiny, pristine):
    runs = []

    def logits(tokens, steps):
        runs.append(steps)
        return tiny.oracle(tokens)

    result = _self_test.run(Artifact(pristine), "cpu", logits)
    whole, steps = runs
    assert (whole, sum(steps)) == (None, result.tokens)
    assert {(size > 1) + (size > 8) + (size > 16) for size in steps} == {0, 1, 2, 3}
    assert {63, 64} <= {sum(steps[:index]) for index, size in enumerate(steps) if size == 1}


def test_a_short_text_is_still_decoded():
    for tokens in range(1, _self_test.TOKENS + 1):
        steps = _self_test._steps(tokens)
        assert (sum(steps), min(steps)) == (tokens, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda row: row * 1.3, "one position's logits"), (lambda row: row * np.nan, "the logits are not finite")],
)
def test_a_fault_in_one_decode_step_fails_it(tiny, pristine, spoil, message):
    def logits(tokens, steps):
        result = tiny.oracle(tokens)
        if steps:
            result[64] = spoil(result[64])
        return result

    with pytest.raises(RunError, match=f"in short steps and decode: {message}"):
        _self_test.run(Artifact(pristine), "cpu", logits)


def test_answers_for_a_large_vocabulary_are_small_and_see_a_few_misplaced_rows():
    rng = np.random.default_rng(0)
    exact, *noises = rng.standard_normal((3, _self_test.TOKENS, 128256), np.float32)
    content = Answers.record(range(len(exact)), exact, {"cpu": exact + 0.03 * noises[0]}).to_bytes()
    assert len(content) < 1e6

    class Stored:
        path = "stored"

        def read(self, name):
            return {SELF_TEST: content}[name]

    logits = exact + 0.03 * noises[1]
    assert _self_test.run(Stored(), "cpu", lambda *_: logits).error == pytest.approx(0.03, rel=0.1)
    logits[:, 100000:100016] = np.roll(logits[:, 100000:100016], 8, axis=1)
    with pytest.raises(RunError, match=r"near token id 99918 are"):
        _self_test.run(Stored(), "cpu", lambda *_: logits)
