"""What a fleet serves, and what each replica needs of the cluster."""

import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._options import Options


class Replicas(NamedTuple):
    fewest: int = 1
    most: int = 1

    @staticmethod
    def parse(text: str) -> "Replicas":
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", text)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise ValueError(f"{text!r} is neither a count such as 2 nor a range such as 1-4. The least is 1.")
        return Replicas(int(match[1]), int(match[2] or match[1]))

    def __str__(self) -> str:
        return str(self.most) if self.fewest == self.most else f"{self.fewest}-{self.most}"


class Front(NamedTuple):
    """What clients see of a server."""

    served_name: str | None
    api_key: str | None
    origins: frozenset[str]
    media_hosts: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Spec:
    path: str  # absolute, and the same on every host
    options: Options
    front: Front
    replicas: Replicas
    on_gpu: bool
    ranks: int
    tp: int
    takes_images: bool = False

    @property
    def sequences(self) -> int:
        """That one replica runs at once, at most."""
        return self.options.max_num_seqs or (256 if self.on_gpu else 64)

    @property
    def rank_resources(self) -> dict[str, float]:
        return {"CPU": 1, "GPU": 1} if self.on_gpu else {"CPU": self.options.threads or 1}


def _wants_gpu(artifact: Artifact, device: str | None) -> bool:
    """Ray must be told before a replica has a host, so this cannot go by the GPUs that are present."""
    if device not in (None, "cpu", "cuda"):
        raise RunError(f"Ray chooses each replica's GPUs, so --device is cpu or cuda here, not {device!r}.")
    on_gpu = device == "cuda" or (device is None and artifact.targets != ["cpu"])
    if not any((target != "cpu") == on_gpu for target in artifact.targets):
        raise RunError(
            f"{artifact.path} was compiled for {', '.join(artifact.targets)}, so it cannot run with --device {device}. "
            f"Compile it again with {'a --target such as sm90' if on_gpu else '--target cpu'}."
        )
    return on_gpu


def make_spec(artifact: Artifact, options: Options, front: Front, replicas: Replicas) -> Spec:
    on_gpu = _wants_gpu(artifact, options.device)
    if on_gpu:
        options = replace(options, device="cuda")
    else:  # left to choose, it would take every core of its host, whatever Ray had given it
        options = replace(options, device="cpu", threads=options.threads or 1)
    split, takes_images = artifact.split, artifact.vision_settings() is not None
    return Spec(os.path.abspath(artifact.path), options, front, replicas, on_gpu, split.ranks, split.tp, takes_images)
