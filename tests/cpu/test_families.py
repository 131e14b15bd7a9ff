"""A whole graph of every family, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from cpu import rig
from cpu.rig import every_set, open_runner
from qcompile._program import prepare
from qcompile._reference import evaluate
from qcompile_kernels.cpu.library import MACHINES
from support.graphs import F16, FAMILIES

TOKENS = np.random.default_rng(0).integers(300, size=100).tolist()


@pytest.fixture(scope="module")
def graphs():
    """Unquantized, so that no rounding to int8 hides a small fault."""
    graphs = {name: make(F16, encodings={}) for name, make in FAMILIES.items()}
    return graphs | {"quantized-hybrid": FAMILIES["hybrid"]()}


@pytest.fixture(scope="module")
def stages(graphs):
    return {name: prepare(graph, "cpu").ranks[0].stages for name, graph in graphs.items()}


@pytest.fixture(scope="module")
def images(graphs, stages, tmp_path_factory):
    images = rig.make_images(stages, tmp_path_factory.mktemp("families"))
    return {
        name: replace(image, plan=image.plan._replace(long_rope=graphs[name].long_rope))
        for name, image in images.items()
    }


@pytest.fixture(scope="module")
def wanted(graphs):
    return {name: evaluate(graph, TOKENS).logits for name, graph in graphs.items()}


@every_set
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_agrees_with_the_reference(images, wanted, instructions, family):
    got = open_runner(images[family], instructions).logits(TOKENS)
    assert rig.row_errors(got, wanted[family]).max() < 2 * 2**-10  # the cache is f16


@every_set
def test_a_quantized_model_agrees_as_far_as_int8_allows(images, wanted, instructions):
    """The median, because rounding turns a few near-ties between experts."""
    got = open_runner(images["quantized-hybrid"], instructions).logits(TOKENS)
    assert np.median(rig.row_errors(got, wanted["quantized-hybrid"])) < 0.04


@pytest.mark.parametrize("family", [*FAMILIES, "quantized-hybrid"])
def test_batching_changes_no_bit(images, family):
    rig.assert_batching_changes_no_bit(images[family], None, [TOKENS, TOKENS[60:], TOKENS[:1]])


@pytest.mark.parametrize("machine", MACHINES)
def test_every_kernel_builds_for_every_instruction_set(stages, tmp_path, machine):
    rig.make_images(stages, tmp_path, machine)
    assert all((tmp_path / each.file).stat().st_size for each in MACHINES[machine])
