"""Parallel work on blocks of weights, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

_Result = TypeVar("_Result")

MAX_THREADS = 16  # each holds one block of rows


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


@contextmanager
def thread_pool(threads: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """A pool that drops the work it has not started when its user fails or is interrupted."""
    pool = ThreadPoolExecutor(threads or thread_count())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(pool: ThreadPoolExecutor, jobs: Iterable[Callable[[], _Result]]) -> Iterator[_Result]:
    """The jobs' results. Only a few are made ahead of the consumer."""
    ahead = 2 * thread_count()
    running: deque[Future[_Result]] = deque()
    for job in jobs:
        running.append(pool.submit(job))
        if len(running) >= ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
