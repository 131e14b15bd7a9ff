"""Kernels that treat each row of activations alone."""

from functools import cache

from qcompile_kernels.activation import Activation
from qcompile_kernels.cuda.kernel import Unbuilt, block_threads, from_template
from qcompile_kernels.cuda.layout import Layout, pitch
from qcompile_kernels.encoding import Encoding, Float


def embed(encoding: Encoding, width: int, scale: float = 1.0, partial: bool = False) -> Unbuilt:
    """A `partial` table has only some of the tokens."""
    threads = block_threads(pitch(width) // 16, 256)
    codec = {"encoding": encoding, "layout": Layout(encoding), "operand": "f16"}
    return from_template("embed", "embed", threads, 0, width=width, scale=float(scale), partial=partial, **codec)


@cache
def norm(width: int, dtype: Float) -> Unbuilt:
    threads = block_threads(pitch(width) // 4, 512)
    return from_template("norm", "norm_rows", threads, width=width, pitch=pitch(width), dtype=dtype, adds=False)


@cache
def norm_add(width: int) -> Unbuilt:
    threads = block_threads(pitch(width) // 4, 512)
    return from_template("norm", "norm_add", threads, width=width, pitch=pitch(width), adds=True)


@cache
def permute(width: int, decode: bool, source_width: int) -> tuple[Unbuilt, int]:
    """With the blocks for each row. Few rows are spread over the GPU; with many, a row stays in one L1 cache.

    A narrower source needs an order with entries of -1.
    """
    sizes = {"width": width, "pitch": pitch(width), "source_pitch": pitch(source_width) if source_width != width else 0}
    threads = 256 if decode else block_threads(pitch(width) // 8, 1024)
    turns = 1 if decode else -(-width // threads)
    kernel = from_template("permute", "permute", threads, 0, turns=turns, **sizes)
    return kernel, -(-width // (threads * turns))


@cache
def gate(width: int, dtype: Float, activation: Activation, gain: float = 1.0) -> Unbuilt:
    pitches = {"source_pitch": pitch(2 * width), "output_pitch": pitch(width)}
    return from_template("gate", "gate", 256, 0, width=width, dtype=dtype, activation=activation, gain=gain, **pitches)


@cache
def copy(width: int, output_width: int) -> tuple[Unbuilt, int]:
    """With the blocks for each row."""
    threads = block_threads(width, 512)
    pitches = {"source_pitch": pitch(width), "output_pitch": pitch(output_width)}
    return from_template("copy", "copy_columns", threads, width=width, **pitches), -(-width // threads)


def cap(vocabulary: int) -> tuple[Unbuilt, int]:
    """With the blocks for each row."""
    quads = pitch(vocabulary) // 4
    threads = block_threads(quads, 256)
    return from_template("cap", "cap", threads, pitch=pitch(vocabulary)), -(-quads // threads)


def sample(vocabulary: int) -> Unbuilt:
    threads = block_threads(-(-vocabulary // 4), 1024)
    return from_template("sample", "sample", threads, vocabulary=vocabulary, pitch=pitch(vocabulary))
