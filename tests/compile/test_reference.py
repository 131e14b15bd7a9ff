from dataclasses import replace

import numpy as np
import pytest
import torch

from qcompile import CompileError, _checkpoint, _matrix, _threads
from qcompile._dtypes import Rounding
from qcompile._graph import Embed, Graph, Linear, Value
from qcompile._matrix import Matrix
from qcompile._reference import evaluate
from qcompile._reference.rounding import round_float
from qcompile._sample import sample_tokens
from qcompile_kernels.encoding import Block, Encoding
from support import checkpoints, schemes
from support.graphs import BF16, F32, random_graph

TOKENS = list(range(3, 300, 9))


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("llama", {"rope_parameters": checkpoints.LLAMA3_ROPE}), ("qwen2", {}), ("qwen3", {"head_dim": 64})],
)
def test_logits_and_loss_agree_with_transformers(tmp_path, architecture, config):
    case = checkpoints.gptq(tmp_path, architecture, sym=False, **config)
    reference = evaluate(_checkpoint.load(case.path).graph, case.tokens, [Rounding("int8", "f16")])
    assert checkpoints.relative_errors(reference.logits, case.logits).max() < 1e-4
    tokens = torch.tensor([case.tokens])
    assert reference.loss == pytest.approx(float(case.model(tokens, labels=tokens).loss), rel=1e-4)


def test_streaming_reads_each_matrix_once_in_small_blocks(monkeypatch):
    graph, spans = random_graph(), []
    whole, head = evaluate(graph, TOKENS), graph.operations[-1]

    def read(start, stop):
        spans.append((start, stop))
        return head.weight.read(start, stop)

    watched = replace(graph, operations=(*graph.operations[:-1], replace(head, weight=replace(head.weight, read=read))))
    monkeypatch.setattr(_matrix, "BLOCK_WEIGHTS", 64 * 70)
    streamed = evaluate(watched, TOKENS, [Rounding("int8", "f16"), Rounding("bf16", "bf16")])
    assert sorted(spans) == [(0, 70), (70, 140), (140, 210), (210, 280), (280, 300)]
    np.testing.assert_allclose(streamed.logits, whole.logits, atol=2e-5)


def test_the_result_does_not_depend_on_the_core_count(monkeypatch):
    monkeypatch.setattr(_matrix, "BLOCK_WEIGHTS", 1000)
    threads, results = torch.get_num_threads(), []
    for count in (1, 5):
        monkeypatch.setattr(_threads, "thread_count", lambda count=count: count)
        results.append(evaluate(random_graph(), TOKENS).logits)
    assert np.array_equal(*results)
    assert torch.get_num_threads() == threads


def test_rounded_passes_stray_in_proportion_to_their_precision():
    coarse, fine, exact = Rounding("bf16", "bf16"), Rounding("f16", "f16"), Rounding("int8", "f32")
    reference = evaluate(random_graph(F32), TOKENS, [coarse, fine, exact])
    errors = {r: np.median(checkpoints.relative_errors(got, reference.logits)) for r, got in reference.rounded.items()}
    assert 6 < errors[coarse] / errors[fine] < 11  # three bits
    assert errors[exact] < 1e-5  # the cpu rounds inputs only for quantized matrices


@pytest.mark.parametrize(
    ("scheme", "rounds"),
    [(schemes.gptq(shuffled=True), True), (schemes.ct_nvfp4(), True), (schemes.fp8(), False), (schemes.bnb(), False)],
)
def test_the_cpu_pass_rounds_inputs_only_for_integer_levels(tmp_path, scheme, rounds):
    graph = _checkpoint.load(schemes.quantized(tmp_path, scheme).path).graph
    reference = evaluate(graph, TOKENS, [Rounding("int8", "f32")])
    error = np.median(checkpoints.relative_errors(*reference.rounded.values(), reference.logits))
    assert 1e-3 < error < 0.05 if rounds else error < 1e-5


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("f16", torch.float16)])
def test_a_gpu_pass_rounds_a_table(name, dtype):
    table, scales = torch.tensor(schemes.NF4), np.ones((16, 1), np.float32)
    block = Block(Encoding("table", 4, 16, table=tuple(table.tolist())), np.indices((16, 16), np.uint8)[0], scales)
    ones = Block(F32, np.eye(16, dtype=np.float32))
    embedded = Embed(Value("x", 16), Matrix("table", 16, 16, F32, lambda start, stop: ones[start:stop]))
    weight = Matrix("head", 16, 16, block.encoding, lambda start, stop: block[start:stop])
    graph = Graph("levels", (embedded, Linear(Value("y", 16), embedded.output, weight, None)), 16)
    reference = evaluate(graph, [3, 4], [Rounding(name, "f32")])
    np.testing.assert_array_equal(reference.logits[0], table)
    np.testing.assert_array_equal(reference.rounded[Rounding(name, "f32")][0], table.to(dtype).float())


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.bfloat16), (11, torch.float16)])
def test_rounding_is_that_of_the_real_type(bits, dtype):
    values = torch.tensor([1.00001, -3.14159, 1234.567, 0.0, 0.0123456, 255.9999])
    assert torch.equal(round_float(values, bits), values.to(dtype).float())


@pytest.mark.parametrize(("gains", "culprit"), [({"down": np.nan}, "0.down"), ({"gate": 1e20, "up": 1e20}, "0.gated")])
def test_a_result_that_is_not_finite_names_its_operation(gains, culprit):
    with pytest.raises(CompileError, match=f"NaN or infinity in float32, first at {culprit}"):
        evaluate(random_graph(BF16, gains=gains), TOKENS)


def test_the_sample_crosses_a_page_and_stays_in_the_context_and_the_vocabulary(tiny):
    checkpoint = _checkpoint.load(tiny.path)
    tokens = sample_tokens(checkpoint)
    assert tokens[0] == checkpoints.BOS
    assert 64 < len(tokens) <= 80
    assert checkpoints.tokenizer().decode(tokens[1:]).startswith("The river rises in the hills")

    cramped = replace(
        checkpoint, graph=random_graph(vocabulary=80, context=20), text=replace(checkpoint.text, prefix_ids=[])
    )
    assert len(sample_tokens(cramped)) == 20
    assert max(sample_tokens(cramped)) < 80
