import numpy as np
import pytest

from emulator.rig import from_bits
from qcompile_kernels.cuda import rowwise
from qcompile_kernels.cuda.layout import Layout, pitch
from qrun._step import NOT_FINITE, SAMPLING
from support.graphs import F16, random_matrix

WIDTHS = (96, 321, 2152)
VOCABULARIES = (7, 4999)


@pytest.fixture(scope="module")
def rig(make_rig):
    norms = [rowwise.norm(width, "f16") for width in WIDTHS]
    permutes = [rowwise.permute(321, decode, 321)[0] for decode in (False, True)]
    permutes.append(rowwise.permute(256, True, 100)[0])
    others = [rowwise.cap(4999)[0], rowwise.embed(F16, 200, 2.5), *map(rowwise.norm_add, WIDTHS[1:])]
    return make_rig([*others, *norms, *permutes, rowwise.gate(321, "bf16", "silu"), *map(rowwise.sample, VOCABULARIES)])


def padded(values, fill=0.0):
    width = values.shape[-1]
    return np.pad(values, ((0, 0), (0, pitch(width) - width)), constant_values=fill).astype(np.float32)


@pytest.mark.parametrize("width", WIDTHS)
def test_norm_of_chosen_rows(rig, width):
    rng = np.random.default_rng(width)
    x, weight = rng.standard_normal((4, width)) * 3, rng.standard_normal((1, width))
    output = np.zeros((2, pitch(width)), np.uint16)
    rig.launch(rowwise.norm(width, "f16"), [2], padded(weight), 0.5, np.array([3, 1], np.int32), padded(x), output, 0)
    want = x / np.sqrt((x**2).mean(1, keepdims=True) + 0.5) * weight
    np.testing.assert_allclose(from_bits(output, "f16"), padded(want[[3, 1]]), rtol=2**-10, atol=1e-7)


@pytest.mark.parametrize("width", WIDTHS[1:])
def test_norm_adds_to_the_residual(rig, width):
    x, residual, weight = np.random.default_rng(width).standard_normal((3, 4, width)) * 3
    output = padded(residual)
    rig.launch(rowwise.norm_add(width), [3], padded(weight[:1]), 0.5, None, padded(x), output)
    residual[:3] += (x / np.sqrt((x**2).mean(1, keepdims=True) + 0.5) * weight[0])[:3]
    np.testing.assert_allclose(output, padded(residual), rtol=2**-20, atol=2**-18)


def test_embeddings_are_scaled(rig):
    table, tokens = random_matrix("table", 21, 200, F16, np.random.default_rng(0)).read(0, 21), [20, 3, 8]
    output, unused = np.full((3, pitch(200)), np.nan, np.float32), np.zeros(1, np.int32)
    rig.launch(rowwise.embed(F16, 200, 2.5), [3], Layout(F16).pack(table), np.array(tokens, np.int32), unused, output)
    assert np.array_equal(output, padded(table.weights()[tokens] * 2.5))


def test_the_cap_is_accurate_and_hides_no_bad_logit(rig):
    logits = np.random.default_rng(0).standard_normal((5, 4999)) * np.array([[1e-3], [30], [1e30], [1], [1]])
    logits[1] = -np.abs(logits[1])  # below the padding
    logits[3, 4998], logits[4, 0] = np.inf, np.nan
    (kernel, blocks), got = rowwise.cap(4999), padded(logits)
    rig.launch(kernel, [5, blocks], 30.0, got)
    np.testing.assert_allclose(got[:3], padded(30 * np.tanh(logits[:3] / 30)), rtol=2**-20)
    assert sample(rig, got[[0, 1, 3, 4], :4999]).tolist() == [*logits[:2].argmax(1), NOT_FINITE, NOT_FINITE]


@pytest.mark.parametrize("decode", [False, True])
def test_permute(rig, decode):
    order = np.random.default_rng(0).permutation(321).astype(np.int32)
    source = padded(np.arange(1, 643).reshape(2, 321)).astype(np.uint16)
    output = np.zeros_like(source)
    kernel, blocks = rowwise.permute(321, decode, 321)
    rig.launch(kernel, [2, blocks], order, source, output, 0)
    assert np.array_equal(output, padded(source[:, order]))


@pytest.mark.parametrize("lane_order", [0, 1])
def test_permute_fills_gaps_with_zeros(rig, lane_order):
    order = np.random.default_rng(0).permutation(np.r_[0:100, [-1] * 156]).astype(np.int32)
    source, output = np.arange(1, 257, dtype=np.uint16).reshape(2, 128), np.ones((2, 256), np.uint16)
    places = np.arange(256).reshape(-1, 4, 4, 2).swapaxes(1, 2).ravel() if lane_order else np.arange(256)
    kernel, blocks = rowwise.permute(256, True, 100)
    rig.launch(kernel, [2, blocks], order, source, output, lane_order)
    assert np.array_equal(output[:, places], np.where(order < 0, 0, source[:, places[order % 128]]))


def test_gate(rig):
    x = np.random.default_rng(0).standard_normal((3, 642)) * np.array([[1], [10], [200]])
    output = np.zeros((3, pitch(321)), np.uint16)
    rig.launch(rowwise.gate(321, "bf16", "silu"), [3, 2], padded(x), output, 0)
    want = x[:, :321] * (1 + np.tanh(x[:, :321] / 2)) / 2 * x[:, 321:]
    np.testing.assert_allclose(from_bits(output, "bf16"), padded(want), rtol=2**-7, atol=1e-9)


def sample(rig, logits, temperature=0.0, top_p=1.0, top_k=0):
    settings = np.array([(temperature, top_p, top_k, seed) for seed in range(len(logits))], SAMPLING)
    sampled = np.zeros(len(logits), np.int32)
    rig.launch(rowwise.sample(logits.shape[1]), [len(logits)], settings, padded(logits, 1e9), sampled)
    return sampled


def test_greedy_takes_the_first_best_and_reports_bad_logits(rig):
    logits = np.random.default_rng(0).standard_normal((6, 4999)) - 20
    logits[1, [4998, 77, 4100]] = 5
    logits[2, 4998] = 5
    logits[3, 4000], logits[4, 3], logits[5, 9] = np.nan, np.inf, -np.inf
    assert sample(rig, logits).tolist() == [logits[0].argmax(), 77, 4998, *[NOT_FINITE] * 3]


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "kept"),
    [
        (1, 1, 0, 7),
        (2, 1, 3, 3),
        (1, 0.75, 0, 3),
        (1, 0.9, 2, 2),
        (1, 0.75, 3, 2),
        (1, 1, 50, 7),
        (1e6, 1, 2, 2),
        (1, 1e-9, 0, 1),
    ],
)
def test_draws_follow_the_cut_softmax(rig, temperature, top_p, top_k, kept):
    probabilities, draws = np.array([0.1, 0.4, 0.02, 0.25, 0.15, 0.05, 0.03]), 4000
    want = np.where(probabilities >= np.sort(probabilities)[-kept], probabilities ** (1 / temperature), 0)
    want /= want.sum()
    counts = np.bincount(
        sample(rig, np.tile(np.log(probabilities), (draws, 1)), temperature, top_p, top_k), minlength=7
    )
    assert (np.abs(counts - want * draws) <= 4 * np.sqrt(draws * want * (1 - want))).all()


def test_top_k_keeps_ties_together(rig):
    logits = np.tile([0.0, 1, -1e-3, 0, 1, 0, -5], (400, 1))
    assert set(sample(rig, logits, 5.0, top_k=1)) == {1, 4}
    assert set(sample(rig, logits, 5.0, top_k=3)) == {0, 1, 3, 4, 5}
    assert set(sample(rig, logits, 1e-40)) == {1}
