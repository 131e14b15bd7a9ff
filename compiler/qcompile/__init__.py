"""Compile a language model checkpoint, ahead of time, into an artifact that `qrun` serves."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from qcompile._errors import CompileError

__all__ = ["CompileError", "compile"]


def compile(
    model: str | PathLike[str],
    *,
    target: str | Sequence[str] | None = None,
    output: str | PathLike[str] | None = None,
    dtype: str = "auto",
    quantize: Literal["int8", "int4"] | None = None,
    revision: str | None = None,
    tokenizer: str | PathLike[str] | None = None,
    chat_template: str | PathLike[str] | None = None,
    hf_overrides: Mapping[str, Any] | str | None = None,
    text_only: bool = False,
    mmproj: str | PathLike[str] | None = None,
    trust_remote_code: bool = False,
    quantization: str | None = None,
    activations: Literal["auto", "fp8"] = "auto",
    tune: Literal["off", "auto", "full"] | None = None,
    tune_budget: float | None = None,
    tuning: str | PathLike[str] | None = None,
    ptx: bool = False,
    tp: int = 1,
    pp: int = 1,
) -> Path:
    """Compile `model`, a folder, a file or a Hugging Face id, and return the artifact's folder.

    target         "cpu", a GPU such as "sm86", or several; by default the GPU present if it is supported, or else "cpu"
    output         by default artifacts/<model>-<target>; an older artifact there is replaced
    dtype          "auto", "bf16" or "fp16": the type of a GPU's activations, and of the key and value cache
    quantize       round the matrices that the checkpoint holds unquantized
    revision       a branch, tag or commit, for a Hugging Face id
    tokenizer      a folder, a file or a Hugging Face id whose tokenizer replaces the model's
    chat_template  a Jinja template, or its file
    hf_overrides   changes to the model's config, as a mapping or as JSON; one with no effect is an error
    text_only      leave out the model's vision tower
    mmproj         the file with a GGUF model's vision tower, if it is not the one beside the model
    activations    "fp8" rounds the inputs of FP8 and 4-bit matrices in large steps: faster, and less accurate
    tune           "off" uses no records; "auto", the default, times what has none, on a GPU; "full" times everything
    tune_budget    the most seconds to spend timing
    tuning         a file of records that were made on another machine
    ptx            also ship PTX, so that a newer card can run a target's code
    tp             share out each layer among this many ranks, one to a GPU
    pp             give each of this many ranks, or groups of `tp` ranks, a run of the layers

    With `tune`, `tune_budget` or `tuning`, `model` may be an artifact. It is tuned in place, or into `output`.
    `trust_remote_code` and `quantization` are accepted for other engines' sake, and only add a note to the report.
    Prints nothing: decisions and warnings go to the artifact's report.json. Raises CompileError on bad input.
    """
    from qcompile import _pipeline  # late, so that `qcompile --help` is instant

    options = _pipeline.Options.parse(
        target,
        output,
        dtype,
        quantize,
        revision,
        tokenizer=tokenizer,
        chat_template=chat_template,
        hf_overrides=hf_overrides,
        text_only=text_only,
        mmproj=mmproj,
        trust_remote_code=trust_remote_code,
        quantization=quantization,
        activations=activations,
        tune=tune,
        tune_budget=tune_budget,
        tuning=tuning,
        ptx=ptx,
        tp=tp,
        pp=pp,
    )
    return _pipeline.compile_model(model, options).path
