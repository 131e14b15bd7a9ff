"""Time a cpu artifact's steps with each type of cache, without the minutes that a long prefill takes."""

import time
from pathlib import Path

import click
import numpy as np

from qcompile._tune.steps import make_step
from qrun._artifact import Artifact
from qrun._devices.cpu import CpuDevice
from qrun._step import Limits
from qrun._variants import Variant


def filled_device(artifact: Artifact, fp8: bool, limits: Limits) -> CpuDevice:
    """Pages that were never written are all one page of zeros, which stays in the processor's cache."""
    device = CpuDevice(artifact.image("cpu", 0, Variant(fp8=fp8)), limits)
    ordinary = np.random.default_rng(0).integers(0x34, 0x3F, 1 << 16, np.uint8)  # near 1 or below, in every type
    for pools in device._caches.values():
        for pool in pools:
            pool[:] = np.resize(ordinary, len(pool))
    return device


@click.command()
@click.argument("artifact", type=click.Path(exists=True, path_type=Path))
@click.option("--context", default=16384, show_default=True)
@click.option("--tokens", multiple=True, default=(1, 4), show_default=True, help="That one sequence brings.")
@click.option("--threads", default=1, show_default=True, help="With one, the time is the thread's own.")
@click.option("--rounds", default=20, show_default=True)
def main(artifact: Path, context: int, tokens: tuple[int, ...], threads: int, rounds: int) -> None:
    """The caches take turns, and each figure is the best of its rounds."""
    limits = Limits(max(tokens), 1, 1, context, threads=threads)
    devices = [filled_device(Artifact(artifact), fp8, limits) for fp8 in (False, True)]
    clock = time.thread_time if threads == 1 else time.perf_counter
    print(devices[0].description)
    for new in tokens:
        step, seconds = make_step(devices[0]._plan, 1, new, context), np.empty((rounds, 2))
        for turn, which in np.ndindex(rounds, 2):
            start = clock()
            devices[which].submit(step)
            devices[which].collect()
            seconds[turn, which] = clock() - start
        plain, fp8 = 1e3 * seconds.min(axis=0)
        print(f"{new} new of {context}: {plain:.1f} ms, and {fp8:.1f} ms with an FP8 cache")


if __name__ == "__main__":
    main()
