"""SmolLM2-135M-Instruct against transformers' float32 results. The GGUF cases need QCOMPILE_TEST_GGUFS to name a
folder with smollm2-q8_0.gguf, smollm2-q4_k_m.gguf and smollm2-q4_0.gguf."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import qcompile
import qrun
from qrun._artifact import Artifact

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {
    "bf16": (MODEL, None, 0.03),
    "int8": (MODEL, "int8", 0.065),
    "Q8_0": ("smollm2-q8_0.gguf", None, 0.065),
    "Q4_K_M": ("smollm2-q4_k_m.gguf", None, 0.22),
    "Q4_0": ("smollm2-q4_0.gguf", None, 0.44),
}

pytestmark = pytest.mark.usefixtures("one_instruction_set")


def find(name):
    if name != MODEL:
        path = Path(os.environ.get("QCOMPILE_TEST_GGUFS", "")) / name
        return path if path.is_file() else pytest.skip(f"set QCOMPILE_TEST_GGUFS to a folder that has {name}")
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(MODEL, "config.json")
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")
    return MODEL


@pytest.mark.parametrize("case", CASES)
def test_token_ids_drift_and_replies(shared, tmp_path, case):
    name, quantize, limit = CASES[case]
    path = qcompile.compile(find(name), target="cpu", output=tmp_path / "artifact", quantize=quantize)
    assert Artifact(path).report()["warnings"] == []
    reference = np.load(shared / "real" / "reference.npz")
    odds = np.exp(reference["top_logprobs"])
    with qrun.load(path) as engine:
        assert engine._self_test.error < 0.6 * engine._self_test.limit
        for sample in json.loads((shared / "real" / "tokenization.json").read_bytes())["cases"]:
            assert engine.tokenize(sample["text"]) == sample["ids"]
        for step in (None, 1):
            logits = engine.logits(reference["tokens"].tolist(), step=step).astype(np.float64)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            differences = np.abs(np.take_along_axis(logits, reference["top_ids"], 1) - reference["top_logprobs"])
            drift = np.average(differences, weights=odds)
            print(f"{case}, step {step}: drift {drift:.4f}")
            assert drift < limit
        if case == "bf16":
            for chat in json.loads((shared / "real" / "reference.json").read_bytes())["chats"]:
                logits = engine.logits(chat["prompt_ids"] + chat["reply_ids"][:-1])[len(chat["prompt_ids"]) - 1 :]
                clear = np.array(chat["top2_margins"]) > 0.03
                assert np.array_equal(logits.argmax(axis=1)[clear], np.array(chat["reply_ids"])[clear])
