"""Compile and serve models of real shapes with random weights. Prints a JSON object for each, one to a line.

python benchmarks/model_speed.py model-shapes.json --kernels-only
python benchmarks/model_speed.py model-shapes.json --cut
python benchmarks/model_speed.py model-shapes.json Qwen3-30B-A3B --context 1024 --context 16384
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from compile_cost import whole_compile
from processes import RECORDS_ONLY, python
from qcompile import CompileError, _program
from qcompile._progress import Progress
from random_checkpoint import lazy_checkpoint
from random_formats import FORMATS
from random_model import RandomModel

WRITER, TIMER = (str(Path(__file__).with_name(f"{name}.py")) for name in ("random_checkpoint", "serve_speed"))


def period(config: dict[str, Any]) -> int:
    """The fewest layers that include every kind, and at least four."""
    text = config.get("text_config", config)
    repeats = (text.get(key, 0) for key in ("sliding_window_pattern", "full_attention_interval"))
    return int(max(4, *repeats, text.get("first_k_dense_replace", 0) + 1))


def kernels_and_plan(model: RandomModel, target: str) -> dict[str, float]:
    start = time.perf_counter()
    program = _program.prepare(lazy_checkpoint(model).graph, target)
    binaries = _program.build_kernels([program], Progress())
    plan = program.ranks[0].plan(binaries)
    return {
        "seconds": time.perf_counter() - start,
        "kernels": len(plan.kernels),
        "launches": len(plan.programs["text"]),
        "most_shared_bytes": max(kernel.shared_bytes for kernel in plan.kernels.values()),
        "weight_gigabytes": sum(packed.size for packed in program.ranks[0].lowered.weights.values()) / 1e9,
    }


def compile_and_serve(
    flags: Sequence[str], target: str, lazy: bool, contexts: Sequence[int], tokens: int, scratch: Path
) -> dict[str, Any]:
    source, artifact = str(scratch / "source"), str(scratch / "artifact")
    if lazy:
        result: dict[str, Any] = whole_compile([WRITER, artifact, *flags, "--lazy", "--target", target])
    else:
        python(WRITER, source, *flags)
        result = whole_compile(["-m", "qcompile", source, "--target", target, "--output", artifact, RECORDS_ONLY])
    result["check"] = python("-m", "qrun", artifact, "--check", "--max-num-seqs=1", "--max-model-len=4096").strip()
    timing = [TIMER, artifact, "--json", f"--tokens={tokens}"]
    return result | {"served": [json.loads(python(*timing, f"--context={context}")) for context in contexts]}


@click.command(help="Measure the entries NAMES of SHAPES, a JSON object of configs by name. Default: all of them.")
@click.argument("shapes", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--target", type=click.Choice(["sm90", "cpu"]), default="sm90", show_default=True)
@click.option("--format", type=click.Choice(list(FORMATS)), default="mxfp4", show_default=True)
@click.option("--cut", is_flag=True, help="Keep one period of the layers, and at least four.")
@click.option("--kernels-only", is_flag=True, help="Build the kernels and the plan, and read no weight.")
@click.option("--lazy", is_flag=True, help="Compile from the generators, with no checkpoint on disk.")
@click.option("--context", "contexts", type=click.IntRange(1), multiple=True, help="Time it here. Repeatable.")
@click.option("--tokens", type=click.IntRange(2), default=256, show_default=True, help="Tokens in each timed reply.")
@click.option("--scratch", type=click.Path(exists=True, file_okay=False), help="Where the temporary files go.")
def main(
    shapes: Path,
    names: Sequence[str],
    target: str,
    format: str,
    cut: bool,
    kernels_only: bool,
    lazy: bool,
    contexts: Sequence[int],
    tokens: int,
    scratch: str | None,
) -> None:
    configs, failed = json.loads(shapes.read_bytes()), False
    if unknown := set(names) - set(configs):
        raise click.UsageError(f"No shape is named {min(unknown)}. Choose from {', '.join(configs)}.")
    for name in names or configs:
        layers = period(configs[name]) if cut else None
        flags = [f"--shapes={shapes}", f"--shape={name}", f"--format={format}", *[f"--layers={layers}"] * cut]
        result: dict[str, Any] = {"shape": name, "layers": layers or "all"}
        try:
            if kernels_only:
                result |= kernels_and_plan(RandomModel.make(name, shapes, format, layers), target)
            else:
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    result |= compile_and_serve(flags, target, lazy, contexts, tokens, Path(folder))
        except (CompileError, click.ClickException, subprocess.CalledProcessError) as error:
            result["error"], failed = str(error), True  # the other shapes are still worth their time
        click.echo(json.dumps(result))
    sys.exit(failed)


if __name__ == "__main__":
    main()
