"""Time a GPU artifact's steps on the GPU alone, and show what each kernel adds to them."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

import click
import numpy as np

from qcompile._tune.steps import make_step, require_room, seconds_per_step
from qrun._artifact import Artifact, Image
from qrun._devices.cuda import CudaDevice
from qrun._devices.cuda_program import Counts, Program
from qrun._plan import COLLECTIVES, Launch, Plan
from qrun._step import SAMPLING, Limits, Step
from qrun._variants import Variant

SECONDS = 0.2


def use_launches(device: CudaDevice, image: Image, launches: list[Launch], overlap: bool = True) -> None:
    plan = image.plan._replace(programs={"text": tuple(launches)})
    device._program.close()
    device._program = Program(device._driver, dataclasses.replace(image, plan=plan), device._memory, overlap=overlap)


def label(launch: Launch) -> str:
    """A projection is named for its matrix, and any other kernel for its family."""
    family = launch.kernel.rpartition("_")[0]
    if family not in ("gemv", "gemm", "paired_gemm"):
        return family
    return launch.arguments[0].name.removesuffix(".weight").rpartition(".")[2]


def print_profile(device: CudaDevice, image: Image, step: Step) -> None:
    """In small steps kernels overlap, so each one's cost is the time that a step saves without it."""
    launches = list(image.plan.programs["text"])
    use_launches(device, image, launches)
    whole = seconds_per_step(device, step, SECONDS)
    ran = Counter(label(launch) for chosen in device._program._chosen.values() for launch, _ in chosen)
    for name, count in ran.items():
        use_launches(device, image, [launch for launch in launches if label(launch) != name])
        saved = whole - seconds_per_step(device, step, SECONDS)
        print(f"    {name:12} {count:3} x {saved / count * 1e6:7.1f} us = {saved * 1e3:6.3f} ms")
    use_launches(device, image, launches, overlap=False)
    print(f"    without dependent launch: {seconds_per_step(device, step, SECONDS) * 1e3:.3f} ms")
    use_launches(device, image, launches)


def print_trace(device: CudaDevice, image: Image, step: Step) -> None:
    """For large steps, where leaving a kernel out would change the routing, or the power that the others draw."""
    launches, driver = list(image.plan.programs["text"]), device._driver
    use_launches(device, image, launches, overlap=False)
    device.submit(step)
    device.collect()
    (chosen,) = device._program._chosen.values()
    events = [driver._create("cuEventCreate", "cuEventDestroy", 0) for _ in range(len(chosen) + 1)]
    program, launch = device._program, driver.launch

    def run(counts: Counts, inputs: Mapping[str, int], name: str) -> None:
        ends = iter(events)

        def launch_and_record(*arguments: Any) -> None:
            launch(*arguments)
            driver.record(next(ends))

        driver.record(next(ends))
        with patch.object(driver, "launch", launch_and_record):
            program._launch_all(name, counts, inputs)

    with patch.object(program, "run", run):
        seconds_per_step(device, step, 3 * SECONDS)
    times = defaultdict(list)
    for (ran, _), (start, end) in zip(chosen, pairwise(events), strict=True):
        times[label(ran)].append(driver._call("cuEventElapsedTime", start, end))
    for name, each in times.items():
        print(f"    {name:12} {len(each):3} x {mean(each) * 1e3:7.1f} us = {sum(each):6.3f} ms")
    use_launches(device, image, launches)


def fill_cache(device: CudaDevice, plan: Plan, tokens: int) -> None:
    """Real keys and values: a GPU runs cooler, and so faster, on zeros."""
    page_tokens = plan.caches["kv"].page_tokens
    require_room(device, plan, -(-tokens // 1024) * 1024)
    for stop in range(1024, tokens + 1024, 1024):
        step = make_step(plan, 1, 1024, 1024)
        slots, pages = step.slots + stop - 1024, step.pages + (stop - 1024) // page_tokens
        device.submit(dataclasses.replace(step, slots=slots, pages=pages, window_slots=slots, window_pages=pages))
        device.collect()


def with_guesses(step: Step, plan: Plan) -> Step:
    """Every token is sampled, and a recurrent state is kept before each guess."""
    rows, sequences = np.arange(len(step.tokens), dtype=np.int32), len(step.seats)
    forks = np.where(np.isin(rows, step.output_rows), np.int32(-1), rows + sequences)[: None if plan.state_bytes else 0]
    sampling = np.zeros(len(rows), SAMPLING)
    return dataclasses.replace(step, output_rows=rows, sampling=sampling, guesses=len(rows) - sequences, forks=forks)


@click.command()
@click.argument("artifact", type=click.Path(exists=True, path_type=Path))
@click.argument("shapes", nargs=-1)
@click.option("--profile", is_flag=True, help="Also show what each kernel adds.")
@click.option("--target", default="sm90", show_default=True, help="An older card's needs --ptx in the build.")
@click.option("--guesses", is_flag=True, help="Take all but the first of each sequence's new tokens as guesses.")
@click.option("--fp8-cache", is_flag=True, help="As with --kv-cache-dtype fp8.")
def main(artifact: Path, shapes: tuple[str, ...], profile: bool, target: str, guesses: bool, fp8_cache: bool) -> None:
    """SHAPES are SEQUENCES,NEW_TOKENS,CONTEXT; the default is 1,1,1024 and 1,1024,1024.

    Of a split artifact it times the first rank alone, without its collectives.
    """
    sizes = [tuple(map(int, shape.split(","))) for shape in shapes or ("1,1,1024", "1,1024,1024")]
    image = Artifact(artifact).image(target, 0, Variant(fp8=fp8_cache))
    own = tuple(launch for launch in image.plan.programs["text"] if launch.kernel not in COLLECTIVES)
    image = dataclasses.replace(image, plan=image.plan._replace(programs={"text": own}))
    page_tokens = image.plan.caches["kv"].page_tokens
    tokens = max(1024, *(sequences * new for sequences, new, _ in sizes))
    device = CudaDevice(image, Limits(tokens, 256, 256, max(1024, *(context for *_, context in sizes))))
    print(device.description)
    fill_cache(device, image.plan, max(sequences * (context + page_tokens) for sequences, _, context in sizes))
    for sequences, new, context in sizes:
        step = make_step(image.plan, sequences, new, context)
        step = with_guesses(step, image.plan) if guesses and new > 1 else step
        seconds_per_step(device, step, SECONDS)  # until the clock settles under the power limit
        seconds = seconds_per_step(device, step, SECONDS)
        print(
            f"{sequences} x {new} new of {context}: {seconds * 1e3:.3f} ms, {sequences * new / seconds:,.0f} tokens/s"
        )
        if profile:
            (print_trace if sequences * new > 16 else print_profile)(device, image, step)
    device.close()


if __name__ == "__main__":
    main()
