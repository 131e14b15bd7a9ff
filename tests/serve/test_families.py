"""Windows, seats and the long rope on the real CPU device, in pools that are nearly too small."""

import re
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import qrun
from qcompile import _checkpoint, _pipeline
from qcompile._progress import Progress
from qrun import RunError, _bench, _info
from qrun._artifact import Artifact
from qrun._devices import cpu
from qrun._options import Options
from qrun._pages import divide_memory
from qrun._request import Request
from qrun._start import start
from support.graphs import F16, FAMILIES, attention, delta_net, random_graph

ATTENTION = partial(attention, long=True)
GRAPHS = {
    "mistral": lambda: FAMILIES["mistral"](F16, layers=1, context=2048),
    "dense": lambda: random_graph(F16, mixers=[ATTENTION], layers=1),
    "everything": lambda: random_graph(
        F16, mixers=[partial(ATTENTION, window=21), delta_net, ATTENTION], layers=3, long_rope=90
    ),
}

pytestmark = pytest.mark.usefixtures("one_instruction_set")


@pytest.fixture(scope="module")
def built(case, tmp_path_factory):
    @cache
    def build(name):
        checkpoint = replace(_checkpoint.load(case.path), graph=GRAPHS[name]())
        options = _pipeline.Options(("cpu",), tmp_path_factory.mktemp("family") / "artifact")
        return _pipeline.compile_checkpoint(checkpoint, options, Progress()).path

    return build


def give_room(monkeypatch, room):
    monkeypatch.setattr(cpu, "divide_memory", lambda plan, limits, _: divide_memory(plan, limits, room))


def give_shares(monkeypatch, **shares):
    monkeypatch.setattr(cpu, "divide_memory", lambda *arguments: divide_memory(*arguments)._replace(**shares))


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("mistral", {"window_pages": 12}),
        ("everything", {"pages": 11, "seats": 3}),
        ("everything", {"window_pages": 6, "seats": 3}),
    ],
)
def test_crowded_generation_takes_the_best_of_each_lone_forward_pass(built, monkeypatch, name, shares):
    rng = np.random.default_rng(0)
    shapes = [(5, 100), (9, 60), (20, 80), (120, 10), (90, 5), (3, 30)]
    requests = [Request(rng.integers(300, size=prompt).tolist(), new) for prompt, new in shapes]
    replies = [[] for _ in requests]
    with qrun.load(built(name), threads=1) as roomy:
        give_shares(monkeypatch, **shares)
        with qrun.load(built(name), threads=1, max_model_len=140, max_num_batched_tokens=40) as tight:
            runner = tight._runner
            for key, request in enumerate(requests):
                runner.scheduler.add(key, request)
            while runner.scheduler.busy:
                for key, token, _ in runner.advance():
                    replies[key].append(token)
            assert runner.scheduler.preemptions and runner.cache.idle
        for request, reply in zip(requests, replies, strict=True):
            tokens = request.prompt + reply
            logits = roomy.logits(tokens[:-1])
            logits[:90] = roomy.logits(tokens[:-1][:90])  # what each of these saw was short enough for the short rope
            logits = logits[len(request.prompt) - 1 :]
            assert len(reply) == request.max_tokens
            assert (logits.max(axis=1) - logits[range(len(reply)), reply]).max() < 0.01


@pytest.mark.parametrize("name", ["dense", "mistral", "everything"])
def test_a_cached_turn_gives_the_tokens_and_logprobs_of_an_uncached_one(built, name):
    def turns(caching):
        runner, _ = start(Artifact(built(name)), Options(threads=1, max_model_len=256, prefix_caching=caching))
        rng, text, results = np.random.default_rng(2), [], []
        for kept, new in ((0, 100), (140, 9), (97, 20)):  # the last turn drops the first reply
            text = text[:kept] + rng.integers(300, size=new).tolist()
            runner.scheduler.add(0, Request(text.copy(), 40, logprobs=0))
            cached, logprobs = None, []
            while runner.scheduler.busy:
                for _, token, _ in runner.advance():
                    notes = runner.scheduler.take_notes()
                    cached = notes.prefills[0].cached_tokens if notes.prefills else cached
                    logprobs.append(notes.logprobs[0][0].chosen)
                    text.append(token)
            results.append((cached, text, logprobs))
        runner.device.close()
        return zip(*results, strict=True)

    (cached, texts, logprobs), (uncached, want_texts, want_logprobs) = turns(True), turns(False)
    assert cached == (0, 128, 80 if name == "everything" else 96) and uncached == (0, 0, 0)
    assert texts == want_texts and np.abs(np.subtract(logprobs, want_logprobs)).max() < 0.01


def test_a_context_of_many_windows_runs_in_the_memory_of_two(built, monkeypatch):
    artifact, tokens = Artifact(built("mistral")), np.random.default_rng(1).integers(300, size=2048)
    with qrun.load(artifact.path, threads=1) as roomy:
        want = roomy.logits(tokens)
    give_room(monkeypatch, 140 * artifact.report()["targets"]["cpu"]["window_bytes_per_token"])
    with qrun.load(artifact.path, threads=1, max_model_len=2048) as tight:
        assert np.abs(tight.logits(tokens) - want).max() < 0.01


def test_scarce_memory_lowers_the_seats_and_the_refusal_names_what_fits(built, monkeypatch, caplog):
    artifact = Artifact(built("everything"))
    target = artifact.report()["targets"]["cpu"]
    give_room(monkeypatch, 12 * target["state_bytes"])
    with qrun.load(artifact.path, threads=1) as engine:
        seats = engine._runner.limits.sequences
    assert 3 <= seats < 12 and f"--max-num-seqs is lowered from 64 to {seats}," in caplog.text
    with pytest.raises(RunError, match=f"recurrent state for only {seats} sequences"):
        _bench.measure(artifact, Options(threads=1), _bench.Shape(8, 2, seats + 1), 0, 0)

    give_room(monkeypatch, target["state_bytes"] + 150 * 2 * target["cache_bytes_per_token"])
    with pytest.raises(RunError, match="does not fit") as refusal:
        qrun.load(artifact.path, threads=1, max_model_len=256)
    longest = int(re.search(r"Use --max-model-len (\d+) or less", str(refusal.value))[1])
    with qrun.load(artifact.path, threads=1, max_model_len=longest) as engine:
        assert np.isfinite(engine.logits([7] * longest)).all()
        engine.generate([7] * 60, ignore_eos=True)


def test_info_and_bench_count_the_window_and_the_state(built):
    artifact = Artifact(built("everything"))
    target = artifact.report()["targets"]["cpu"]
    line = r"256 B of cache a token \(128 B in FP8\), 256 B of cache for each of the last 21 tokens, "
    line += r"[\d.]+ kB of state a sequence"
    assert re.search(line, _info.describe(_info.gather(artifact)))
    figures = _bench.measure(artifact, Options(threads=1), _bench.Shape(100, 3, 1), 0, 0)
    read = target["weight_bytes_per_token"] + 256 * (102 + 21) + target["state_bytes"]
    assert figures["decode_bytes_per_second"] * figures["decode_step_seconds"] == pytest.approx(read)


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("window_slots", lambda slots: slots + (1 << 20), "window slot lies"),
        ("window_slots", lambda slots: slots[:-1], "window slots, and needs"),
        ("window_pages", lambda pages: pages - 1000, "window page lies"),
        ("window_pages", lambda pages: pages[:-1], "window page table entry"),
        ("window_page_starts", lambda starts: starts - 1, "window page table entry"),
        ("seats", lambda seats: seats + (1 << 20), "seat lies"),
        ("seats", lambda seats: seats[:1], "seats, and needs"),
        ("seats", np.zeros_like, "two sequences one seat"),
        ("starts", lambda starts: starts + 1, "starts do not rise"),
        ("starts", lambda starts: starts * np.int32([1, 3, 1]), "starts do not rise"),
        ("long_ropes", lambda ropes: ropes + 2, "choice of rope"),
        ("long_ropes", lambda ropes: ropes[:0], "long_ropes, and needs"),
    ],
)
def test_an_index_out_of_range_never_reaches_a_kernel(built, field, change, message):
    with qrun.load(built("everything"), threads=1) as engine:
        device, steps = engine._runner.device, []
        submit, device.submit = device.submit, lambda step: (steps.append(step), submit(step))
        engine.logits_batch([[1] * 62] * 2, [60])
        with pytest.raises(RunError, match=message):
            submit(replace(steps[-1], **{field: change(getattr(steps[-1], field))}))
