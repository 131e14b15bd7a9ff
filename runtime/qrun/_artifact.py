"""The layout of an artifact folder, and reading it."""

import hashlib
import json
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from qrun._errors import RunError
from qrun._plan import Plan
from qrun._split import Split
from qrun._variants import PLAIN, Variant, arguments, without_draft
from qrun._version import VERSION
from qrun._vision.settings import VisionSettings

FORMAT = 2
MANIFEST = "manifest.json"
MAIN = "__main__.py"
WHEEL = f"runtime/qrun-{VERSION}-py3-none-any.whl"  # in the artifacts that carry this qrun
REPORT = "report.json"
SELF_TEST = "self_test.npz"
TOKENIZER = "text/tokenizer.json"
TEXT_SETTINGS = "text/settings.json"
VISION_SETTINGS = "vision/settings.json"
VISION_TEST = "vision/self_test.npz"
FP8 = ".fp8"  # ends the suffix of a plan whose cache is E4M3, and the name of its target in the self-test
WEIGHT_ALIGNMENT = 256
_MAX_HEADER = 100_000_000  # the safetensors format's own limit


class FileEntry(TypedDict):
    size: int
    sha256: str


def sealed(manifest: dict[str, Any]) -> dict[str, Any]:
    """With a hash of its own content, which so stands for the whole artifact."""
    content = {key: value for key, value in manifest.items() if key != "sha256"}
    return content | {"sha256": hashlib.sha256(json.dumps(content).encode()).hexdigest()}


def plan_file(target: str, suffix: str = "") -> str:
    return f"targets/{target}/plan{suffix}.json"


def kernel_file(target: str, file: str) -> str:
    return f"targets/{target}/kernels/{file}"


@dataclass(frozen=True)
class TextSettings:
    """What goes with the tokenizer."""

    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; "default" is for plain chats
    special_tokens: dict[str, str] = field(default_factory=dict)  # template variables, such as bos_token
    prefix_ids: list[int] = field(default_factory=list)  # put before raw text: the BOS, if the model wants one
    stop_ids: list[int] = field(default_factory=list)
    generation: dict[str, float] = field(default_factory=dict)  # sampling defaults, by the API's names
    tool_format: str | None = None  # keys of the tables in _text/formats.py
    reasoning_format: str | None = None


@dataclass(frozen=True)
class Image:
    """What one rank of one target has of an artifact: all that a device loads."""

    plan: Plan
    kernels: Path  # the folder of the plan's kernel files
    weights: Path
    data_start: int  # where tensor data begins in the weights file
    tensors: dict[str, tuple[int, int]]  # start and stop, from data_start; starts are aligned


class Artifact:
    """Opening one checks the size of every file, and the hash of all but the weights, which would take too long."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))  # unlike Path's, it leaves an unknown ~user alone
        self.manifest = self._read_manifest()
        try:
            self.name: str = self.manifest["name"]
            self.context = int(self.manifest["context"])
            self.split = Split(**self.manifest.get("split", {}))
            self._weights = {
                (target, rank): str((entry["ranks"][rank] if self.split.ranks > 1 else entry)["weights"])
                for target, entry in self.manifest["targets"].items()
                for rank in range(self.split.ranks)
            }
            self._files = {name: (entry["size"], entry["sha256"]) for name, entry in self.manifest["files"].items()}
        except (LookupError, TypeError, ValueError, AttributeError):
            raise self._damaged(MANIFEST, "is incomplete") from None
        self.targets = [target for target, rank in self._weights if rank == 0]
        plans = (plan_file(target, self.split.suffix(rank)) for target, rank in self._weights)
        needed = (REPORT, SELF_TEST, TOKENIZER, TEXT_SETTINGS, *plans, *self._weights.values())
        if not self.targets or not self._files.keys() >= set(needed):
            raise self._damaged(MANIFEST, "is incomplete")
        if outside := [name for name in self._files if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise self._damaged(MANIFEST, f"lists {outside[0]}, outside the folder")
        # The first artifacts of this format had neither a runtime nor a hash of the manifest.
        if ("sha256" in self.manifest or MAIN in self._files) and self.manifest != sealed(self.manifest):
            raise self._damaged(MANIFEST, "has changed since it was compiled")
        for name in self._files:
            self._check(name, hashed=name not in self._weights.values())

    def verify(self) -> None:
        """Hash every file, the weights too."""
        for name in self._files:
            self._check(name, hashed=True)

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = json.loads(self.read(REPORT))
        return report

    def text_settings(self) -> TextSettings:
        return TextSettings(**json.loads(self.read(TEXT_SETTINGS)))

    def vision_settings(self) -> VisionSettings | None:
        return VisionSettings(**json.loads(self.read(VISION_SETTINGS))) if VISION_SETTINGS in self._files else None

    def plan(self, target: str, rank: int = 0, variant: Variant = PLAIN) -> Plan:
        if target not in self.targets:
            built = " and ".join(self.targets)
            raise RunError(f"{self.path} was compiled for {built}. Compile the model again with --target {target}.")
        if (file := plan_file(target, self.split.suffix(rank) + FP8 * variant.fp8)) not in self._files:
            raise RunError(
                f"{self.path} has no kernels for an FP8 cache on {target}. Compile the model again with this version "
                "of qcompile, or leave out --kv-cache-dtype."
            )
        plan = Plan.from_json(self.read(file).decode())
        return plan if variant.draft else without_draft(plan)

    def image(self, target: str, rank: int = 0, variant: Variant = PLAIN) -> Image:
        plan, weights = self.plan(target, rank, variant), self._weights[target, rank]
        data_start, stored = self._read_header(weights)
        used = {argument.name for argument in arguments(plan) if argument.kind == "weight"}
        if missing := used - stored.keys():
            raise self._damaged(weights, f"lacks tensor {min(missing)}")
        tensors = {name: span for name, span in stored.items() if name in used}  # a draft's come last, and may stay out
        return Image(plan, self.path / kernel_file(target, ""), self.path / weights, data_start, tensors)

    def _read_manifest(self) -> dict[str, Any]:
        compile_it = "An artifact is the folder that `qcompile MODEL` writes."
        try:
            manifest = json.loads(self.read(MANIFEST))
        except (FileNotFoundError, NotADirectoryError):
            cause = f"is not an artifact: it has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise RunError(f"{self.path} {cause}. {compile_it}") from None
        except OSError as error:
            raise self._unreadable(MANIFEST, error) from None
        except (ValueError, RecursionError):
            raise self._damaged(MANIFEST, "is not valid JSON") from None
        if not isinstance(manifest, dict) or not isinstance(manifest.get("format"), int):
            raise RunError(f"{self.path} is not an artifact: its {MANIFEST} is another program's. {compile_it}")
        if manifest["format"] != FORMAT:
            remedy = "Upgrade qrun, or compile" if manifest["format"] > FORMAT else "Compile"
            versions = f"has artifact format {manifest['format']}, and this qrun reads format {FORMAT}"
            raise RunError(f"{self.path} {versions}. {remedy} the model again with this version of qcompile.")
        return manifest

    def _check(self, name: str, hashed: bool) -> None:
        size, digest = self._files[name]
        try:
            with (self.path / name).open("rb") as file:
                if (found := file.seek(0, 2)) != size:
                    raise self._damaged(name, f"has {found} bytes instead of {size}")
                file.seek(0)
                if hashed and hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise self._damaged(name, "has changed since it was compiled")
        except FileNotFoundError:
            raise self._damaged(name, "is missing") from None
        except OSError as error:
            raise self._unreadable(name, error) from None

    def _read_header(self, name: str) -> tuple[int, dict[str, tuple[int, int]]]:
        """Native code will trust these offsets, and no hash has vouched for them: they must tile the file."""
        damaged, file_size = self._damaged(name, "has a damaged header"), self._files[name][0]
        tensors, end = {}, 0
        try:
            with (self.path / name).open("rb") as file:
                (size,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(min(size, file_size, _MAX_HEADER)))
            for tensor, entry in header.items():
                start, stop = tensors[tensor] = tuple(entry["data_offsets"])
                if start != end or start % WEIGHT_ALIGNMENT or entry["shape"] != [stop - start]:
                    raise damaged
                end = stop
        except (struct.error, ValueError, KeyError, TypeError, AttributeError):
            raise damaged from None
        if 8 + size + end != file_size:
            raise damaged
        return 8 + size, tensors

    def _damaged(self, name: str, how: str) -> RunError:
        return RunError(f"The artifact {self.path} is damaged: {name} {how}. Copy it again, or compile it again.")

    def _unreadable(self, name: str, error: OSError) -> RunError:
        return RunError(f"Cannot read {self.path / name}: {error.strerror}. Check the file and its permissions.")
