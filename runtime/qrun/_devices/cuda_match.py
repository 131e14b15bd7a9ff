"""Which of an artifact's targets a GPU can run, and what to do when it can run none."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qrun._artifact import Artifact, Image
from qrun._devices.cuda_driver import Driver, release_text
from qrun._errors import RunError
from qrun._plan import Plan, ptx_file

_TARGETS = (70, 75, 80, 86, 89, 90, 100, 103, 120, 121)
_FIRST_DRIVERS = {12080: 570, 12090: 575, 13000: 580}  # by the release of CUDA that they support


def best(artifact: Artifact, targets: Sequence[str], present: Mapping[int, int]) -> tuple[str, str] | None:
    """A target and its device. `present` has capabilities by index. Cubins come before PTX, then the first GPU."""
    if (exact := f"sm{present[min(present)]}") in targets:  # no plan need be read
        return exact, f"cuda:{min(present)}"
    plans = {target: artifact.plan(target) for target in targets}
    ranked = [
        (capability not in plan.capabilities, gpu, -plan.capabilities[0], target)
        for target, plan in plans.items()
        for gpu, capability in present.items()
        if _runs(plan, capability)
    ]
    return (min(ranked)[3], f"cuda:{min(ranked)[1]}") if ranked else None


def common(
    artifact: Artifact, targets: Sequence[str], present: Mapping[int, int], count: int
) -> tuple[str, list[int]] | None:
    """A target, and `count` GPUs that all run it. As in `best`, cubins come first, and then the newest target."""
    ranked = []
    for target in targets:
        plan = artifact.plan(target)
        running = (gpu for gpu, capability in present.items() if _runs(plan, capability))
        able = sorted((present[gpu] not in plan.capabilities, gpu) for gpu in running)[:count]
        if len(able) == count:
            ranked.append((sum(ptx for ptx, _ in able), -plan.capabilities[0], target, sorted(gpu for _, gpu in able)))
    return min(ranked)[2:] if ranked else None


def target_for(capability: int) -> tuple[str, bool]:
    """The best target for a GPU, and whether it needs --ptx."""
    if capability in _TARGETS:
        return f"sm{capability}", False
    older = [each for each in _TARGETS if each < capability and each != 90]
    return (f"sm{older[-1]}", True) if older else ("cpu", False)


def mismatch(artifact: Artifact, present: Mapping[int, int]) -> str:
    from qrun._build_flags import adding_target

    cards = " and ".join(f"cuda:{gpu} is sm{capability}" for gpu, capability in present.items())
    cause = f"{artifact.path} was compiled for {', '.join(artifact.targets)}, but {cards}"
    target, ptx = target_for(max(present.values()))
    if target == "cpu":
        cause += f", which is older than sm{_TARGETS[0]}"
        if target in artifact.targets:
            return f"{cause}. Use --device cpu."
    return f"{cause}. {adding_target(artifact, target, ptx)}"


def image_for(driver: Driver, image: Image) -> Image:
    """With the files that this GPU is to load."""
    plan = image.plan
    if not _runs(plan, driver.capability):
        target, ptx = target_for(driver.capability)
        raise RunError(
            f"This artifact was compiled for {plan.target}, but {driver.name} is sm{driver.capability}. "
            f"Compile the model again with --target {target}{' --ptx' * ptx}."
        )
    native = driver.capability in plan.capabilities
    # A cubin loads under any driver of its major release. PTX needs a compiler as new as the one that wrote it.
    if driver.cuda < (needed := plan.cuda // 1000 * 1000 if native else plan.cuda):
        raise RunError(_too_old(driver, plan, needed, native))
    if native:
        return image
    sooner = f" Code from --target sm{driver.capability} needs no such wait." * (driver.capability in _TARGETS)
    logging.getLogger("qrun").warning(
        f"{driver.name} is sm{driver.capability}, so the driver compiles {plan.target}'s PTX, and caches it.{sooner}"
    )
    kernels = {name: kernel._replace(file=ptx_file(kernel.file)) for name, kernel in plan.kernels.items()}
    return replace(image, plan=plan._replace(kernels=kernels))


def _runs(plan: Plan, capability: int) -> bool:
    return capability in plan.capabilities or (plan.ptx and capability > plan.capabilities[0])


def _too_old(driver: Driver, plan: Plan, needed: int, native: bool) -> str:
    first = _FIRST_DRIVERS.get(needed)
    remedy = f"Install NVIDIA driver {first} or later" if first else "Update the NVIDIA driver"
    if driver.capability in _TARGETS:
        toolchain = "pip install nvidia-cuda-nvrtc-cu12==12.9.86 && " * (plan.cuda >= 13000)
        remedy += f", or run: {toolchain}qcompile MODEL --target sm{driver.capability}"
    return (
        f"The artifact's {plan.target} {'kernels need' if native else 'PTX needs'} CUDA {release_text(needed)}, "
        f"but the driver of {driver.name} supports {release_text(driver.cuda)}. {remedy}"
    )
