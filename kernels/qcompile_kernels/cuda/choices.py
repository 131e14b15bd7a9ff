"""The kernels that come before and after `sample`, for rows that ask for more than it does."""

from functools import cache
from typing import Literal

from qcompile_kernels.cuda.kernel import Unbuilt, block_threads, from_template
from qcompile_kernels.cuda.layout import pitch


@cache
def kernel(name: Literal["adjust", "score"], vocabulary: int) -> Unbuilt:
    threads = block_threads(-(-vocabulary // 4), 1024)
    return from_template(name, name, threads, vocabulary=vocabulary, pitch=pitch(vocabulary))
