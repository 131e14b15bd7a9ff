import runpy
from pathlib import Path

import pytest

CORE = ("bf16-llama", "bf16-qwen3", "gguf-legacy-llama", "gguf-split-qwen2", "gptq-w4-llama")
FORMATS = sorted(case.name for case in Path(__file__).resolve().parents[3].glob("shared/checkpoints/formats/*/"))


@pytest.mark.parametrize("case", CORE)
def test_core_checkpoints_match_their_oracles_on_the_cpu(shared, case):
    """`check` raises if prefill, decode, chunks, a ragged batch or the tokenizer is off."""
    check = runpy.run_path(str(shared / "conformance.py"))["check"]
    assert check(shared / "checkpoints" / "core" / case, target="cpu") < 0.03


@pytest.mark.parametrize("case", FORMATS)
def test_every_format_matches_its_oracle_on_the_cpu(shared, case):
    check = runpy.run_path(str(shared / "conformance.py"))["check"]
    assert check(shared / "checkpoints" / "formats" / case, target="cpu") < 0.03
