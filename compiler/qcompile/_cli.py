"""The `qcompile` command."""

import sys
import time
from pathlib import Path

import click

from qcompile._errors import CompileError


def _show_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from qcompile._version import version

        click.echo(f"qcompile {version()}")
        context.exit()


@click.command(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.argument("model")
@click.option(
    "--target",
    metavar="T[,T...]",
    multiple=True,
    help="cpu or sm90 (also sm_90, 9.0, h100, h200). Default: the GPU present if it is supported, else cpu.",
)
@click.option(
    "-o",
    "--output",
    metavar="DIR",
    type=Path,
    help="The artifact's folder. An older artifact there is replaced. Default: artifacts/<model>-<target>.",
)
@click.option(
    "--dtype",
    metavar="auto|bf16|fp16",
    default="auto",
    help="The type of a GPU's activations, and of the key and value cache. Default: chosen from the model's ranges.",
)
@click.option("--quantize", metavar="int8|int4", help="Round the matrices that the checkpoint holds unquantized.")
@click.option("--revision", metavar="REV", help="A branch, tag or commit, when MODEL is a Hugging Face id.")
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_show_version, help="Show the version."
)
def main(
    model: str, target: tuple[str, ...], output: Path | None, dtype: str, quantize: str | None, revision: str | None
) -> None:
    """Compile MODEL into an artifact that qrun serves.

    MODEL is a folder of safetensors, a GGUF file, or a Hugging Face id such as HuggingFaceTB/SmolLM2-135M-Instruct.
    """
    start = time.perf_counter()
    from qcompile import _console, _pipeline

    try:
        options = _pipeline.Options.parse(target or None, output, dtype, quantize, revision)
        with _console.progress() as progress:
            compiled = _pipeline.compile_model(model, options, progress)
    except CompileError as error:
        sys.exit(f"qcompile: {error}")
    except KeyboardInterrupt:
        click.echo("qcompile: interrupted", err=True)
        sys.exit(130)
    click.echo(_console.summary(compiled, progress.seconds, time.perf_counter() - start), err=True)
