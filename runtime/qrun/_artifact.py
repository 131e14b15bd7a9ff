"""The layout of an artifact folder, and reading it."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qrun._plan import Plan

FORMAT = 1
MANIFEST = "manifest.json"
REPORT = "report.json"
SELF_TEST = "self_test.npz"
TOKENIZER = "text/tokenizer.json"
TEXT_SETTINGS = "text/settings.json"
WEIGHT_ALIGNMENT = 256


def plan_file(target: str) -> str:
    return f"targets/{target}/plan.json"


def kernel_file(target: str, file: str) -> str:
    return f"targets/{target}/kernels/{file}"


@dataclass(frozen=True)
class TextSettings:
    """What goes with the tokenizer."""

    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; "default" is for plain chats
    special_tokens: dict[str, str] = field(default_factory=dict)  # template variables, such as bos_token
    prefix_ids: list[int] = field(default_factory=list)  # put before raw text: the BOS, if the model wants one
    stop_ids: list[int] = field(default_factory=list)
    generation: dict[str, float] = field(default_factory=dict)  # defaults for temperature, top_p and top_k


@dataclass(frozen=True)
class Image:
    """One target's share of an artifact: all that a device loads."""

    plan: Plan
    kernels: Path  # the folder of the plan's kernel files
    weights: Path
    data_start: int  # where tensor data begins in the weights file
    tensors: dict[str, tuple[int, int]]  # start and stop, from data_start; starts are aligned


class Artifact:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.manifest: dict[str, Any] = json.loads((self.path / MANIFEST).read_bytes())
        self.name: str = self.manifest["name"]
        self.context: int = self.manifest["context"]
        self.targets: list[str] = list(self.manifest["targets"])

    def text_settings(self) -> TextSettings:
        return TextSettings(**json.loads((self.path / TEXT_SETTINGS).read_bytes()))

    def image(self, target: str) -> Image:
        plan = Plan.from_json((self.path / plan_file(target)).read_text(encoding="utf-8"))
        weights = self.path / self.manifest["targets"][target]["weights"]
        with weights.open("rb") as file:
            (size,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(size))
        tensors = {name: tuple(entry["data_offsets"]) for name, entry in header.items() if name != "__metadata__"}
        return Image(plan, self.path / kernel_file(target, ""), weights, 8 + size, tensors)
