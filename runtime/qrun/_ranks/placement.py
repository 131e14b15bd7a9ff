"""Which target the ranks run, on which devices, and how they reach each other."""

import logging
import os
import socket
from typing import NamedTuple

from qrun import _devices
from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._ranks import wire
from qrun._ranks.processes import KEY_VARIABLE, Process

RANKS_VARIABLE, COLLECTIVES_VARIABLE = "QRUN_RANKS", "QRUN_COLLECTIVES"


class Member(NamedTuple):
    """A rank, as its leader knows it."""

    where: str
    connection: socket.socket
    process: Process | None  # if it is on this host
    target: str | None
    device: str | None
    nccl: bool


def choose(artifact: Artifact, device: str | None) -> tuple[str, list[str]]:
    """A target, and a device of this host for each rank."""
    count, gpu_targets = artifact.split.ranks, [target for target in artifact.targets if target != "cpu"]
    needs = f"{artifact.path} was compiled with {artifact.split}, so it needs {count} GPUs"
    names = [] if device in (None, "cpu", "cuda") else [name.strip() for name in str(device).split(",")]
    if "cpu" in names or "cuda" in names:
        raise RunError(f"Unknown device {device!r}. Use cpu, cuda, or a cuda:N for each rank.")
    listed = [_devices.gpu_index(name) or 0 for name in names]
    # On the CPU, and with no GPU that suits it, a split artifact is like any other.
    for name in dict.fromkeys(names) or [device]:
        if _devices.choose(artifact, name)[1] == "cpu":
            return "cpu", ["cpu"] * count
    if listed and len(listed) != count:
        raise RunError(f"{needs}, but --device names {len(listed)}. Name one for each rank, or leave --device out.")

    from qrun._devices import cuda_driver, cuda_match

    present = dict(enumerate(cuda_driver.capabilities()))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    found = f"{len(present)} {'was' if len(present) == 1 else 'were'} found"
    found += "" if visible is None else f" with CUDA_VISIBLE_DEVICES={visible}"
    if missing := [index for index in listed if index not in present]:
        raise RunError(f"There is no GPU {missing[0]}: {found}. Check nvidia-smi.")
    if not listed and len(present) < count:
        raise RunError(f"{needs}, but {found}. Use a machine with more, or compile the model for fewer ranks.")
    wanted = {index: present[index] for index in listed} or present
    if not (common := cuda_match.common(artifact, gpu_targets, wanted, len(wanted) if listed else count)):
        cards = ", ".join(f"cuda:{index} is sm{capability}" for index, capability in wanted.items())
        oldest = cuda_match.target_for(min(wanted.values()))[0]
        raise RunError(
            f"{needs} that all run one of its targets ({', '.join(artifact.targets)}), but {cards}. "
            f"Compile the model again with --target {oldest} --ptx."
        )
    return common[0], [f"cuda:{index}" for index in listed or common[1]]


def gather(artifact: Artifact, device: str | None, members: list[Member]) -> None:
    """Start the ranks, or call those that wait on other hosts. The caller ends `members`, even if this fails."""
    collectives = os.environ.get(COLLECTIVES_VARIABLE, "")
    if collectives not in ("", "nccl", "host"):
        raise RunError(f"{COLLECTIVES_VARIABLE} is {collectives!r}. Use nccl or host, or unset it.")
    if addresses := os.environ.get(RANKS_VARIABLE):
        for address in _addresses(artifact, addresses):
            members.append(Member(address, _call(address), None, None, device, collectives != "host"))
        return
    target, names = choose(artifact, device)
    shared = target != "cpu" and len(set(names)) < len(names)
    if shared:
        logging.getLogger("qrun").warning("Several ranks share a GPU. That is slow, and only good for a trial.")
    for rank, name in enumerate(names):
        environment = {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", "lo")}
        if shared:  # NCCL refuses two ranks on one card, unless it takes them to be on two hosts
            environment["NCCL_HOSTID"] = f"qrun-rank-{rank}"
        ours, theirs = socket.socketpair()
        nccl = collectives == "nccl" if shared else collectives != "host"
        members.append(Member(name, ours, Process(theirs, environment), target, name, nccl))


def _addresses(artifact: Artifact, text: str) -> list[str]:
    addresses = [address.strip() for address in text.split(",")]
    if len(addresses) != artifact.split.ranks or not os.environ.get(KEY_VARIABLE):
        raise RunError(
            f"{RANKS_VARIABLE} must list a HOST:PORT for each of {artifact.path}'s {artifact.split.ranks} ranks, "
            f"and {KEY_VARIABLE} must have their key."
        )
    return addresses


def _call(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        return wire.connect((host.strip("[]"), int(port)), os.environ[KEY_VARIABLE])
    except (OSError, ValueError, OverflowError) as error:
        raise RunError(f"Cannot reach the rank at {address}: {error}.") from None
