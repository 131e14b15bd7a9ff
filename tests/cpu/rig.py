"""Run hand-made stages on the CPU device, with no checkpoint, scheduler or artifact in between."""

import platform
from itertools import count

import numpy as np
import pytest

from qcompile._matrix import Matrix
from qcompile._stages import Edge, EmbedStage
from qcompile._targets.cpu import lower_ranks
from qcompile_kernels.build import build
from qcompile_kernels.cpu.library import MACHINES
from qcompile_kernels.encoding import STORAGE, Block, Encoding
from qrun._artifact import WEIGHT_ALIGNMENT, Image
from qrun._devices.cpu import CpuDevice
from qrun._devices.cpu_pool import instruction_sets, open_library
from qrun._runner import Runner
from qrun._step import SAMPLING, Limits, Step

INSTRUCTION_SETS = tuple(each.name for each in MACHINES[platform.machine()])
PAGE_TOKENS = 16
_names = count()
every_set = pytest.mark.parametrize("instructions", INSTRUCTION_SETS)


def narrow(values, dtype):
    """As STORAGE[dtype], rounded to the nearest even."""
    if dtype != "bf16":
        return values.astype(np.float32).astype(STORAGE[dtype])
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def rounded_to_int8(inputs, size):
    blocks = np.pad(inputs, ((0, 0), (0, -inputs.shape[1] % size))).reshape(len(inputs), -1, size)
    largest = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), np.float32(1e-30))
    rounded = np.rint(blocks * (127 / largest)) * largest.astype(np.float64) / 127
    return rounded.reshape(len(inputs), -1)[:, : inputs.shape[1]]


def row_errors(got, want):
    return np.abs(got - want).max(axis=1) / np.maximum(np.abs(want).max(axis=1), 1e-30)


def assert_close(got, want, note=""):
    assert row_errors(got, want).max() < 1e-5, note


def matrix(block):
    return Matrix(f"m{next(_names)}", *block.codes.shape, block.encoding, lambda start, stop: block[start:stop])


def feed(values, role="residual"):
    """A stage whose output for token i is values[i]."""
    table = matrix(Block(Encoding.dense("f32"), np.asarray(values, np.float32)))
    return EmbedStage(Edge(role, table.columns), table)


def make_image(stages, folder, machine=None):
    return make_images({"weights": stages}, folder, machine or platform.machine())["weights"]


def make_images(models, folder, machine=None):
    """Several models' images, by name. They share one library, which is far quicker to build.

    Unless `machine` is given, the instruction sets that this processor cannot run are not built.
    """
    lowered = lower_ranks(list(models.values()), machine or platform.machine())
    *sets, pool = lowered[-1].sources
    binaries = _build([pool], folder)
    if machine is None:
        runnable = instruction_sets(open_library(folder / pool.file))
        sets = [source for source in sets if source.file.removesuffix(".so") in runnable]
    binaries |= _build(sets, folder)
    return {name: _image(each, binaries, folder / name) for name, each in zip(models, lowered, strict=True)}


def _build(sources, folder):
    binaries = build(sources)
    for file, binary in binaries.items():
        (folder / file).write_bytes(binary.image)
    return binaries


def _image(lowered, binaries, weights):
    data, tensors = bytearray(), {}
    for name, packed in lowered.weights.items():
        data += bytes(-len(data) % WEIGHT_ALIGNMENT)
        tensors[name] = (len(data), len(data) + packed.size)
        data += b"".join(piece().tobytes() for piece in packed.pieces)
        assert len(data) == tensors[name][1]
    weights.write_bytes(data)
    return Image(lowered.plan(binaries), weights.parent, weights, 0, tensors)


def open_device(image, instructions=None, threads=2, tokens=256, context=256):
    limits = Limits(tokens=tokens, outputs=tokens, sequences=8, context=context, threads=threads)
    device = CpuDevice(image, limits)
    if instructions is None:
        return device
    device.close()
    if instructions not in device.instruction_sets:
        pytest.skip(f"this processor has no {instructions}")
    return CpuDevice(image, limits, instructions)


def open_runner(image, instructions=None, threads=2, context=256):
    """For stages that need seats, windows or the long rope."""
    return Runner(open_device(image, instructions, threads, context=context), image.plan, Limits(256, 256, 8, context))


def assert_batching_changes_no_bit(image, instructions, sequences):
    lone = open_runner(image, instructions, threads=1)
    wanted = np.concatenate([lone.logits(tokens) for tokens in sequences])
    assert np.isfinite(wanted).all()
    for threads, chunks in ((1, 1), (2, [2, 3, 1, 7, 18, 1, 1, 40]), (5, None)):
        got = open_runner(image, instructions, threads).logits_batch(sequences, chunks)
        np.testing.assert_array_equal(np.concatenate(got), wanted)


def make_step(pieces, outputs=None, sampling=None, first_position=0):
    """Each piece is (tokens, how many its sequence has cached, its page table)."""
    tokens, lengths, slots, page_starts, starts, pages = [], [], [], [], [0], []
    for ids, cached, table in pieces:
        for index, token in enumerate(ids, cached):
            tokens.append(token)
            lengths.append(index + 1)
            slots.append(table[index // PAGE_TOKENS] * PAGE_TOKENS + index % PAGE_TOKENS)
            page_starts.append(len(pages))
        starts.append(len(tokens))
        pages += list(table)
    outputs = range(len(tokens)) if outputs is None else outputs
    positions = [length - 1 + first_position for length in lengths]
    arrays = [np.array(a, np.int32) for a in (tokens, positions, lengths, slots, page_starts, starts, outputs)]
    sampling = np.zeros(len(outputs), SAMPLING) if sampling is None else sampling
    return Step(*arrays, sampling, np.array(pages, np.int32))


def lone_step(tokens, **options):
    """For stages with no attention, where the cache does not matter."""
    return make_step([(tokens, 0, [0] * -(-len(tokens) // PAGE_TOKENS))], **options)


def run(device, step):
    device.submit(step)
    return device.collect(), device.logits(len(step.output_rows))
