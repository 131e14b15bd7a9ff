"""Time an sm90 artifact's steps on the GPU alone, and show what each kernel adds to them."""

import dataclasses
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np

from qrun._artifact import Artifact, Image
from qrun._devices.cuda import CudaDevice
from qrun._devices.cuda_program import Program
from qrun._plan import Launch, Plan
from qrun._step import SAMPLING, Limits, Step


def make_step(plan: Plan, sequences: int, new: int, context: int) -> Step:
    """Each sequence brings the last `new` of its `context` tokens. Windows keep all their pages."""
    page_tokens = plan.caches["kv"].page_tokens
    table = -(-context // page_tokens)
    positions = np.tile(np.arange(context - new, context, dtype=np.int32), sequences)
    page_starts = np.repeat(np.arange(sequences, dtype=np.int32) * table, new)
    starts = np.arange(sequences + 1, dtype=np.int32) * new
    slots, pages = page_starts * page_tokens + positions, np.arange(sequences * table, dtype=np.int32)
    return Step(
        tokens=np.arange(sequences * new, dtype=np.int32) * 7 % plan.vocabulary,
        positions=positions,
        lengths=positions + 1,
        slots=slots,
        page_starts=page_starts,
        starts=starts,
        output_rows=starts[1:] - 1,
        sampling=np.zeros(sequences, SAMPLING),
        pages=pages,
        window_slots=slots,
        window_page_starts=page_starts,
        window_pages=pages,
        seats=np.arange(sequences, dtype=np.int32),
        long_ropes=np.zeros_like(positions),
    )


def seconds_per_step(device: CudaDevice, step: Step, budget: float = 0.2) -> float:
    """With the next step always queued, as when serving."""
    for _ in range(2):  # the second builds the graph
        device.submit(step)
        device.collect()
    device.submit(step)
    device.submit(step)
    device.collect()
    start, count = time.perf_counter(), 0
    while count < 3 or time.perf_counter() - start < budget:
        device.submit(step)
        device.collect()
        count += 1
    elapsed = time.perf_counter() - start
    device.collect()
    return elapsed / count


def use_launches(device: CudaDevice, image: Image, launches: list[Launch], overlap: bool = True) -> None:
    plan = image.plan._replace(programs={"text": tuple(launches)})
    device._program.close()
    device._program = Program(device._driver, dataclasses.replace(image, plan=plan), device._memory, overlap)


def label(launch: Launch) -> str:
    """A projection is named for its matrix, and any other kernel for its family."""
    family = launch.kernel.rpartition("_")[0]
    if family not in ("gemv", "gemm"):
        return family
    return launch.arguments[0].name.removesuffix(".weight").rpartition(".")[2]


def print_profile(device: CudaDevice, image: Image, step: Step) -> None:
    """Kernels overlap, so each one's cost is the time that a step saves without it."""
    launches = list(image.plan.programs["text"])
    use_launches(device, image, launches)
    whole = seconds_per_step(device, step)
    ran = Counter(label(launch) for chosen in device._program._chosen.values() for launch, _ in chosen)
    for name, count in ran.items():
        use_launches(device, image, [launch for launch in launches if label(launch) != name])
        saved = whole - seconds_per_step(device, step)
        print(f"    {name:12} {count:3} x {saved / count * 1e6:7.1f} us = {saved * 1e3:6.3f} ms")
    use_launches(device, image, launches, overlap=False)
    print(f"    without dependent launch: {seconds_per_step(device, step) * 1e3:.3f} ms")
    use_launches(device, image, launches)


def fill_cache(device: CudaDevice, plan: Plan, tokens: int) -> None:
    """Real keys and values: a GPU runs cooler, and so faster, on zeros."""
    page_tokens = plan.caches["kv"].page_tokens
    for stop in range(1024, tokens + 1024, 1024):
        step = make_step(plan, 1, 1024, 1024)
        slots, pages = step.slots + stop - 1024, step.pages + (stop - 1024) // page_tokens
        device.submit(dataclasses.replace(step, slots=slots, pages=pages, window_slots=slots, window_pages=pages))
        device.collect()


@click.command()
@click.argument("artifact", type=click.Path(exists=True, path_type=Path))
@click.argument("shapes", nargs=-1)
@click.option("--profile", is_flag=True, help="Also show what each kernel adds.")
def main(artifact: Path, shapes: tuple[str, ...], profile: bool) -> None:
    """SHAPES are SEQUENCES,NEW_TOKENS,CONTEXT; the default is 1,1,1024 and 1,1024,1024."""
    sizes = [tuple(map(int, shape.split(","))) for shape in shapes or ("1,1,1024", "1,1024,1024")]
    image = Artifact(artifact).image("sm90")
    page_tokens = image.plan.caches["kv"].page_tokens
    tokens = max(1024, *(sequences * new for sequences, new, _ in sizes))
    device = CudaDevice(image, Limits(tokens, 256, 256, max(1024, *(context for *_, context in sizes))))
    print(device.description)
    fill_cache(device, image.plan, max(sequences * (context + page_tokens) for sequences, _, context in sizes))
    for sequences, new, context in sizes:
        step = make_step(image.plan, sequences, new, context)
        seconds = seconds_per_step(device, step)
        print(
            f"{sequences} x {new} new of {context}: {seconds * 1e3:.3f} ms, {sequences * new / seconds:,.0f} tokens/s"
        )
        if profile:
            print_profile(device, image, step)
    device.close()


if __name__ == "__main__":
    main()
