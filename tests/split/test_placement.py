"""Which GPUs the ranks get. The cards are made up."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from qcompile_kernels.cuda.chips import CHIPS
from qrun import RunError, _devices
from qrun._devices import cuda_driver, nccl
from qrun._plan import Plan
from qrun._ranks import placement
from qrun._split import Split


@pytest.fixture
def choose(monkeypatch):
    def choose(targets, gpus, device=None):
        monkeypatch.setattr(cuda_driver, "capabilities", lambda: gpus)
        artifact = SimpleNamespace(
            path=Path("model"),
            split=Split(2),
            targets=targets.split(","),
            plan=lambda target: Plan(target, 8, 8, {}, {}, {}, {}, CHIPS[target].runs_on),
            manifest={},
        )
        return placement.choose(artifact, device)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return choose


@pytest.mark.parametrize(
    ("targets", "gpus", "device", "target", "devices"),
    [
        ("sm86", [86, 86, 86], None, "sm86", "cuda:0 cuda:1"),
        ("sm86", [75, 86, 86], "cuda", "sm86", "cuda:1 cuda:2"),
        ("sm86,sm89", [89, 86], None, "sm86", "cuda:0 cuda:1"),
        ("sm86,sm89", [86, 89, 89], None, "sm89", "cuda:1 cuda:2"),
        ("sm86", [86, 86, 86], "cuda:2, cuda:0", "sm86", "cuda:2 cuda:0"),
        ("sm90", [90], "cuda:0,cuda:0", "sm90", "cuda:0 cuda:0"),
        ("cpu,sm86", [86, 86], "cpu", "cpu", "cpu cpu"),
        ("cpu,sm86", [], None, "cpu", "cpu cpu"),
    ],
)
def test_all_ranks_run_one_target(choose, targets, gpus, device, target, devices):
    assert choose(targets, gpus, device) == (target, devices.split())


@pytest.mark.parametrize(
    ("targets", "gpus", "device", "words"),
    [
        ("sm86", [86], None, "with --tp 2, so it needs 2 GPUs, but 1 was found"),
        ("cpu,sm86", [86], None, "needs 2 GPUs, but 1 was found"),
        ("sm86", [], None, "needs 2 GPUs, but 0 were found"),
        ("sm86", [86, 86], "cuda:1", "needs 2 GPUs, but --device names 1"),
        ("sm86", [86, 86], "cuda:0,cuda:1,cuda:0", "--device names 3"),
        ("sm86", [86, 86], "cuda:0,cuda:2", "There is no GPU 2: 2 were found"),
        (
            "sm86,sm90",
            [86, 90],
            None,
            "cuda:0 is sm86, cuda:1 is sm90. Compile the model again with --target sm86 --ptx",
        ),
        ("sm86", [86, 75], "cuda:0,cuda:1", "but cuda:1 is sm75"),
        ("sm86", [86, 86], "cuda:0,cpu", "Unknown device"),
        ("sm86", [86, 86], "0,1", "Unknown device '0'"),
        ("sm86", [86, 86], "cpu", "cannot run on the CPU"),
    ],
)
def test_too_few_or_the_wrong_devices_are_refused(choose, targets, gpus, device, words):
    with pytest.raises(RunError, match=words):
        choose(targets, gpus, device)


def test_a_refusal_names_what_hides_cards(choose, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(RunError, match="1 was found with CUDA_VISIBLE_DEVICES=3"):
        choose("sm86", [86])


def test_a_list_of_devices_needs_a_split_artifact():
    with pytest.raises(RunError, match=r"not split\. Choose one of them, or compile it with --tp 2"):
        _devices.gpu_index("cuda:0,cuda:1")


def test_missing_nccl_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(nccl, "_candidates", lambda: [str(tmp_path / "libnccl.so.2")])
    with pytest.raises(RunError, match="pip install nvidia-nccl-cu12"):
        nccl.Nccl(Split(2), 0)
