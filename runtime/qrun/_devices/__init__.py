"""Choose a device for an artifact, and open it. A back end is imported only when it is chosen."""

from __future__ import annotations

import logging
import re
from typing import TYPE_CHECKING, cast

from qrun._errors import RunError

if TYPE_CHECKING:
    from qrun._artifact import Artifact, Image
    from qrun._devices.nccl import Nccl
    from qrun._ranks.links import Links
    from qrun._step import Device, Limits


def choose(artifact: Artifact, device: str | None) -> tuple[str, str]:
    """Return a target of the artifact and the device to run it on: "cpu" or "cuda:N"."""
    gpu_targets = [target for target in artifact.targets if target != "cpu"]
    built_for = f"{artifact.path} was compiled for {', '.join(artifact.targets)}"
    if device == "cpu" or (device is None and not gpu_targets):
        if "cpu" not in artifact.targets:
            raise RunError(f"{built_for}, so it cannot run on the CPU. Compile it again with --target cpu.")
        return "cpu", "cpu"
    index = gpu_index(device)

    from qrun._devices import cuda_driver, cuda_match

    present = {gpu: capability for gpu, capability in enumerate(cuda_driver.capabilities()) if index in (None, gpu)}
    if not gpu_targets and not present:
        raise RunError(f"{built_for}, so it cannot run on a GPU. Compile it again with a --target such as sm90.")
    if present and (best := cuda_match.best(artifact, gpu_targets, present)):
        return best
    if device is None and "cpu" in artifact.targets:
        if present:
            logging.getLogger("qrun").warning(f"Running on the CPU. {cuda_match.mismatch(artifact, present)}")
        return "cpu", "cpu"
    if present:
        raise RunError(cuda_match.mismatch(artifact, present))
    return gpu_targets[0], f"cuda:{index or 0}"  # opening it says why there is no such GPU


def open_device(image: Image, name: str, limits: Limits, peers: Links | Nccl | None = None) -> Device:
    """`peers` are a rank's way to the others."""
    if name == "cpu":
        from qrun._devices.cpu import CpuDevice

        return CpuDevice(image, limits, links=cast("Links | None", peers))

    from qrun._devices.cuda import CudaDevice

    return CudaDevice(image, limits, index=gpu_index(name) or 0, peers=peers)


def gpu_index(device: str | None) -> int | None:
    if device is None or device == "cuda":
        return None
    if match := re.fullmatch(r"cuda:([0-9]{1,4})", str(device)):
        return int(match[1])
    if "," in str(device):
        raise RunError(
            f"Device {device!r} names several devices, but this model is not split. Choose one of them, "
            f"or compile it with --tp {str(device).count(',') + 1}."
        )
    raise RunError(f"Unknown device {device!r}. Use cpu, cuda or cuda:N.")
