import runpy
from pathlib import Path

import pytest

from support.marks import slow

CORE = ("bf16-llama", "bf16-qwen3", "gguf-legacy-llama", "gguf-split-qwen2", "gptq-w4-llama")
CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared/checkpoints"
FORMATS, ARCHITECTURES = (
    sorted(case.name for case in CHECKPOINTS.glob(f"{kind}/*/")) for kind in ("formats", "architectures")
)

pytestmark = pytest.mark.usefixtures("one_instruction_set")


@pytest.mark.parametrize("case", CORE)
def test_core_checkpoints_match_their_oracles_on_the_cpu(shared, case):
    """`check` raises if prefill, decode, chunks, a ragged batch or the tokenizer is off."""
    check = runpy.run_path(str(shared / "conformance.py"))["check"]
    assert check(shared / "checkpoints" / "core" / case, target="cpu") < 0.03


@slow
@pytest.mark.parametrize("case", FORMATS)
def test_every_format_matches_its_oracle_on_the_cpu(shared, case):
    check = runpy.run_path(str(shared / "conformance.py"))["check"]
    assert check(shared / "checkpoints" / "formats" / case, target="cpu") < 0.03


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_every_architecture_matches_its_oracle_on_the_cpu(shared, case):
    check = runpy.run_path(str(shared / "conformance.py"))["check"]
    assert check(shared / "checkpoints" / "architectures" / case, target="cpu") < 0.1  # each case has a tighter limit
