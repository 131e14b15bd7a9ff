"""Compile a language model checkpoint, ahead of time, into an artifact that `qrun` serves."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal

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
) -> Path:
    """Compile `model`, a folder, a file or a Hugging Face id, and return the artifact's folder.

    target    "cpu", "sm90", or several; by default the GPU present if it is supported, or else "cpu"
    output    by default artifacts/<model>-<target>; an older artifact there is replaced
    dtype     "auto", "bf16" or "fp16": the type of a GPU's activations, and of the key and value cache
    quantize  round the matrices that the checkpoint holds unquantized
    revision  a branch, tag or commit, for a Hugging Face id

    Prints nothing: decisions and warnings go to the artifact's report.json. Raises CompileError on bad input.
    """
    from qcompile import _pipeline  # late, so that `qcompile --help` is instant

    options = _pipeline.Options.parse(target, output, dtype, quantize, revision)
    return _pipeline.compile_model(model, options).path
