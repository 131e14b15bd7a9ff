"""Whole models, compiled for sm90 by the real toolchains and run by the real runtime."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import qcompile
import qrun
from qcompile import _checkpoint, _pipeline
from qcompile._dtypes import resolve
from qcompile._graph import Routing
from qcompile._progress import Progress
from qcompile._reference import evaluate
from qcompile._tune.steps import make_step
from qrun._artifact import Artifact
from qrun._devices import cuda as cuda_device
from qrun._devices import cuda_driver
from qrun._devices.cuda_program import Program
from qrun._routes import Replay
from support import checkpoints
from support.graphs import FAMILIES
from support.marks import slow

ODD_SIZES = {"hidden_size": 144, "intermediate_size": 208, "head_dim": 24, "vocab_size": 321, "num_hidden_layers": 1}
MIXED_TYPES = {"attn_k": "Q8_0", "ffn_up": "Q4_1", "": "Q4_0"}


def compile_for_hopper(case, folder):
    return qcompile.compile(case.path, target="sm90", output=folder / "artifact")


def compile_graph(graph, folder):
    checkpoint = replace(_checkpoint.load(checkpoints.safetensors(folder / "model").path), graph=graph)
    return _pipeline.compile_checkpoint(checkpoint, _pipeline.Options(("sm90",), folder / "artifact"), Progress()).path


def gguf_case(folder):
    pytest.importorskip("gguf")
    return checkpoints.gguf(folder, "qwen2", types=MIXED_TYPES, num_hidden_layers=1, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        pytest.param(lambda folder: checkpoints.gptq(folder, sym=False), 0.004, id="gptq"),
        pytest.param(
            lambda folder: checkpoints.safetensors(folder, "qwen3", **ODD_SIZES), 0.015, id="odd-bf16", marks=slow
        ),
        pytest.param(gguf_case, 0.004, id="mixed-gguf", marks=slow),
    ],
)
def test_logits_match_transformers(make, limit, drivers, tmp_path):
    case = make(tmp_path / "model")
    tokens = np.random.default_rng(1).integers(320, size=150).tolist()
    want = case.oracle(tokens)
    with qrun.load(compile_for_hopper(case, tmp_path), device="cuda", max_num_seqs=4) as engine:
        # Flash attention, both decode kernels, and then a graph, over three pages.
        chunked = engine.logits(tokens, step=[131, 12, 3, 1, 1, 1, 1])
        # Short and long sequences in one step.
        ragged = engine.logits_batch([tokens[::-1][:19], tokens[:5], tokens[:40], tokens[:16]])
    for got in (chunked, *ragged[1:]):
        assert checkpoints.relative_errors(got, want[: len(got)]).max() < limit
    assert all(driver.replays for driver in drivers)


@pytest.mark.parametrize("family", [pytest.param(name, marks=() if name == "hybrid" else slow) for name in FAMILIES])
def test_a_family_matches_the_reference(family, drivers, tmp_path):
    graph, tokens = FAMILIES[family](), np.random.default_rng(0).integers(300, size=80).tolist()
    reference = evaluate(graph, tokens, [resolve(graph, "sm90").rounding])
    want, (rounded,) = reference.logits, reference.rounded.values()
    limit = 3 * checkpoints.relative_errors(rounded, want).max()  # what f16 between the stages does by itself
    choices = [routed[0][0] for routed in reference.routed]
    with qrun.load(compile_graph(graph, tmp_path), device="cuda", max_num_seqs=4) as engine:
        device = engine._runner.device

        def impose(logits):
            """With the reference's experts, so that a near-tie cannot fail the test."""
            return Replay(device, device._plan).run(choices, logits)[0] if choices else logits()

        chunked = impose(lambda: engine.logits(tokens, step=[45, 18, 12, 2, 1, 1, 1]))
        ragged = impose(lambda: engine.logits_batch([tokens[:5], tokens[:40], tokens[:16]]))
        unaided = engine.logits(tokens[:12], step=1)
    for got in (chunked, *ragged):
        assert checkpoints.relative_errors(got, want[: len(got)]).max() < limit
    assert np.median(checkpoints.relative_errors(unaided, want[:12])) < limit


@slow
def test_fp8_activations_have_their_own_tolerance_and_leave_small_steps_alone(drivers, tmp_path):
    case = checkpoints.gptq(tmp_path / "model", group_size=128, sym=False, hidden_size=128, intermediate_size=256)
    tokens = np.random.default_rng(1).integers(320, size=70).tolist()
    want, limits = case.oracle(tokens), {}
    for activations in ("auto", "fp8"):
        path = qcompile.compile(case.path, target="sm90", output=tmp_path / activations, activations=activations)
        limits[activations] = Artifact(path).report()["targets"]["sm90"]["self_test"]["median_limit"]
    with qrun.load(path, device="cuda", max_num_seqs=4) as engine:
        large, small = (checkpoints.relative_errors(engine.logits(tokens, step), want) for step in (None, 64))
    assert small.max() < 0.004 < np.median(large) < limits["fp8"] and limits["fp8"] > 4 * limits["auto"]


def clear_reply(case, prompt):
    """The prompt and the oracle's greedy reply, unless rounding could decide one of its tokens."""
    reply = []
    for _ in range(8):
        second, best = np.argsort(logits := case.oracle(prompt + reply)[-1])[-2:]
        if logits[best] - logits[second] < 0.02 or best >= checkpoints.BOS:
            return None
        reply.append(int(best))
    return prompt, reply


def test_generation_feeds_tokens_back_on_the_device(drivers, tmp_path):
    case = checkpoints.gptq(tmp_path / "model", sym=False)
    prompt, want = next(pair for start in range(28) if (pair := clear_reply(case, case.tokens[start : start + 20])))
    with qrun.load(compile_for_hopper(case, tmp_path), device="cuda", max_num_seqs=4) as engine:
        reply = engine.generate(prompt, max_tokens=8, temperature=0)
    assert reply == checkpoints.tokenizer().decode(want)


@pytest.mark.parametrize("family", [pytest.param(name, marks=() if name == "mistral" else slow) for name in FAMILIES])
def test_a_chunk_with_no_outputs_runs_less_and_leaves_the_same_behind(family, drivers, tmp_path):
    logits, launches = [], []
    with qrun.load(compile_graph(FAMILIES[family](), tmp_path), device="cuda", max_num_seqs=4) as engine:
        device = engine._runner.device
        for sampling in (False, True):  # in this order, so that the first finds nothing in the cache
            device.use("text")
            for new, context in ((20, 20), (2, 22)):
                device.submit(make_step(device._plan, 1, new, context, sampling))
                device.collect()
            launches.append([launch for chosen in device._program._chosen.values() for launch, _ in chosen])
            device.submit(make_step(device._plan, 1, 1, 23))
            device.collect()
            logits.append(device.logits(1))
    assert np.isfinite(logits).all() and np.array_equal(*logits)
    assert launches[0][-1].kernel.rpartition("_")[0] in ("rope", "latent_rope", "delta_decode")


@pytest.mark.skipif(cuda_driver.capabilities()[:1] != [90], reason="needs a Hopper GPU")
@pytest.mark.parametrize("family", ["llama", "hybrid"])
def test_dependent_launch_changes_no_bit(family, monkeypatch, tmp_path):
    if family == "llama":
        case = checkpoints.gptq(tmp_path / "model", hidden_size=1024, intermediate_size=4096, num_hidden_layers=4)
        artifact = compile_for_hopper(case, tmp_path)
    else:
        sizes = {"width": 1024, "hidden": 384, "layers": 4, "context": 512, "experts": 32}
        artifact = compile_graph(FAMILIES[family](routing=Routing(4, "softmax", True), **sizes), tmp_path)
    tokens, runs = np.random.default_rng(0).integers(300, size=384).tolist(), []
    for overlap in (True, False):
        monkeypatch.setattr(cuda_device, "Program", lambda *a, overlap=overlap: Program(*a, overlap=overlap))
        with qrun.load(artifact) as engine:
            runs.append([engine.logits(tokens, step=step) for step in (1, 7, 16, 40, None)])
    assert np.array_equal(*runs)


@pytest.mark.skipif(cuda_driver.capabilities()[:1] != [90], reason="needs a Hopper GPU")
def test_a_step_large_enough_for_pairs_of_blocks_matches_transformers(tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16, "max_position_embeddings": 2048}
    case = checkpoints.gptq(tmp_path / "model", group_size=128, sym=False, **sizes)
    artifact = qcompile.compile(case.path, target="sm90", output=tmp_path / "artifact", tune="off")
    tokens = np.random.default_rng(0).integers(300, size=1900).tolist()
    with qrun.load(artifact, max_num_seqs=2048, kv_cache_memory_bytes=1 << 28) as engine:
        runs = [engine.logits(tokens) for _ in range(3)]
        ran = [launch.kernel for chosen in engine._runner.device._program._chosen.values() for launch, _ in chosen]
    assert sum(name.startswith("paired_gemm") for name in ran) >= 4
    assert checkpoints.relative_errors(runs[0], case.oracle(tokens)).max() < 0.004
    assert all(np.array_equal(run, runs[0]) for run in runs)


def test_a_wrong_gpu_is_refused_by_name(drivers, monkeypatch, tmp_path):
    artifact = compile_for_hopper(checkpoints.gptq(tmp_path / "model", sym=False), tmp_path)
    plan = artifact / "targets/sm90/plan.json"
    assert json.loads(plan.read_text())["capabilities"] == [90]

    class Ampere:
        name, capability, close = "A100", 80, staticmethod(lambda: None)

    monkeypatch.setattr(cuda_device, "Driver", lambda index: Ampere)
    with pytest.raises(qrun.RunError, match="compiled for sm90, but A100 is sm80"):
        qrun.load(artifact, device="cuda")


ARCHITECTURES = sorted((Path(__file__).resolve().parents[3] / "shared/checkpoints/architectures").glob("*/case.json"))


@slow
@pytest.mark.parametrize("name", ["core/bf16-llama", *(f"architectures/{case.parent.name}" for case in ARCHITECTURES)])
def test_a_checkpoint_from_the_real_tool_conforms(name, shared, drivers, tmp_path):
    spec = importlib.util.spec_from_file_location("conformance", shared / "conformance.py")
    conformance = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(conformance)
    folder = shared / "checkpoints" / name
    conformance.build(folder, tmp_path / "artifact", target="sm90")
    error = conformance.run(folder, tmp_path / "artifact", device="cuda", max_num_seqs=4)  # raises past its limit
    assert error < 0.03 or name.startswith("architectures")
