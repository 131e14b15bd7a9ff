"""Everything that qrun._choices describes, against float64 NumPy. The CPU runs the same tests as sm90."""

from array import array
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import qcompile
import qrun
from cpu import rig
from emulator.driver import EmulatedDriver
from qcompile._targets import cuda as cuda_target
from qrun._batch import Batch
from qrun._devices import cuda, cuda_driver
from qrun._devices.cpu import CpuDevice
from qrun._errors import RunError
from qrun._request import Request, Sampling
from qrun._sampler import Tallies
from qrun._step import NOT_FINITE, Limits
from support import checkpoints
from support.marks import slow

PEAKED, TIED, NEGATIVE, EXTREME, NAN, INFINITE, MINUS_INFINITE, BUNCHED = range(8)
BAD_ID, BARRED = 333, np.finfo(np.float32).min


def _wide():
    """Wide enough for a GPU's threads to take several turns, and no multiple of any vector."""
    rows = np.random.default_rng(0).standard_normal((8, 20483), np.float32) * 3
    rows[TIED] = np.minimum(np.round(rows[TIED]), 10)
    rows[NEGATIVE] = rows[NEGATIVE] / 3 - 50  # all below the zeros that pad a row
    rows[EXTREME, [5, 700]] = -3e38, 3e38
    rows[[NAN, INFINITE, MINUS_INFINITE], BAD_ID] = np.nan, np.inf, -np.inf
    rows[BUNCHED, np.arange(0, 20483, 4096)[:, None] + np.arange(3)] = 30, 31, 30  # one thread's, with the last id
    rows[BUNCHED, 100:110] = 30  # so that the top 20 end among equals
    return rows


# After token i, a model's logits are row i of its table.
MODELS = {"wide": _wide(), "chain": np.random.default_rng(1).standard_normal((13, 13), np.float32) * 2}


def stages(name):
    return [rig.feed(MODELS[name], "logits")]


@pytest.fixture(scope="module")
def cpu_images(tmp_path_factory):
    return rig.make_images({name: stages(name) for name in MODELS}, tmp_path_factory.mktemp("cpu"))


@pytest.fixture(scope="module", params=["sm90", *rig.INSTRUCTION_SETS])
def open_model(request, tmp_path_factory):
    """Takes a name from MODELS, Limits, and any changes to the plan."""
    target, devices = request.param, []
    with pytest.MonkeyPatch.context() as patch:
        if target == "sm90":
            folder = tmp_path_factory.mktemp("sm90")
            lowered = {name: cuda_target.lower(stages(name)) for name in MODELS}
            sources = [source for each in lowered.values() for source in each.sources]
            binaries = rig._build(sources, folder)
            images = {name: rig._image(each, binaries, folder / name) for name, each in lowered.items()}
            if cuda_driver.capabilities()[:1] != [90]:
                driver = EmulatedDriver(sources, folder)
                patch.setattr(cuda, "Driver", lambda index: driver)
        else:
            images = request.getfixturevalue("cpu_images")
            if not (images["wide"].kernels / f"{target}.so").exists():
                pytest.skip(f"this processor has no {target}")

        def open_device(name, limits, **changes):
            image = replace(images[name], plan=images[name].plan._replace(**changes))
            devices.append(cuda.CudaDevice(image, limits) if target == "sm90" else CpuDevice(image, limits, target))
            return devices[-1]

        yield open_device
    for device in devices:
        device.close()


def bitmask(allowed):
    """Its spare bits are set, and must not let padding through."""
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32), constant_values=True), bitorder="little").view("<u4")


def adjusted(row, request, reply, allowed=None):
    how, x = request.sampling, row.astype(np.float64)
    for token, amount in how.bias:
        x[token] += amount
    for token in set(request.prompt + reply):
        x[token] = x[token] / how.repetition_penalty if x[token] > 0 else x[token] * how.repetition_penalty
    for token in set(reply):
        x[token] -= how.frequency_penalty * reply.count(token) + how.presence_penalty
    if allowed is not None:
        x[~allowed] = -np.inf
    elif len(reply) < request.min_tokens:
        x[list(request.stop_ids)] = -np.inf
    if how.temperature:
        x[np.exp((x - x.max()) / how.temperature) < how.min_p] = -np.inf
    return x


def assert_logprobs(got, row, token, listed):
    want = row.astype(np.float64) - row.max()
    want = np.maximum(want - np.log(np.exp(want).sum()), BARRED)
    assert [id for id, _ in got.top] == np.argsort(-row, kind="stable")[:listed].tolist()
    for id, logprob in ((token, got.chosen), *got.top):
        assert logprob == pytest.approx(want[id], rel=1e-6, abs=3e-6)


class Bench:
    def __init__(self, open_model, name, sequences):
        limits = Limits(sequences, sequences, sequences, 64, threads=2)
        self.table, self.device = MODELS[name], open_model(name, limits)
        self.tallies = Tallies(limits, self.table.shape[1])

    def batch(self):
        return Batch(SimpleNamespace(kv=SimpleNamespace(page_tokens=rig.PAGE_TOKENS), plain=True))

    def add(self, batch, token, position):
        """No layer reads the cache, so the page table is only there to pass the checks."""
        batch.add_token(token, position, array("i", [0] * 4))

    def draw(self, cases):
        """Each case is a request, its reply so far, and perhaps which ids are allowed."""
        batch = self.batch()
        for seed, (request, reply, allowed) in enumerate(cases):
            tokens = request.prompt + reply
            self.add(batch, tokens[-1], len(tokens) - 1)
            if sampler := self.tallies.sampler(request._replace(grammar=None if allowed is None else "")):
                batch.sample_with(sampler, seed, tokens, None if allowed is None else bitmask(allowed))
            else:
                batch.sample_last(*request.sampling[:3], seed)
        self.device.submit(batch.step())
        return self.device.collect().tolist()


@pytest.fixture(scope="module")
def wide(open_model):
    return Bench(open_model, "wide", 16)


@pytest.fixture(scope="module")
def chain(open_model):
    return Bench(open_model, "chain", 2000)


def test_logits_are_adjusted_in_order_and_scored_as_they_were(wide):
    rng, width = np.random.default_rng(2), wide.table.shape[1]
    best = np.argsort(-wide.table[PEAKED])[:6].tolist()
    prompt, reply = [*best[:3], 9, 9, width - 1, 4097], [best[1], 16385, best[3], 16385, width - 2, 16385, PEAKED]
    bias = ((best[0], -100), (16385, 7.5), (9, -0.25), (width - 1, 4), (12000, 1e-3))
    options = {"bias": bias, "repetition_penalty": 1.3, "frequency_penalty": 0.7, "presence_penalty": -0.4}
    banning = {"stop_ids": frozenset({best[2], best[4], 9, width - 1}), "min_tokens": len(reply) + 1}
    cases = [
        *((Request(prompt, 9, Sampling(**{name: value})), reply, None) for name, value in options.items()),
        (Request(prompt, 9), reply, None),
        (Request(prompt, 9, **banning), reply, None),
        (Request(prompt, 9, Sampling(**options), **banning, logprobs=0), [*reply, PEAKED], None),  # the ban is over
        (Request(prompt, 9, Sampling(**options), **banning, logprobs=5), reply, rng.random(width) < 0.5),
        (Request([*prompt, NEGATIVE], 9, Sampling(**options)), [], rng.random(width) < 0.01),
        (Request(prompt, 9, Sampling(1.7, min_p=0.01, **options), **banning, logprobs=20), reply, None),
        (Request([NEGATIVE], 9, Sampling(0.5, min_p=0.1)), [], None),
        (Request([TIED], 9, Sampling(3, min_p=1)), [], None),
        (Request([TIED], 9, logprobs=3), [], None),
        (Request([TIED], 9), [], None),
    ]
    for order in (cases, cases[::-1]):  # the second finds the first's tallies in its rows
        tokens, logprobs, logits = wide.draw(order), wide.device.logprobs(), wide.device.logits(len(order))
        for (request, so_far, allowed), token, scores, got in zip(order, tokens, logprobs, logits, strict=True):
            row = wide.table[(request.prompt + so_far)[-1]]
            want = adjusted(row, request, so_far, allowed)
            np.testing.assert_allclose(got, np.maximum(want, BARRED), rtol=1e-6, atol=1e-6)
            assert want[token] > -np.inf if request.sampling.temperature else token == want.argmax()
            if request.logprobs is None:
                assert scores is None
            else:
                assert_logprobs(scores, row, token, request.logprobs)


def test_given_tokens_are_scored(wide):
    rows, batch = [PEAKED, TIED, NEGATIVE, EXTREME, BUNCHED, NAN, INFINITE, MINUS_INFINITE], wide.batch()
    following = [20482, 0, 77, 5, 4096, 1, 1, 1]
    for row in (*rows, PEAKED):
        wide.add(batch, row, 0)
    batch.score(0, following, 20)
    batch.sample_last(0, 1, 0, 0)
    wide.device.submit(batch.step())
    tokens, logprobs = wide.device.collect().tolist(), wide.device.logprobs()
    for row, token, got in zip(rows[:5], following, logprobs, strict=False):
        assert_logprobs(got, wide.table[row], token, 20)
    assert tokens[5:] == [*[NOT_FINITE] * 3, wide.table[PEAKED].argmax()] and logprobs[5:] == [None] * 4
    wide.draw([(Request([PEAKED], 1), [], None)])
    assert wide.device.logprobs() == []


def test_a_fault_is_reported_even_where_it_is_barred(wide):
    others = np.arange(wide.table.shape[1]) != BAD_ID
    cases = [(Request([PEAKED], 1), [], np.zeros_like(others))]  # nothing is allowed
    for row in (NAN, INFINITE, MINUS_INFINITE):
        cases += [
            (Request([row], 1, logprobs=2), [], others),
            (Request([row], 1, stop_ids=frozenset({BAD_ID}), min_tokens=1), [], None),
            (Request([row], 1, Sampling(1, min_p=0.5)), [], None),
            (Request([BAD_ID, row], 1, Sampling(repetition_penalty=2)), [], None),
        ]
    assert wide.draw(cases) == [NOT_FINITE] * len(cases)
    assert wide.device.logprobs() == [None] * len(cases)


def test_overflow_is_no_fault_and_lifts_no_bar(wide):
    only = np.arange(wide.table.shape[1]) == 5
    cases = [
        (Request([5, EXTREME], 1, Sampling(temperature, repetition_penalty=1e300)), [], only)
        for temperature in (0, 1e9)
    ]
    cases += [(Request([700, EXTREME], 1, Sampling(1, repetition_penalty=1e-300)), [], None)]
    assert wide.draw(cases) == [5, 5, 700]


@pytest.mark.parametrize("how", [Sampling(3e38), Sampling(100, 0.99), Sampling(100, top_k=9), Sampling(50, min_p=1e-9)])
def test_a_barred_token_is_never_drawn(chain, how):
    how, allowed = how._replace(bias=((0, 100),)), np.isin(np.arange(13), [2, 7, 12])
    banned = frozenset(np.flatnonzero(~allowed).tolist())
    cases = [(Request([0], 1, how), [], allowed), (Request([0], 1, how, banned, min_tokens=1), [], None)] * 40
    tokens = chain.draw(cases)
    assert set(tokens[::2]) == set(tokens[1::2]) == {2, 7, 12}


@pytest.mark.parametrize("how", [Sampling(2, min_p=0.2), Sampling(2, top_p=0.7, min_p=0.3)])
def test_min_p_comes_after_temperature_and_before_top_p(chain, how):
    def cut(odds):
        return odds * ((odds[None, :] > odds[:, None]) @ odds < how.top_p * odds.sum())

    odds = np.exp((chain.table[3].astype(np.float64) - chain.table[3].max()) / how.temperature)
    want, draws = cut(odds * (odds >= how.min_p)), 2000
    assert (want > 0).sum() != (cut(odds) * (odds >= how.min_p) > 0).sum() or how.top_p == 1
    assert (want > 0).sum() > max((odds**how.temperature >= how.min_p).sum() * (how.top_p == 1), 1)
    want /= want.sum()
    counts = np.bincount(chain.draw([(Request([3], 1, how), [], None)] * draws), minlength=13)
    assert (np.abs(counts - want * draws) <= 4 * np.sqrt(draws * want * (1 - want))).all()


def test_a_small_vocabulary_is_listed_whole(chain):
    (token,) = chain.draw([(Request([4], 1, logprobs=20), [], None)])
    assert_logprobs(chain.device.logprobs()[0], chain.table[4], token, 13)


def test_penalties_follow_replies_through_steps_in_flight(open_model):
    """Five sequences take turns at three rows of tallies. No prompt token but the last passes through a step."""
    bench, rng, steps = Bench(open_model, "chain", 3), np.random.default_rng(3), 60
    device, table = bench.device, bench.table
    requests = [
        Request(
            rng.integers(13, size=4).tolist(),
            steps,
            Sampling(bias=((i, 1.5),) * (i % 2), repetition_penalty=1.4, frequency_penalty=0.31, presence_penalty=0.53),
            frozenset({i, 12}),
            logprobs=i or None,
            min_tokens=7,
        )
        for i in range(5)
    ]
    samplers = [bench.tallies.sampler(request) for request in requests]
    known = [list(request.prompt) for request in requests]
    turns = [rng.permutation(5)[: rng.integers(2, 4)].tolist() for _ in range(steps // 6)]
    turns = [rng.permutation(turn).tolist() for turn in turns for _ in range(6)]
    recounts = 0

    def complete(members):
        tokens = device.collect().tolist()
        for i, token, scores in zip(members, tokens, device.logprobs() or [None] * len(tokens), strict=True):
            assert token == adjusted(table[known[i][-1]], requests[i], known[i][4:]).argmax()
            if i:
                assert_logprobs(scores, table[known[i][-1]], token, i)
            known[i].append(token)

    for before, members in pairwise([[], *turns]):
        batch, flying = bench.batch(), before if device.overlaps else []
        for i in members:
            bench.add(batch, -1 - flying.index(i) if i in flying else known[i][-1], len(known[i]) - (i not in flying))
            batch.sample_with(samplers[i], 0, known[i])
        step = batch.step()
        recounts += len(step.choices.recounts)
        assert set(before) != set(members) or not step.choices.recounts
        device.submit(step)
        if done := flying if device.overlaps else members:
            complete(done)
    if device.overlaps:
        complete(turns[-1])
    assert recounts > 8 and sum(map(len, known)) == 20 + sum(map(len, turns))


def test_a_plain_step_leaves_the_logits_alone_after_an_adjusted_one(wide):
    for how in [Sampling(bias=((1, 50),)), Sampling()] * 3:  # by the third time, both shapes are graphs
        assert wide.draw([(Request([PEAKED], 1, how), [], None)]) == [1 if how.bias else wide.table[PEAKED].argmax()]
    assert np.array_equal(wide.device.logits(1)[0], wide.table[PEAKED])


def test_seats_are_copied_in_order(open_model):
    device = open_model("chain", Limits(4, 4, 4, 64, threads=1), state_bytes=(64, 192))
    states = [np.random.default_rng(size).integers(256, size=(4, size), dtype=np.uint8) for size in (64, 192)]
    for layer, state in enumerate(states):
        if device.overlaps:
            device._driver.upload(device._memory.states[layer], state)
        else:
            device._states[layer][: state.size] = state.reshape(-1)
    step = replace(rig.lone_step([1]), seats=np.int32([0]), seat_copies=np.int32([3, 1, 1, 0, 2, 3, 2, 2]))
    rig.run(device, step)
    for layer, state in enumerate(states):
        got = np.empty_like(state)
        if device.overlaps:
            device._driver.download(got, device._memory.states[layer])
            device._driver.wait()
        else:
            got.flat = device._states[layer][: state.size]
        assert np.array_equal(got, state[[3, 3, 2, 2]])


def test_the_cpu_refuses_a_stray_index(cpu_images):
    bench = Bench(lambda name, limits: CpuDevice(cpu_images[name], limits), "chain", 2)
    for token, listed, cause in ((13, 0, "scored token"), (0, 21, "number of logprobs")):
        batch = bench.batch()
        bench.add(batch, 0, 0)
        batch.score(0, [token], listed)
        with pytest.raises(RunError, match=cause):
            bench.device.submit(batch.step())


@pytest.mark.parametrize("target", ["cpu", pytest.param("sm90", marks=slow)])
def test_a_scheduled_reply_keeps_its_penalties_through_a_prefix_hit_and_a_pause(target, drivers, tmp_path):
    case, rng = checkpoints.safetensors(tmp_path / "model", num_hidden_layers=1), np.random.default_rng(4)
    shared = rng.integers(300, size=66).tolist()
    how = Sampling(repetition_penalty=1.5, frequency_penalty=2, presence_penalty=0.3, bias=((7, 20),))
    requests = [Request([*shared, key], 12, how) for key in range(3)]
    replies, cached = [[] for _ in requests], []
    artifact = qcompile.compile(case.path, target=target, output=tmp_path / "artifact")
    with qrun.load(artifact, max_num_seqs=2) as engine:
        runner = engine._runner
        scheduler, submit, logits = runner.scheduler, runner.device.submit, []

        def record(step):
            submit(step)
            logits.extend(runner.device.logits(len(step.output_rows)))

        runner.device.submit = record
        for key, request in enumerate(requests):
            scheduler.add(key, request)
        events = []
        for turn in range(100):
            if turn in (6, 10):  # the third takes its row meanwhile
                (scheduler.pause if turn == 6 else scheduler.resume)(0)
            events += runner.advance()
            if notes := scheduler.take_notes():
                cached += [prefill.cached_tokens for prefill in notes.prefills.values()]
        runner.device.submit = submit
        whole = [each.prompt + [token for k, token, _ in events if k == key] for key, each in enumerate(requests)]
        raw = engine.logits_batch(whole)
    for (key, token, _), got in zip(events, logits, strict=True):
        want = adjusted(raw[key][len(shared) + len(replies[key])], requests[key], replies[key])
        np.testing.assert_allclose(got, want, atol=0.05)
        assert token == got.argmax()
        replies[key].append(token)
    assert cached == [0, 64, 64] and [len(reply) for reply in replies] == [12] * 3
    assert replies[0][:5].count(7) > 1  # so the recount had a repeat to get right
