"""qrun knows the compiler's flags only to say what to run instead."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from qrun._artifact import Artifact
from qrun._locate import is_model
from qrun._options import flag
from qrun._split import WHOLE, Split

VALUED = (
    "target",
    "output",
    "dtype",
    "quantize",
    "revision",
    "tokenizer",
    "mmproj",
    "chat_template",
    "hf_overrides",
    "quantization",
    "activations",
    "tune",
    "tune_budget",
    "tuning",
    "tp",
    "pp",
)
SWITCHES = ("ptx", "text_only", "trust_remote_code", "dry_run")
_ALIASES = {
    "output": ["-o"],
    "quantization": ["-q"],
    "tp": ["--tensor-parallel-size", "-tp"],
    "pp": ["--pipeline-parallel-size", "-pp"],
}
_Command = TypeVar("_Command", bound=Callable[..., Any])


def accepted(command: _Command) -> _Command:
    for name in (*VALUED, *SWITCHES):
        kind: dict[str, Any] = {"is_flag": True} if name in SWITCHES else {"multiple": True}
        command = click.option(flag(name), *_ALIASES.get(name, []), name, hidden=True, **kind)(command)
    return command


def advice(given_path: str, given: Mapping[str, Any], run_words: list[str]) -> str | None:
    """The commands that do what was asked, if that includes a build flag. `run_words` are qrun's own flags."""
    used = [name for name in (*VALUED, *SWITCHES) if given[name]]
    if set(used) <= set(Split._fields) and (not used or _is_split_so(given_path, given)):
        return None
    values: dict[str, Any] = {name: given[name] for name in used}
    model, remark = given_path, ""
    if is_model(given_path):
        usual = {"output": [f"artifacts/{_name(given_path)}"]}
        if given["device"] == "cpu":
            usual["target"] = ["cpu"]
    else:
        model, usual, remark = _rebuild(Artifact(given_path))
    values = usual | values
    words = _words(model, values)
    if given["dry_run"]:
        words += ["--json"] * given["json"]
        words += ["--max-model-len", str(given["max_model_len"])] if given["max_model_len"] else []
    commands = [["qcompile", *words], *([] if given["dry_run"] else [["qrun", values["output"][-1], *run_words]])]
    named = f"{' and '.join(map(flag, used))} {'are build flags' if used[1:] else 'is a build flag'}"
    return f"{named}. Run this{remark}:\n" + "\n".join(f"  {shlex.join(command)}" for command in commands)


def _is_split_so(given_path: str, given: Mapping[str, Any]) -> bool:
    """vLLM's users will repeat these flags when they serve."""
    split = WHOLE if is_model(given_path) else Artifact(given_path).split
    return all(value == str(count) for name, count in split._asdict().items() for value in given[name])


def adding_target(artifact: Artifact, target: str, ptx: bool = False) -> str:
    """Advice to build an artifact again, with one more target."""
    model, values, remark = _rebuild(artifact)
    values["target"] = [",".join(dict.fromkeys([*artifact.targets, target]))]
    return f"Run this{remark}:\n  {shlex.join(['qcompile', *_words(model, values | ({'ptx': []} if ptx else {}))])}"


def _words(model: str, values: Mapping[str, Sequence[str]]) -> list[str]:
    valued = (word for name in VALUED for value in values.get(name, ()) for word in (flag(name), value))
    return [model, *valued, *(flag(name) for name in SWITCHES if name in values)]


def _name(model: str) -> str:
    path = Path(os.path.abspath(model))
    named = path.parent if path.suffix in (".json", ".safetensors", ".onnx") else path
    return named.name.removesuffix(".gguf").replace(":", "-")


def _rebuild(artifact: Artifact) -> tuple[str, dict[str, list[str]], str]:
    """The model and flags that an artifact came from. It holds no local path, so those are left to fill in."""
    source = artifact.manifest.get("source", {})
    flags = {"target": [",".join(artifact.targets)], "output": [str(artifact.path)]}
    flags |= {name: [] if name in SWITCHES else [value] for name, value in source.get("flags", {}).items() if value}
    blanks = [name for name, value in source.get("flags", {}).items() if not value]
    flags |= {name: [name.upper()] for name in blanks}
    model = "MODEL"
    if "repository" in source:
        model = source["repository"] + (f":{source['quant']}" if "quant" in source else "")
        flags["revision"] = [source["revision"]]
    else:
        blanks.insert(0, "model")
    return model, flags, f", with {' and '.join(map(str.upper, blanks))} as when it was built" if blanks else ""
