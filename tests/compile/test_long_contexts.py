"""Each family, from its files to qrun's logits, agrees with transformers over a few thousand tokens."""

import numpy as np
import pytest

import qcompile
import qrun
from qrun._devices import cuda_driver
from support import families
from support.checkpoints import relative_errors
from support.families import FAMILIES

LENGTH = 2500
NEEDS_HOPPER = pytest.mark.skipif(cuda_driver.capabilities()[:1] != [90], reason="needs a Hopper GPU")
TARGETS = ["cpu", pytest.param("sm90", marks=NEEDS_HOPPER)]
MEDIAN_LIMITS = {"cpu": 0.002, "sm90": 0.02}
# Windows span several pages and end inside one, and the long rope starts inside a step.
LONGER = {"sliding_window": 300, "original_max_position_embeddings": 1000}

pytestmark = pytest.mark.usefixtures("one_instruction_set")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_transformers(tmp_path, family, target):
    changes = {key: value for key, value in LONGER.items() if key in FAMILIES[family]}
    case = families.saved(tmp_path / "model", family, max_position_embeddings=4096, **changes)
    tokens = np.random.default_rng(1).integers(case.model.config.vocab_size, size=LENGTH).tolist()
    want, limit = case.oracle(tokens), MEDIAN_LIMITS[target]
    with qrun.load(qcompile.compile(case.path, target=target, output=tmp_path / "artifact")) as engine:
        for step in (None, 333):
            errors = relative_errors(engine.logits(tokens, step), want)
            assert np.median(errors.reshape(-1, 250), axis=1).max() < limit
            # Rounding can flip a near-tie between experts, which moves that token a long way.
            assert np.mean(errors > 4 * limit) <= (0.03 if hasattr(case.model.model.layers[-1].mlp, "experts") else 0)
