import runpy

import pytest

CORE = ("bf16-llama", "bf16-qwen3", "gguf-legacy-llama", "gguf-split-qwen2", "gptq-w4-llama")


@pytest.mark.parametrize("case", CORE)
def test_core_checkpoints_match_their_oracles_on_the_cpu(shared, case):
    """`check` raises if prefill, decode, chunks, a ragged batch or the tokenizer is off."""
    check = runpy.run_path(str(shared / "conformance.py"))["check"]
    assert check(shared / "checkpoints" / "core" / case, target="cpu") < 0.03
