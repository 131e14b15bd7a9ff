"""A stage's stand-in for timing: the same shapes with random weights, repeated until they outgrow the caches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qcompile._matrix import Matrix
from qcompile._stages import AttendStage, Edge, ExpertsStage, NormStage, ProjectStage, Scaling, Stage, matrices_in
from qcompile_kernels.encoding import E4M3, E8M0, STORAGE, Array, Block, Encoding, Scale

SOURCE, LOGITS, RESULT = "trial_source", "trial_logits", "trial_result"  # the roles of edges
_LEAST_BYTES = 1 << 20
_BEYOND_CACHES = 160 << 20
_MOST_COPIES = 64
_CONTEXTS = (1024, 16384)


class Trial(NamedTuple):
    stages: Sequence[Stage]
    copies: int
    result: Edge
    contexts: tuple[int, ...] = ()  # if the time depends on how much is cached


def weight_bytes(stage: Stage) -> int:
    """Roughly. Attention's are those of its cache."""
    if isinstance(stage, AttendStage):
        return 4 * stage.kv_heads * stage.head_size * _CONTEXTS[0]
    return sum(matrix.code_bytes for matrix in matrices_in(stage))


def matters(stage: Stage) -> bool:
    """A smaller stage takes as long as its launch, whatever is chosen."""
    return weight_bytes(stage) >= _LEAST_BYTES


def make(stage: Stage) -> Trial:
    """Each copy follows a norm, as most stages do. That also lays out its input as the target wants it."""
    assert isinstance(stage, ProjectStage | ExpertsStage | AttendStage)
    result = replace(stage.output, role=RESULT, rows="tokens")
    noise = Edge(SOURCE, stage.source.width)
    if isinstance(stage, AttendStage):
        copies = _copies(weight_bytes(stage))
        return Trial([*[replace(stage, output=result, source=noise)] * copies, _head(noise)], copies, result, _CONTEXTS)
    source = replace(stage.source, rows="tokens")
    norm, stages = NormStage(source, noise, Scaling(np.ones(noise.width, np.float32), 1e-6)), list[Stage]()
    if isinstance(stage, ProjectStage):
        copies = _copies(weight_bytes(stage))
        for copy in range(copies):
            stages += norm, replace(stage, output=result, source=source, weight=_random(stage.weight, f"copy{copy}"))
    else:
        copies = _copies(weight_bytes(stage) * stage.routing.chosen // stage.count)
        first, down = ([replace(b, weight=_random(b.weight)) for b in banks] for banks in (stage.first, stage.down))
        mixture = replace(stage, output=result, first=tuple(first), down=tuple(down))
        for copy in range(copies):  # they choose different experts
            stages += norm, replace(mixture, logits=replace(stage.logits, role=f"{LOGITS}{copy}"))
    return Trial([*stages, _head(noise)], copies, result)


def _head(source: Edge) -> Stage:
    """Every program ends in logits. A trial's steps ask for none."""
    return NormStage(Edge("logits", source.width, rows="outputs"), source, Scaling(np.ones(source.width, "f4"), 1))


def _copies(size: int) -> int:
    return min(-(-_BEYOND_CACHES // max(size, 1)), _MOST_COPIES)


def _random(matrix: Matrix, name: str = "") -> Matrix:
    def read(start: int, stop: int) -> Block:
        return random_block(matrix.encoding, stop - start, matrix.columns)

    return Matrix(name or matrix.name, matrix.rows, matrix.columns, matrix.encoding, read)


def random_block(encoding: Encoding, rows: int, columns: int) -> Block:
    """Weights whose products with unit noise are about 1, so that nothing overflows or vanishes."""
    rng, size = np.random.default_rng(0), columns**-0.5
    if encoding.dense_type:
        return Block(encoding, _stored(rng.standard_normal((rows, columns), np.float32) * size, encoding.dense_type))
    codes = rng.integers(1 << encoding.bits, size=(rows, columns), dtype=np.uint8)
    if encoding.values == "e4m3":
        codes &= 0xBF  # no NaN
    middle = (1 << encoding.bits - 1) * (encoding.offset != "none")
    levels = encoding.levels[codes[0]] - middle
    size /= max(float(np.sqrt(np.mean(levels**2))), 0.1)
    inner = rng.uniform(1, 1.5, (rows, -(-columns // encoding.group))) * (8 if encoding.outer_group else size)
    scales, offsets, outer, outer_offsets = _stored(inner, encoding.scale), None, None, None
    if encoding.outer_group:
        outer = _stored(np.full((rows, -(-columns // encoding.outer_group)), size / 8), encoding.outer)
    if encoding.offset == "zero":
        offsets = np.full(inner.shape, middle, np.uint8)
    elif encoding.offset == "min" and outer is not None:
        offsets, outer_offsets = scales, _stored(np.full(outer.shape, -middle * size / 8), encoding.outer)
    elif encoding.offset == "min":
        offsets = _stored(-middle * inner, encoding.scale)
    return Block(encoding, codes, scales, offsets, outer, outer_offsets)


def _stored(values: Array, dtype: Scale) -> Array:
    if dtype == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    if dtype in ("e4m3", "e8m0"):
        return np.searchsorted(E4M3[:126] if dtype == "e4m3" else E8M0[:254], np.abs(values)).astype(np.uint8)
    return values.astype(STORAGE[dtype])
