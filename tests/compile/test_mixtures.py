"""Features that meet in one model, from its files to the logits of the cpu target."""

import numpy as np
import pytest

import qcompile
import qrun
from support import schemes
from support.checkpoints import relative_errors

ODD_SIZES = {"hidden_size": 144, "intermediate_size": 208, "head_dim": 40, "vocab_size": 321}

pytestmark = pytest.mark.usefixtures("one_instruction_set")


def logits_error(case, folder, **options):
    with qrun.load(qcompile.compile(case.path, target="cpu", output=folder / "artifact", **options)) as engine:
        return max(np.median(relative_errors(engine.logits(case.tokens, step), case.logits)) for step in (None, 1))


def test_every_matrix_in_its_own_order_with_a_quantized_head(tmp_path):
    scheme = schemes.gptq(shuffled=True)
    case = schemes.quantized(tmp_path / "model", scheme, {"lm_head": scheme}, "qwen2", **ODD_SIZES)
    assert logits_error(case, tmp_path, dtype="bf16") < 0.03


def test_rounding_the_rest_of_a_model_whose_quantized_embedding_is_tied(tmp_path):
    own = {"embed_tokens": schemes.ct_int(8), "k_proj": None, "up_proj": None}
    scheme = schemes.ct_int(shuffled=True)
    case = schemes.quantized(tmp_path / "model", scheme, own, "qwen3", tie_word_embeddings=True, **ODD_SIZES)
    assert logits_error(case, tmp_path, quantize="int8") < 0.03
