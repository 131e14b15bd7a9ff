import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import qrun
from qrun import RunError, _devices
from support.checkpoints import BOS, EOS, relative_errors, tokenizer
from support.serving import MARGIN


def oracle_reply(case, prompt, most):
    """transformers' greedy tokens, up to the first near-tie."""
    reply = []
    while len(reply) < most:
        logits = case.oracle(prompt + reply)[-1]
        second, best = np.sort(logits)[-2:]
        if best - second < MARGIN or logits.argmax() == EOS:
            break
        reply.append(int(logits.argmax()))
    return reply


def test_greedy_replies_are_those_of_transformers(engine, case):
    compared = 0
    for text in ("hello", "the cat", "in there at all", "w", "12345", "on and on"):
        messages = [{"role": "user", "content": text}]
        chat = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        raw_ids = [BOS, *tokenizer().encode(text).ids]
        for prompt, ids in ((text, raw_ids), (raw_ids, raw_ids), (messages, tokenizer().encode(chat).ids)):
            if want := oracle_reply(case, ids, 12):
                assert engine.generate(prompt, max_tokens=len(want), temperature=0) == tokenizer().decode(want)
                compared += len(want)
    assert compared > 40


def test_a_seed_repeats_a_reply_and_no_seed_does_not(engine):
    def reply(seed):
        return engine.generate("hello", max_tokens=20, temperature=1, seed=seed, ignore_eos=True)

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(reply, [5] * 4))) == 1
    assert len({reply(5), reply(6), reply(None), reply(None), reply(-1), reply(-1)}) == 6


def test_token_ids_come_in_any_ordered_form_and_no_other(engine):
    torch = pytest.importorskip("torch")
    ids = [9, 4, 7]
    logits, text = engine.logits(ids), engine.generate(ids, 5, 0)
    for form in (tuple, iter, np.uint16, torch.tensor):
        assert (engine.logits(form(ids)) == logits).all() and engine.generate(form(ids), 5, 0) == text
    assert [each.shape[0] for each in engine.logits_batch([[], ids], step=np.array([1, 2]))] == [0, 3]
    for wrong in (set(ids), dict.fromkeys(ids), bytearray(ids), np.array(9), None):
        for call in (engine.logits, engine.logits_batch, engine.generate):
            with pytest.raises(RunError, match="must be a"):
                call(wrong)
    with pytest.raises(RunError, match="step must be"):
        engine.logits(ids, step=np.array(2))
    with pytest.raises(RunError, match="ignore_eos must be"):
        engine.generate(ids, ignore_eos="false")


def test_a_loaded_artifact_may_be_moved_or_deleted(artifact, engine, tmp_path):
    copy = shutil.copytree(artifact, tmp_path / "copy")
    with qrun.load(copy, threads=1) as loaded:
        shutil.rmtree(copy.rename(tmp_path / "moved"))
        assert loaded.generate("hello", 12, 0) == engine.generate("hello", 12, 0)


@pytest.mark.parametrize("kept", [1, 0.5])
def test_weights_that_are_overwritten_in_use_give_an_error_and_no_answer(artifact, tmp_path, kept):
    (weights,) = shutil.copytree(artifact, tmp_path / "copy").glob("weights/*")
    with qrun.load(tmp_path / "copy", threads=1) as loaded:
        weights.write_bytes(bytes(int(kept * weights.stat().st_size)))
        with pytest.raises(RunError, match="was modified while it was in use"):
            loaded.generate("hello", 12, 0)


def test_sampling_defaults_come_from_the_checkpoint(engine, without_template):
    greedy = engine.generate("hello", max_tokens=20, temperature=0)
    with qrun.load(without_template, threads=1) as top_k_of_one:
        assert top_k_of_one.generate("hello", max_tokens=20) == greedy
        assert top_k_of_one.generate("hello", max_tokens=20, top_k=0, seed=1) != greedy


def test_small_limits_change_no_logits_and_still_run_the_self_test(artifact, case):
    with qrun.load(artifact, max_model_len=48, max_num_seqs=1, max_num_batched_tokens=5, threads=1) as small:
        assert small._self_test.tokens > 48
        for got in small.logits_batch([np.array(case.tokens)] * 2):
            assert relative_errors(got, case.logits).max() < 0.03
        with pytest.raises(RunError, match="maximum context length is 48 tokens"):
            small.logits([1] * 49)
        with pytest.raises(RunError, match="maximum context length is 48 tokens"):
            small.generate([1] * 48)
    with pytest.raises(RunError, match="closed"):
        small.logits([1])


def test_the_context_is_lowered_to_the_cache_unless_it_was_asked_for(artifact, monkeypatch, caplog):
    open_device = _devices.open_device

    def with_little_memory(image, name, limits):
        device = open_device(image, name, limits)
        device.pages = 128 // image.plan.caches["kv"].page_tokens
        return device

    monkeypatch.setattr(_devices, "open_device", with_little_memory)
    with qrun.load(artifact, threads=1) as lowered, pytest.raises(RunError, match="length is 128 tokens"):
        lowered.logits([1] * 129)
    assert "from the model's 512 tokens to the 128" in caplog.text
    with pytest.raises(RunError, match="Use --max-model-len 128 or less"):
        qrun.load(artifact, max_model_len=129, threads=1)
    with pytest.raises(RunError, match="Use 512 or less"):
        qrun.load(artifact, max_model_len=513)


def test_ctrl_c_inside_a_step_leaves_the_engine_usable(engine, monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    want, device = engine.generate("hello", max_tokens=5, temperature=0), engine._runner.device
    submit = device.submit
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device, "submit", lambda step: (os.kill(os.getpid(), signal.SIGINT), submit(step)))
        engine.generate("hello", ignore_eos=True)
    assert engine.generate("hello", max_tokens=5, temperature=0) == want
    assert engine._runner.cache.idle


def test_logits_that_are_not_finite_are_an_error(engine, monkeypatch):
    collect = engine._runner.device.collect
    monkeypatch.setattr(engine._runner.device, "collect", lambda: np.full_like(collect(), -1))
    with pytest.raises(RunError, match="NaN"):
        engine.generate("hello")


@pytest.mark.parametrize(
    ("targets", "gpus", "device", "outcome"),
    [
        (["cpu", "sm90"], [90], None, ("sm90", "cuda:0")),
        (["cpu", "sm90"], [80, 90], None, ("sm90", "cuda:1")),
        (["cpu", "sm90"], [90], "cpu", ("cpu", "cpu")),
        (["cpu", "sm90"], [], "cuda", ("sm90", "cuda:0")),
        (["sm80", "sm90"], [80, 90], "cuda:1", ("sm90", "cuda:1")),
        (["sm90"], [90], "cpu", "--target cpu"),
        (["cpu"], [], "cuda", "cannot run on a GPU"),
        (["cpu"], [], "tpu", "Use cpu, cuda or cuda:N"),
        (["sm90"], [90, 90], "cuda:0,cuda:1", "several devices"),
    ],
)
def test_choice_of_device(monkeypatch, targets, gpus, device, outcome):
    def plan(target):
        return SimpleNamespace(capabilities=(int(target[2:]),), ptx=False)

    monkeypatch.setattr("qrun._devices.cuda_driver.capabilities", lambda: gpus)
    built = SimpleNamespace(path="model", targets=targets, plan=plan)
    if isinstance(outcome, tuple):
        assert _devices.choose(built, device) == outcome
    else:
        with pytest.raises(RunError, match=outcome):
            _devices.choose(built, device)


def test_the_runtime_imports_no_compiler_and_little_until_it_is_used(artifact):
    program = """
import importlib, pkgutil, sys
def loaded(*names): return [name for name in sys.modules if name.startswith(names)]
import qrun, qrun._cli, qrun._server.start
assert not loaded("numpy", "aiohttp", "tokenizers", "jinja2"), loaded("numpy", "aiohttp", "tokenizers", "jinja2")
qrun.load(sys.argv[1]).generate([{"role": "user", "content": "hello"}], max_tokens=2)
for module in pkgutil.walk_packages(qrun.__path__, "qrun."):
    if module.name != "qrun.__main__":
        importlib.import_module(module.name)
assert not loaded("torch", "triton", "qcompile"), loaded("torch", "triton", "qcompile")
"""
    result = subprocess.run([sys.executable, "-c", program, artifact], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_an_fp8_cache_holds_twice_the_tokens_in_the_same_memory(artifact):
    held = {}
    for dtype in ("auto", "fp8"):
        with qrun.load(artifact, threads=1, kv_cache_memory_bytes=1 << 20, kv_cache_dtype=dtype) as engine:
            held[dtype] = engine._runner.cache.kv.pages
    assert held["fp8"] == 2 * held["auto"]
