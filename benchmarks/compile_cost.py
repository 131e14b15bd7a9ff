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
MEASURES = {
    "peak_private_gigabytes": "RssAnon|RssShmem|VmSwap",  # some sandboxes do not report these
    "peak_resident_gigabytes": "VmRSS",  # with mapped files, which the system can drop at any time
}


def whole_compile(arguments: list[str]) -> dict[str, float]:
    """`arguments` are Python's."""
    start, peaks = time.perf_counter(), dict.fromkeys(MEASURES, 0.0)
    with subprocess.Popen([sys.executable, *arguments]) as compiler:
        while compiler.poll() is None:
            status = Path(f"/proc/{compiler.pid}/status").read_text()
            for name, fields in MEASURES.items():
                sizes = re.findall(rf"^(?:{fields}):\s+(\d+) kB", status, re.MULTILINE)
                peaks[name] = max(peaks[name], 1024 * sum(map(int, sizes)) / 1e9)
            time.sleep(SAMPLE_SECONDS)
    if compiler.returncode:
        raise subprocess.CalledProcessError(compiler.returncode, compiler.args)
    return {"wall_seconds": time.perf_counter() - start} | {name: peak for name, peak in peaks.items() if peak}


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
            given = [f"--{flag}={value}" for flag, value in flags.items() if value]
            try:
                result = whole_compile(["-m", "qcompile", model, *given])
            except subprocess.CalledProcessError as error:  # qcompile has said why
                sys.exit(error.returncode)
    result["cores"] = len(os.sched_getaffinity(0))
    lines = (f"{name.replace('_', ' '):26}{value:.4g}" for name, value in result.items())
    click.echo(json.dumps(result) if as_json else "\n".join(lines))


if __name__ == "__main__":
    main()
