"""Whole models for the cards that have no wgmma. A Hopper GPU runs their PTX."""

from dataclasses import replace

import numpy as np
import pytest

import qcompile
import qrun
from emulator.rig import ON_GPU
from qcompile import _checkpoint, _pipeline
from qcompile._dtypes import Rounding
from qcompile._graph import Routing
from qcompile._progress import Progress
from qcompile._reference import evaluate
from qcompile_kernels.cuda.chips import HOPPER, Chip
from qrun._artifact import Artifact
from qrun._devices import cuda as cuda_device
from qrun._devices.cuda_program import Program
from qrun._routes import Replay
from support import checkpoints
from support.editing import edit_tensors
from support.extremes import stretched
from support.graphs import FAMILIES
from support.marks import slow


def compile_graph(graph, target, folder, ptx=True):
    checkpoint = replace(_checkpoint.load(checkpoints.safetensors(folder / "model").path), graph=graph)
    options = _pipeline.Options((target,), folder / "artifact", ptx=ptx)
    return _pipeline.compile_checkpoint(checkpoint, options, Progress()).path


def test_a_checkpoint_that_overflows_f16_matches_transformers_on_a_t4(drivers, tmp_path):
    case, large = checkpoints.safetensors(tmp_path / "model", num_hidden_layers=1), 2.0**18
    factors = {"self_attn.v_proj": large, "self_attn.o_proj": 1 / large, "mlp.down_proj": 1 / large}
    factors |= {"post_attention_layernorm": large, "mlp.gate_proj": 1 / large}
    changes = {f"model.layers.0.{name}.weight": lambda weights, by=by: weights * by for name, by in factors.items()}
    edit_tensors(case.path, changes)
    artifact = qcompile.compile(case.path, target="t4", dtype="bf16", ptx=True, output=tmp_path / "artifact")
    with qrun.load(artifact, device="cuda", max_num_seqs=4) as engine:
        got = engine.logits(case.tokens, step=[35, 9, 1, 1, 2])
    assert checkpoints.relative_errors(got, case.logits).max() < 0.004
    assert "using f16 despite --dtype bf16, because sm75 has no bf16" in Artifact(artifact).report()["warnings"][-1]


@slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", ["sm70", "sm75", "sm86"])
def test_a_family_far_outside_f16_matches_the_reference(target, family, drivers, tmp_path):
    graph, tokens = stretched(FAMILIES[family]()), np.random.default_rng(0).integers(300, size=80).tolist()
    dtype = "bf16" if target == "sm86" else "f16"
    reference = evaluate(graph, tokens, [Rounding(dtype, dtype)])
    want, (rounded,) = reference.logits, reference.rounded.values()
    choices = [routed[0][0] for routed in reference.routed]
    with qrun.load(compile_graph(graph, target, tmp_path), device="cuda", max_num_seqs=4) as engine:
        device = engine._runner.device

        def impose(logits):
            return Replay(device, device._plan).run(choices, logits)[0] if choices else logits()

        chunked = impose(lambda: engine.logits(tokens, step=[45, 18, 12, 2, 1, 1, 1]))
        ragged = impose(lambda: engine.logits_batch([tokens[:5], tokens[:70], tokens[:16]]))
    limit = 3 * checkpoints.relative_errors(rounded, want).max()  # what 16 bits between the stages do by themselves
    for got in (chunked, *ragged):
        assert checkpoints.relative_errors(got, want[: len(got)]).max() < limit


@pytest.mark.skipif(not ON_GPU, reason="needs a Hopper GPU")
def test_blackwells_kernels_give_the_same_bits_with_dependent_launch(monkeypatch, tmp_path):
    """Their source is built for Hopper, which has dependent launch too."""
    monkeypatch.setattr(Chip, "architecture", HOPPER.architecture)
    monkeypatch.setattr(Chip, "runs_on", (90,))
    sizes = {"width": 1024, "hidden": 384, "layers": 4, "context": 512, "experts": 32}
    graph = FAMILIES["hybrid"](routing=Routing(4, "softmax", True), **sizes)
    artifact, runs = compile_graph(graph, "sm120", tmp_path, ptx=False), []
    kernels = Artifact(artifact).image("sm120").plan.kernels.values()
    assert all(kernel.overlaps for kernel in kernels) and {"mma_gemm", "mma_flash"} < {k.symbol for k in kernels}
    tokens = np.random.default_rng(0).integers(300, size=384).tolist()
    for overlap in (True, False):
        monkeypatch.setattr(cuda_device, "Program", lambda *a, overlap=overlap: Program(*a, overlap=overlap))
        with qrun.load(artifact, max_num_seqs=4, kv_cache_memory_bytes=1 << 28) as engine:
            runs.append([engine.logits(tokens, step=step) for step in (1, 7, 16, 40, None)])
    assert np.array_equal(*runs)
