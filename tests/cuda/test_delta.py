"""Gated DeltaNet's launches against a float64 recurrence, with NaN in every seat and scratch buffer."""

from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest

from emulator.rig import from_bits
from qcompile import CompileError
from qcompile._graph import DeltaRule
from qcompile._stages import DeltaStage, Edge
from qcompile._targets.cuda import delta
from qcompile._targets.cuda.program import Program
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.cuda.layout import pitch
from qrun._devices import cuda_spans
from support import stages
from support.marks import slow

Sizes = namedtuple("Sizes", "key_heads value_heads key_size value_size taps tiled dtype")
REAL = Sizes(1, 2, 128, 128, 4, False, "f16")
ODD = Sizes(2, 10, 19, 37, 3, True, "f16")
SMALL = Sizes(2, 4, 32, 24, 4, False, "f16")
LARGEST = Sizes(1, 1, 256, 224, 1, False, "bf16")
SEATS = 5
# Relative to the length of a head's result. Decode rounds only its output, and prefill its operands too.
DECODE_ERROR = {"f16": 2**-11, "bf16": 2**-8}
PREFILL_ERROR = {"f16": 2**-8, "bf16": 2**-7}


def make_stage(s, **changes):
    rng, width = np.random.default_rng(s.key_size), s.value_heads * s.value_size
    channels = 2 * s.key_heads * s.key_size + width
    vectors = {
        "convolution": rng.uniform(-1, 1, (channels, s.taps)),
        "rates": np.geomspace(0.002, 2, s.value_heads),
        "decay_bias": rng.uniform(-1, 1, s.value_heads),
        "norm": rng.uniform(0.5, 1.5, s.value_size),
    }
    vectors = {name: values.astype(np.float32) for name, values in vectors.items()}
    rule = replace(DeltaRule(s.key_heads, s.key_size, **vectors, epsilon=1e-6, tiled=s.tiled), **changes)
    return DeltaStage(Edge("attended", width, s.dtype), Edge("mixed", channels + width + 2 * s.value_heads), rule)


def lower(stage, card="sm90"):
    program = Program(card)
    delta.recur(program, stage)
    return program


@pytest.fixture(scope="module")
def rig(make_rig, card):
    sizes = [REAL, ODD, SMALL, *[LARGEST] * CHIPS[card].has_bf16]
    return make_rig([k for s in sizes for k in lower(make_stage(s), card).kernels.values()])


class Layer:
    """Runs one stage's launches for sequences that arrive in pieces."""

    def __init__(self, rig, sizes, **changes):
        if sizes == LARGEST and not CHIPS[rig.card].has_bf16:
            pytest.skip(f"too large for {rig.card}")
        self.rig, self.stage = rig, make_stage(sizes, **changes)
        self.program = lower(self.stage, rig.card)
        self.seats = np.full((SEATS, *self.program.state_bytes), 0xFF, np.uint8)

    def random_source(self, tokens, seed=0):
        return np.random.default_rng(seed).standard_normal((tokens, self.stage.source.width)).astype(np.float32)

    def parts(self, source):
        """Views of the queries, keys, values, betas and decays."""
        rule = self.stage.rule
        keys, heads = rule.key_heads * rule.key_size, rule.value_heads
        query, key, value, _, *rest = np.split(source, [keys, 2 * keys, len(rule.convolution), -2 * heads, -heads], 1)
        return query, key, value, *rest

    def step(self, pieces, forks=()):
        """Each piece is a seat, the tokens that came before, and rows of the source."""
        program, stage = self.program, self.stage
        starts = np.cumsum([0, *(len(rows) for _, _, rows in pieces)])
        lengths = np.concatenate([before + 1 + np.arange(len(rows)) for _, before, rows in pieces])
        seats = np.array([seat for seat, _, _ in pieces])
        step = namedtuple("Step", "starts lengths seats")(starts, lengths, seats)
        inputs = cuda_spans.divide(step, Program("sm90").plan({}))
        inputs["forks"] = np.array(forks, np.int32)
        seats = [*seats, *(seat for seat in forks if seat >= 0)]
        counts = {"tokens": len(lengths)} | {name: len(rows) for name, rows in inputs.items()}

        decode = len(lengths) <= 16
        source, output = program.edge(stage.source).name, program.edge(stage.output, decode).name
        buffers = {
            name: np.full((buffer.row_count(len(lengths), 0), buffer.row_bytes), 0xFF, np.uint8)
            for name, buffer in program.buffers.items()
        }
        buffers[source].view(np.float32)[:, : stage.source.width] = np.concatenate([rows for _, _, rows in pieces])
        buffers[output][:] = 0
        weights = {name: packed.pieces[0]() for name, packed in program.weights.packed.items()}
        arrays, others = weights | inputs | buffers | {"": self.seats}, np.delete(self.seats, seats, 0)
        for launch in program.launches:
            if all(low <= counts[of] <= (np.inf if high is None else high) for of, low, high in launch.when):
                grid = [extent.size * counts.get(extent.by, 1) for extent in launch.grid]
                arguments = [a.value if a.kind in ("int", "float") else arrays[a.name] for a in launch.arguments]
                self.rig.launch(program.kernels[launch.kernel], grid, *arguments)

        assert np.array_equal(np.delete(self.seats, seats, 0), others)
        got = from_bits(buffers[output].view(np.uint16), stage.output.dtype)
        if decode:  # a lane's eight columns of every 32 are together
            got = got.reshape(16, -1, 4, 4, 2).swapaxes(2, 3).reshape(16, pitch(stage.output.width))
        assert not got[len(lengths) :].any() and not got[:, stage.output.width :].any()
        return np.split(got[: len(lengths), : stage.output.width], starts[1:-1])

    def run(self, sources, steps):
        """Each step says how many tokens each sequence brings."""
        results, seats = [[] for _ in sources], np.random.default_rng(1).permutation(SEATS)
        done = np.zeros(len(sources), int)
        for counts in steps:
            active = np.flatnonzero(counts)
            pieces = [(seats[i], done[i], sources[i][done[i] : done[i] + counts[i]]) for i in active]
            for i, rows in zip(active, self.step(pieces), strict=True):
                results[i].append(rows)
            done += counts
        return [np.concatenate(rows) for rows in results]

    def check(self, sources, steps, limits=PREFILL_ERROR):
        rule = self.stage.rule
        for source, got in zip(sources, self.run(sources, steps), strict=True):
            with np.errstate(over="ignore"):
                want = stages.recur(rule, source.astype(np.float64))
            heads = len(source), rule.value_heads, rule.value_size
            gates = stages.activate("silu", source[:, len(rule.convolution) : -2 * rule.value_heads].reshape(heads), 1)
            errors, sizes = (np.linalg.norm(x.reshape(heads), axis=2) for x in (got - want, want))
            usual_sizes = np.linalg.norm(gates * rule.norm, axis=2)  # a query may by chance find almost nothing
            assert (errors / np.maximum(sizes, usual_sizes)).max() < limits[self.stage.output.dtype]

    def check_random(self, steps, limits=PREFILL_ERROR):
        self.check([self.random_source(total, i) for i, total in enumerate(np.sum(steps, 0))], steps, limits)


@pytest.fixture(params=[REAL, ODD, SMALL, LARGEST], ids=lambda s: f"{s.key_size}x{s.value_size}")
def layer(request, rig):
    return Layer(rig, request.param)


def test_decode(layer):
    layer.check_random([(1, 0, 2), (1, 1, 1), (1, 16, 0), (0, 16, 0), (5, 2, 1)], DECODE_ERROR)


@pytest.mark.cards("sm75")
def test_long_and_short_sequences_share_steps_and_take_turns(layer):
    layer.check_random([(1, 65, 17), (64, 2, 0), (3, 30, 1)])


@pytest.mark.parametrize("counts", [[193], [128, 65], [2, 63, 17, 1, 110], [47, 16, 33, 97]], ids=len)
def test_any_split_gives_the_same_results(rig, counts):
    Layer(rig, SMALL).check_random([(count,) for count in counts])


@pytest.mark.parametrize("count", [3, 70])
def test_a_seat_forgets_its_last_sequence(rig, count):
    layer = Layer(rig, SMALL)
    source = layer.random_source(count)
    first, second = (layer.step([(2, 0, source)]) for _ in range(2))
    assert np.array_equal(first, second)


def test_thousands_of_tokens_stay_accurate_with_no_decay(rig):
    layer = Layer(rig, SMALL, rates=np.array([0, 1e-5, 1e-4, 1e-3], np.float32))
    source = layer.random_source(2100)
    layer.parts(source)[3][:] -= np.array([6, 0, 3, 9])  # a small beta overwrites little, so old errors would stay
    layer.check([source], [(1500,), (599,), (1,)])


@pytest.mark.parametrize("gain", [1e-7, 1e7])
def test_values_may_be_outside_the_range_of_f16(rig, gain):
    layer = Layer(rig, SMALL, epsilon=1e-30)
    source = layer.random_source(200)
    layer.parts(source)[2][:] *= gain
    layer.parts(source)[2][60:128] *= 1e-4  # the state is far larger than these, and the next far larger again
    layer.parts(source)[2][128:] *= 1e3
    layer.check([source], [(196,), (4,)])


def test_decays_may_underflow(rig):
    layer = Layer(rig, SMALL, rates=np.array([16, 1000, 0.1, 1], np.float32))
    source = layer.random_source(140)
    layer.parts(source)[4][:] -= 4
    layer.parts(source)[4][[3, 4, 5, 63, 64, 100, 138]] = [[1e3], [1e30], [50], [1e5], [200], [3e38], [1e4]]
    layer.check([source], [(135,), (5,)])


@pytest.mark.parametrize(("blur", "limit"), [(0, PREFILL_ERROR["f16"] + 2**-11 * 64**0.5), (0.02, 2**-11 / 0.02)])
def test_repeated_keys_overwrite_each_other(rig, blur, limit):
    """Equal keys gather the rounding of all a chunk's updates. Near ones are rounded relative to their difference."""
    layer = Layer(rig, SMALL, rates=np.zeros(4, np.float32))
    source = layer.random_source(260)
    query, key, _, beta, _ = layer.parts(source)
    query[:], key[:], beta[:] = query[0], key[0] + blur * key, 20
    layer.check([source], [(257,), (3,)], {"f16": limit})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_size": 257}, "key heads of size 257"),
        ({"value_size": 320}, "value heads of size 320"),
        ({"taps": 17}, "17 taps"),
    ],
)
def test_sizes_past_the_limits_are_refused(change, message):
    with pytest.raises(CompileError, match=f"{message} are too large for sm90.*--target cpu"):
        lower(make_stage(SMALL._replace(**change)))


@pytest.mark.parametrize("sizes", [ODD, pytest.param(LARGEST, marks=slow)])
def test_a_fork_holds_what_a_step_that_ended_there_would_leave(rig, sizes):
    layer = Layer(rig, sizes)
    source, other = layer.random_source(5), layer.random_source(1, 1)
    layer.step([(0, 0, source[:2])])
    before, wanted = layer.seats[0].copy(), []
    for stop in (3, 4, 5):
        layer.seats[0] = before
        (rows,) = layer.step([(0, 2, source[2:stop])])
        wanted.append(layer.seats[0].copy())
    layer.seats[0] = before
    _, got = layer.step([(1, 0, other), (0, 2, source[2:])], forks=[-1, 3, 2, -1])
    assert np.array_equal(got, rows) and np.array_equal(layer.seats[[3, 2, 0]], wanted)
