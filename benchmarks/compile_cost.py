"""Measure what a compile costs, with an empty kernel cache. It needs Linux, for /proc.

python benchmarks/compile_cost.py MODEL --target sm90 [-o ARTIFACT]     wall time and peak memory
python benchmarks/compile_cost.py MODEL --target sm90 --kernels-only    the kernel build alone
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

SAMPLE_SECONDS = 0.02


def private_bytes(process: int) -> int:
    """Anonymous memory, resident or swapped. Mapped files are left out: the system can drop them at any time."""
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * sum(int(size) for size in re.findall(r"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+) kB", status, re.M))


def whole_compile(arguments: list[str]) -> dict[str, float]:
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, "-m", "qcompile", *arguments]) as compiler:
        while compiler.poll() is None:
            peak = max(peak, private_bytes(compiler.pid))
            time.sleep(SAMPLE_SECONDS)
    if compiler.returncode:
        sys.exit(compiler.returncode)
    if not peak:
        raise click.ClickException("This system's /proc does not report private memory.")
    return {"wall_seconds": time.perf_counter() - start, "peak_private_gigabytes": peak / 1e9}


def kernels_alone(model: str, target: str | None, dtype: str, quantize: str | None) -> dict[str, float]:
    """From shapes alone, so every value is taken to fit its preferred type."""
    from qcompile import CompileError, _checkpoint, _pipeline, _program
    from qcompile._progress import Progress

    try:
        options, progress = _pipeline.Options.parse(target, None, dtype, quantize), Progress()
        graph = _checkpoint.load(model, quantize=options.quantize).graph
        programs = [_program.prepare(graph, name, options.dtype) for name in options.targets]
        sources = len(_program.build_kernels(programs, progress))
    except CompileError as error:
        raise click.ClickException(str(error)) from None
    return {"kernel_seconds": progress.seconds["kernels"], "sources": sources}


@click.command(help="Compile MODEL with an empty kernel cache, and report the time and the main process's memory.")
@click.argument("model")
@click.option("--target")
@click.option("--dtype", default="auto")
@click.option("--quantize")
@click.option("-o", "--output", help="Keep the artifact here.")
@click.option("--kernels-only", is_flag=True, help="Time the kernel build with nothing else running.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def main(
    model: str,
    target: str | None,
    dtype: str,
    quantize: str | None,
    output: str | None,
    kernels_only: bool,
    as_json: bool,
) -> None:
    if kernels_only and output:
        raise click.UsageError("--kernels-only writes no artifact.")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["QCOMPILE_CACHE"] = f"{scratch}/cache"
        if kernels_only:
            result = kernels_alone(model, target, dtype, quantize)
        else:
            flags = {"target": target, "dtype": dtype, "quantize": quantize, "output": output or f"{scratch}/artifact"}
            result = whole_compile([model, *(f"--{flag}={value}" for flag, value in flags.items() if value)])
    result["cores"] = len(os.sched_getaffinity(0))
    lines = (f"{name.replace('_', ' '):24}{value:.4g}" for name, value in result.items())
    click.echo(json.dumps(result) if as_json else "\n".join(lines))


if __name__ == "__main__":
    main()
