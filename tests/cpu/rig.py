"""Run hand-made stages on the CPU device, with no checkpoint, scheduler or artifact in between."""

from itertools import count

import numpy as np
import pytest

from qcompile._matrix import Matrix
from qcompile._stages import Edge, EmbedStage
from qcompile._targets.cpu import lower
from qcompile_kernels.build import build
from qcompile_kernels.encoding import STORAGE, Block, Encoding
from qrun._artifact import WEIGHT_ALIGNMENT, Image
from qrun._devices.cpu import CpuDevice
from qrun._step import SAMPLING, Limits, Step

INSTRUCTION_SETS = ("avx512", "avx2", "portable")
PAGE_TOKENS = 16
_names = count()


def narrow(values, dtype):
    """As STORAGE[dtype], rounded to the nearest even."""
    if dtype != "bf16":
        return values.astype(np.float32).astype(STORAGE[dtype])
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def matrix(block):
    return Matrix(f"m{next(_names)}", *block.codes.shape, block.encoding, lambda start, stop: block[start:stop])


def feed(values, role="residual"):
    """A stage whose output for token i is values[i]."""
    table = matrix(Block(Encoding.dense("f32"), np.asarray(values, np.float32)))
    return EmbedStage(Edge(role, table.columns), table)


def make_image(stages, folder, machine=None):
    lowered = lower(stages, machine)
    binaries = build(lowered.sources)
    for file, binary in binaries.items():
        (folder / file).write_bytes(binary.image)
    data, tensors = bytearray(), {}
    for name, packed in lowered.weights.items():
        data += bytes(-len(data) % WEIGHT_ALIGNMENT)
        tensors[name] = (len(data), len(data) + packed.size)
        data += b"".join(piece().tobytes() for piece in packed.pieces)
        assert len(data) == tensors[name][1]
    (folder / "weights").write_bytes(data)
    return Image(lowered.plan(binaries), folder, folder / "weights", 0, tensors)


def open_device(image, instructions=None, threads=2, tokens=256, context=256):
    limits = Limits(tokens=tokens, outputs=tokens, sequences=8, context=context, threads=threads)
    device = CpuDevice(image, limits)
    if instructions is None:
        return device
    device.close()
    if instructions not in device.instruction_sets:
        pytest.skip(f"this processor has no {instructions}")
    return CpuDevice(image, limits, instructions)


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
