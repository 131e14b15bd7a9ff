"""Every GPU target builds here, with kernels that fit its card."""

import json
import runpy
from pathlib import Path

import pytest

import qcompile
from qcompile import CompileError, _pipeline, _program, _targets
from qcompile._reference import evaluate
from qcompile_kernels.build import build
from qcompile_kernels.cuda import attention, projection
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.cuda.tiles import Tiling
from qcompile_kernels.encoding import Encoding
from qcompile_kernels.toolchains import nvrtc
from qcompile_kernels.tuning import Card
from qrun._artifact import Artifact
from qrun._variants import Variant
from support import checkpoints
from support.cubins import resources
from support.extremes import stretched
from support.graphs import FAMILIES, delta_net
from support.marks import slow

# From the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
TARGETS = [f"sm{capability}" for capability in SHARED_KIB]
USES_STACK = ("rope", "latent_rope", "patch_rope")  # sincosf keeps a small array there, for huge angles
# Between them these have every kind of kernel and of level, on a card with bf16 and on one without.
COVERING = {
    "sm70": "bf16-gemma3-overflow",
    "sm75": "modelopt-nvfp4-qwen3-next",
    "sm80": "fp8-block-qwen3",
    "sm86": "awq-deepseek-v3",
    "sm89": "ct-fp8-dynamic-llama",
    "sm90": "gptq-w4-llama",
    "sm100": "bnb-nf4-llama",
    "sm103": "gptq-descact-gemma",
    "sm120": "gguf-q4_k_m-llama",
    "sm121": "gptoss-mxfp4",
}
CASES = {case.name: case for case in sorted(Path(__file__).resolve().parents[3].glob("shared/checkpoints/*/*/"))}


def check_fit(target, symbol, cubin, dynamic_bytes):
    found = resources(cubin, symbol)
    assert f"sm{found.capability}" == target
    assert found.static_shared_bytes + dynamic_bytes <= SHARED_KIB[found.capability] * 1024, symbol
    assert found.stack_bytes <= 32 * (symbol in USES_STACK), symbol


def check_case(shared, target, case, folder):
    runpy.run_path(str(shared / "conformance.py"))["build"](CASES[case], folder, target=target, tune_budget=0)
    plain, fp8 = (Artifact(folder).image(target, 0, Variant(fp8)) for fp8 in (False, True))
    for kernel in (plain.plan.kernels | fp8.plan.kernels).values():
        check_fit(target, kernel.symbol, (plain.kernels / kernel.file).read_bytes(), kernel.shared_bytes)


@pytest.mark.parametrize(("target", "case"), COVERING.items())
def test_a_conformance_case_builds_and_fits(shared, target, case, tmp_path):
    check_case(shared, target, case, tmp_path / "artifact")


@slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_every_conformance_case_builds_and_fits(shared, target, case, tmp_path):
    check_case(shared, target, case, tmp_path / "artifact")


@pytest.mark.parametrize("target", TARGETS)
def test_an_8b_models_busiest_kernels_fit(target):
    chip = CHIPS[target]
    down = projection.Projection(4096, 14336, Encoding("int", 4, 128, "f16"), "f16", False, "add", "silu", 4096, "f32")
    tiles = [Tiling(down).space(tokens, Card(target, chip.processors))[0] for tokens in (8, 2048)]
    heads = attention.Heads(32, 8, 128, "f16", "f16", chip=chip)
    prefill = attention.flash_ring(heads) if chip.hopper else attention.mma_flash(heads)
    kernels = [each.on(chip) for each in (*(projection.kernel(down, tile) for tile in tiles), prefill)]
    binaries = build([kernel.source for kernel in kernels])
    for kernel in kernels:
        binary = binaries[kernel.source.file]
        check_fit(target, kernel.symbol, binary.image, kernel.shared_bytes)
        assert b"mma" in binary.ptx and (b"griddepcontrol.wait" in binary.ptx) == (chip.capability >= 90)


def test_a_kernel_that_spills_is_built_again_until_it_does_not():
    p = projection.Projection(4096, 14336, Encoding("int", 4, 128, "f16"), "f16", False, "add", "silu", 4096, "f32")
    source = projection.kernel(p, projection.GemvTile(16, 8, 2, resident=4)).on(CHIPS["sm86"]).source
    assert resources(nvrtc._compile(source, 0, ()).image, "gemv").stack_bytes > 0
    assert resources(build([source])[source.file].image, "gemv").stack_bytes == 0


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        ("V100,t4,sm_80,8.6,RTX 4090", ("sm70", "sm75", "sm80", "sm86", "sm89")),
        ("GeForce RTX 3090 Ti,cpu,rtx4070 ti super", ("cpu", "sm86", "sm89")),
        ("sm_121a,12.0,b300,sm100f", ("sm100", "sm103", "sm120", "sm121")),
    ],
)
def test_names_of_cards(names, targets):
    assert _targets.parse(names) == targets


@pytest.mark.parametrize(
    ("asked", "built"),
    [("sm90", ("sm89", "sm90")), ("sm86,sm90", ("sm86", "sm90")), ("sm90,sm120", ("sm89", "sm90", "sm120"))],
)
def test_ptx_always_leaves_newer_cards_something_to_run(asked, built):
    options = _pipeline.Options.parse(asked, ptx=True)
    assert options.targets == built and bool(options.notes) == ("sm89" in built)


@pytest.mark.parametrize(
    ("release", "target", "cause"),
    [(13000, "sm70", "13.0 is too new"), (12060, "sm120", "12.6 is too old"), (12080, "sm121", "12.8 is too old")],
)
def test_a_toolchain_that_cannot_build_a_target_says_what_to_install(monkeypatch, tmp_path, release, target, cause):
    monkeypatch.setattr(nvrtc, "release", lambda: release)
    case = checkpoints.gptq(tmp_path / "model")
    with pytest.raises(CompileError, match=f"{cause} for {target}. Run: pip install nvidia-cuda-nvrtc-cu12==12.9.86"):
        qcompile.compile(case.path, target=f"sm86,{target}", output=tmp_path / "artifact")
    assert not (tmp_path / "artifact").exists()


def test_gpu_targets_share_one_copy_of_the_weights(one_instruction_set, tmp_path):
    case = checkpoints.gptq(tmp_path / "model", sym=False)
    bundle = Artifact(qcompile.compile(case.path, target="sm86,sm90,cpu", ptx=True, output=tmp_path / "bundle"))
    ampere, hopper, cpu = map(bundle.image, ("sm86", "sm90", "cpu"))
    assert ampere.weights == hopper.weights != cpu.weights and len(list(bundle.path.glob("weights/*"))) == 2
    assert max(stop for _, stop in hopper.tensors.values()) < 1.05 * bundle.report()["targets"]["sm90"]["weight_bytes"]
    assert (ampere.plan.capabilities, ampere.plan.ptx, hopper.plan.ptx) == ((86, 89), True, False)
    ptx = [path.read_text() for path in bundle.path.rglob("*.ptx")]
    kernels = ampere.plan.kernels | bundle.plan("sm86", variant=Variant(fp8=True)).kernels
    assert len(ptx) == len(kernels) and all(".target sm_86\n" in text for text in ptx)
    assert not any(kernel.overlaps for kernel in ampere.plan.kernels.values())
    assert json.loads(bundle.read("manifest.json"))["source"]["flags"]["ptx"]


@pytest.mark.parametrize("family", ["latent", "hybrid"])
def test_targets_with_other_types_never_give_one_name_to_different_bytes(family):
    graph = stretched(FAMILIES[family]())
    peaks = evaluate(graph, range(8)).peaks
    programs = [_program.prepare(graph, target, peaks=peaks) for target in ("sm75", "sm90")]
    assert [program.dtypes.cache for program in programs] == ["f16", "bf16"]
    old, new = (program.ranks[0].lowered.weights for program in programs)
    assert len(old.keys() & new.keys()) > 10
    for name in old.keys() & new.keys():
        assert [piece().tobytes() for piece in old[name].pieces] == [piece().tobytes() for piece in new[name].pieces]


def test_a_head_too_large_for_a_cards_shared_memory_is_refused():
    graph = FAMILIES["hybrid"](mixers=[lambda *given: delta_net(*given, key_size=160)], layers=1)
    _program.prepare(graph, "sm86")
    with pytest.raises(CompileError, match="key heads of size 160 are too large for sm75, whose limit is 128"):
        _program.prepare(graph, "sm75")
