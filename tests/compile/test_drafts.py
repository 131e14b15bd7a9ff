"""A checkpoint's multi-token head, compiled and run step by step, against the same head in torch."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import qcompile
import qrun
from qcompile import _dry_run, _pipeline, _stages_file
from qcompile._program import lower, weights_files
from qcompile._tune.steps import make_step
from qrun._artifact import Artifact
from qrun._plan import DRAFT, DRAFT_NEXT, REPLAY, TEXT, Condition
from qrun._split import Split
from qrun._step import SAMPLING
from qrun._variants import without_draft
from support import families, heads
from support.bundles import snapshot
from support.checkpoints import relative_errors
from support.marks import slow

pytestmark = pytest.mark.usefixtures("one_instruction_set")

FIRST, SECOND = 21, 30  # where the prompt's two chunks end


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    return cache(lambda family: heads.random_head(tmp_path_factory.mktemp("model"), family))


def draft_errors(case, path, device=None, **options):
    """Of the second chunk's rows, the last first, and then of two more guesses."""
    plan, tokens = Artifact(path).plan(Artifact(path).targets[0]), list(case.tokens)
    with qrun.load(path, device, speculate="mtp", max_num_seqs=2, **options) as engine:
        device = engine._runner.device

        def run(program, ids, stop, outputs, carried=()):
            arrays = {"tokens": ids, "output_rows": outputs, "carried_rows": carried}
            arrays = {name: np.array(values, np.int32) for name, values in arrays.items()}
            step = make_step(plan, 1, len(ids), stop)
            device.submit(replace(step, program=program, sampling=np.zeros(len(outputs), SAMPLING), **arrays))
            return device.collect().tolist()

        def latest(token):
            """A device that overlaps takes it from the last step's first output."""
            return -1 if device.overlaps else token

        run(TEXT, tokens[:FIRST], FIRST, [FIRST - 1])
        run(DRAFT, tokens[1 : FIRST + 1], FIRST, [], range(FIRST))
        rows = range(SECOND - FIRST)
        tokens[SECOND:] = run(TEXT, tokens[FIRST:SECOND], SECOND, rows[-1:])
        sampled = run(DRAFT, [*tokens[FIRST + 1 : SECOND], latest(tokens[-1])], SECOND, rows[::-1], rows)
        got = [device.logits(len(rows))]
        for ahead, row in ((1, rows[-1]), (2, 0)):
            assert sampled == got[-1].argmax(1).tolist()
            tokens.append(sampled[0])
            sampled = run(DRAFT_NEXT, [latest(tokens[-1])], SECOND + ahead, [0], [row])
            got.append(device.logits(1))
    first, *later = case.drafts(tokens, 3)
    want = [first[FIRST:SECOND][::-1], *(each[SECOND - 1 : SECOND] for each in later)]
    return relative_errors(np.concatenate(got), np.concatenate(want))


@pytest.mark.parametrize(
    ("family", "split"),
    [
        pytest.param(family, split, marks=() if (family, split) == ("qwen3_5_moe_text", Split(2, 2)) else slow)
        for family in heads.FAMILIES
        for split in (Split(), Split(2), Split(1, 2), Split(2, 2))
    ],
    ids=str,
)
def test_a_draft_matches_on_the_cpu(case_of, family, split, tmp_path):
    case = case_of(family)
    path = qcompile.compile(case.path, target="cpu", output=tmp_path / "out", **split._asdict())
    assert draft_errors(case, path).max() < 0.01
    assert snapshot(qcompile.compile(path, tune="auto", output=tmp_path / "tuned")) == snapshot(path)


@slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_a_quantized_draft_stays_near_with_an_fp8_cache(case_of, family, tmp_path):
    path = qcompile.compile(case_of(family).path, target="cpu", output=tmp_path / "out", quantize="int8")
    assert np.median(draft_errors(case_of(family), path, kv_cache_dtype="fp8")) < 0.1


@slow
@pytest.mark.parametrize(
    ("family", "target", "split"),
    [
        ("qwen3_5_moe_text", "sm90", Split()),
        ("deepseek_v3", "sm90", Split()),
        ("qwen3_5_text", "sm90", Split(2, 2)),
        ("qwen3_5_text", "sm75", Split()),
    ],
    ids=str,
)
def test_a_draft_matches_on_a_gpu(case_of, family, target, split, compile_for_gpu):
    case = case_of(family)
    errors = draft_errors(case, *compile_for_gpu(case.path, target, **split._asdict()))
    assert np.median(errors) < 0.03 and np.sum(errors > 0.1) <= ("5_text" not in family)  # experts may tie


def program_of(case, target):
    options = _pipeline.Options.parse(target, tune="off")
    return _pipeline.program_for(_pipeline.read(case.path, options), target, options)


@pytest.mark.parametrize("target", ["cpu", "sm90"])
def test_a_draft_costs_nothing_unless_it_is_loaded(case_of, target, tmp_path):
    case, headless = case_of("qwen3_5_moe_text"), families.saved(tmp_path, "qwen3_5_moe_text", dtype="bfloat16")
    programs = [program_of(each, target) for each in (case, headless)]
    plan, plain = (program.ranks[0].plan() for program in programs)
    assert without_draft(plan) == plain and len(plan.caches["kv"].page_bytes) == len(plain.caches["kv"].page_bytes) + 1
    (tensors,), (plain_tensors,) = (weights_files([program]).values() for program in programs)
    assert list(tensors)[: len(plain_tensors)] == list(plain_tensors) != list(tensors)

    facts, plain_facts = (_dry_run.survey(each.path, _pipeline.Options.parse(target)) for each in (case, headless))
    assert facts["draft"]["parameters"] == facts["parameters"] - plain_facts["parameters"] > 0
    sizes, plain_sizes = facts["targets"][target], plain_facts["targets"][target]
    assert sizes["weight_bytes"] - sizes["draft_weight_bytes"] == plain_sizes["weight_bytes"]
    for key in ("weight_bytes_per_token", "cache_bytes_per_token", "fp8_cache_bytes_per_token", "memory"):
        assert sizes[key] == plain_sizes[key]


def test_the_two_draft_programs_differ_in_one_weight_and_replay_nothing(case_of):
    programs = program_of(case_of("deepseek_v3"), "sm90").ranks[0].plan().programs
    first, later = ([each for launch in programs[name] for each in launch.arguments] for name in (DRAFT, DRAFT_NEXT))
    assert [one.kind for one, other in zip(first, later, strict=True) if one != other] == ["weight"]
    assert REPLAY not in {argument.name for argument in first}
    routes = [launch for launch in programs[DRAFT] if launch.kernel.startswith("route")]
    assert routes and all(Condition("outputs", 1) in launch.when for launch in routes)


def test_stored_stages_give_the_same_plans_with_a_draft(case_of):
    program = program_of(case_of("deepseek_v3"), "sm86")
    stages = _stages_file.from_bytes(_stages_file.to_bytes(program.ranks[0].listing))
    again = lower(program.tuner, program.dtypes, [stages], 0)
    plans = [[each.plan() for each in one.ranks[0].variants.values()] for one in (program, again)]
    assert plans[0] == plans[1] and len(plans[0]) == 2
