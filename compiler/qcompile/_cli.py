"""The `qcompile` command."""

import json
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import click

from qcompile._errors import CompileError

REFUSED, USAGE, FAULT, INTERRUPTED, TERMINATED = 1, 2, 70, 130, 143


class _Command(click.Command):
    """Gives each way of failing its exit status and, with --json, its object."""

    def parse_args(self, context: click.Context, words: list[str]) -> list[str]:
        self._as_json = "--json" in words  # known even if the words do not parse
        try:
            return super().parse_args(context, words)
        except click.UsageError as error:
            self._report(USAGE, error.format_message())
            raise

    def invoke(self, context: click.Context) -> None:
        try:
            super().invoke(context)
        except click.UsageError as error:
            self._report(USAGE, error.format_message())
            raise
        except CompileError as error:
            self._fail(REFUSED, str(error))
        except KeyboardInterrupt:
            self._fail(INTERRUPTED, "interrupted")
        except SystemExit as stop:
            if stop.code != TERMINATED:
                raise
            self._fail(TERMINATED, "terminated")
        except MemoryError:
            self._fail(REFUSED, "Memory ran out. Free some, or run on fewer cores: each holds a block of weights.")
        except BrokenPipeError:  # such as `| head`, which click deals with
            raise
        except Exception as error:
            traceback.print_exc()
            self._fail(FAULT, f"This is a fault in qcompile: {type(error).__name__}: {error}")

    def _fail(self, status: int, message: str) -> NoReturn:
        click.echo(f"qcompile: {message}", err=True)
        self._report(status, message)
        sys.exit(status)

    def _report(self, status: int, message: str) -> None:
        if self._as_json:
            click.echo(json.dumps({"ok": False, "exit_code": status, "error": message}, indent=2))


def _show_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from qrun._version import VERSION

        click.echo(f"qcompile {VERSION}")
        context.exit()


@click.command(
    cls=_Command,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)
@click.argument("model")
@click.option(
    "--target",
    metavar="T[,T...]",
    multiple=True,
    help="cpu, sm70, sm75, sm80, sm86, sm89, sm90, sm100, sm103, sm120 or sm121. sm_90, 9.0 and cards such as h100 "
    "work too. Default: the GPU present if it is supported, else cpu.",
)
@click.option("--ptx", is_flag=True, help="Also ship PTX, so that a newer card can run a target's code.")
@click.option(
    "--tp",
    "--tensor-parallel-size",
    "-tp",
    "tp",
    type=int,
    metavar="N",
    default=1,
    help="Share out each layer among N GPUs. It is faster than --pp if they have a fast link.",
)
@click.option(
    "--pp",
    "--pipeline-parallel-size",
    "-pp",
    "pp",
    type=int,
    metavar="N",
    default=1,
    help="Give each of N GPUs, or of N groups of --tp, a run of the layers. Any link will do.",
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
    help="The type of a GPU's activations, and of the key and value cache. half, float16 and bfloat16 work too. "
    "Default: chosen from the model's ranges.",
)
@click.option("--quantize", metavar="int8|int4", help="Round the matrices that the checkpoint holds unquantized.")
@click.option(
    "--activations",
    metavar="auto|fp8",
    default="auto",
    help="fp8 prefills faster with FP8 or 4-bit integer weights, at some cost in accuracy. Default: 16 bits.",
)
@click.option(
    "--tune",
    metavar="off|auto|full",
    help="off uses no records. auto, the default, times the kernels that have none, if the GPU is present. "
    "full times them all.",
)
@click.option("--tune-budget", metavar="SECONDS", type=float, help="Time for tuning. Default: 60, or 600 with full.")
@click.option("--tuning", metavar="FILE", help="Use the records of another machine: an artifact's tuning.json.")
@click.option("--revision", metavar="REV", help="A branch, tag or commit, when MODEL is a Hugging Face id.")
@click.option("--tokenizer", metavar="PATH|ID", help="A folder, file or Hugging Face id to take the tokenizer from.")
@click.option("--chat-template", metavar="FILE|TEXT", help="A Jinja template to use in place of the model's.")
@click.option(
    "--hf-overrides", metavar="JSON", multiple=True, help="Changes to the model's config, such as rope_scaling."
)
@click.option("--text-only", is_flag=True, help="Leave out the model's vision tower, so that it takes no images.")
@click.option("--mmproj", metavar="FILE", help="A GGUF model's vision tower. Default: the mmproj file beside it.")
@click.option("--trust-remote-code", is_flag=True, help="No effect: a checkpoint's code is never run.")
@click.option("-q", "--quantization", metavar="NAME", help="No effect: formats are read from the checkpoint.")
@click.option("--dry-run", is_flag=True, help="Read only headers, and print formats, types, padding and memory.")
@click.option("--json", "as_json", is_flag=True, help="Print the outcome, good or bad, as one JSON object on stdout.")
@click.option(
    "--max-model-len", type=click.IntRange(min=2), metavar="N", help="With --dry-run: the context to size memory for."
)
@click.option(
    "--version", is_flag=True, is_eager=True, expose_value=False, callback=_show_version, help="Show the version."
)
def main(
    model: str,
    target: tuple[str, ...],
    hf_overrides: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
    max_model_len: int | None,
    **given: Any,
) -> None:
    """Compile MODEL into an artifact that qrun serves.

    MODEL is a folder of safetensors, a GGUF file, an ONNX export, or a Hugging Face id such as org/name.
    With --tune or --tuning it may be an artifact, whose kernels are then chosen again.
    """
    if not dry_run and max_model_len:
        raise click.UsageError("--max-model-len is for --dry-run, or for qrun: an artifact serves any context length.")
    if len(hf_overrides) > 1:
        raise click.UsageError("--hf-overrides was given more than once. Put all the changes in one JSON object.")
    start = time.perf_counter()
    from qcompile import _console, _pipeline, _staging

    with _staging.unwinding_on_sigterm():
        options = _pipeline.Options.parse(target or None, hf_overrides=next(iter(hf_overrides), None), **given)
        if dry_run:
            from qcompile import _dry_run

            facts = _dry_run.survey(model, options, max_model_len)
            click.echo(json.dumps(facts, indent=2) if as_json else _dry_run.describe(facts))
            return
        with _console.progress() as progress:
            compiled = _pipeline.compile_model(model, options, progress)
    seconds = time.perf_counter() - start
    click.echo(_console.summary(compiled, progress, seconds), err=True)
    if as_json:
        click.echo(json.dumps(_console.outcome(compiled, progress, seconds), indent=2))
