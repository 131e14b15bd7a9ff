"""Compare the cpu target with llama.cpp on one GGUF file, with the same threads, in alternating rounds.

python benchmarks/cpu_peer.py MODEL.gguf --llama-bench PATH [--threads N]

Build llama.cpp with -DGGML_NATIVE=ON: packaged builds can be several times slower.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

import qcompile
from qrun._devices.cpu_host import usable_cores

PROMPT_TOKENS, NEW_TOKENS = 512, 128


def read_json(*command: object) -> Any:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise click.ClickException(f"{command[0]} failed: {result.stderr.strip()[-2000:]}")
    return json.loads(result.stdout)


def llama_cpp(bench: Path, model: Path, threads: int, depth: int) -> list[float]:
    """Prefill, decode, and decode after `depth` tokens: each the median of five runs."""

    def speeds(*options: object) -> list[float]:
        tests = read_json(bench, "-m", model, "-t", threads, "-r", 5, "-o", "json", "-n", NEW_TOKENS, *options)
        return [statistics.median(test["samples_ts"]) for test in tests]

    return speeds("-p", PROMPT_TOKENS) + speeds("-p", 0, "-d", depth)


def ours(artifact: Path, threads: int, depth: int) -> tuple[list[float], str]:
    """The same three figures. Unlike llama-bench's, they include scheduling and sampling."""

    def bench(context: int, new_tokens: int) -> Any:
        options = ("--threads", threads, "--bench-context", context, "--max-tokens", new_tokens, "--temperature", 0)
        return read_json(sys.executable, "-m", "qrun", artifact, "--bench", "--json", *options)

    prefill = bench(PROMPT_TOKENS, 1)
    decodes = [bench(context, NEW_TOKENS)["decode_tokens_per_second"] for context in (1, depth)]
    return [prefill["prefill_tokens_per_second"], *decodes], prefill["device"]


@click.command(help=__doc__)
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--llama-bench", required=True, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--threads", type=click.IntRange(1), default=usable_cores)
@click.option("--depth", type=click.IntRange(1), default=1024, help="Tokens in the cache for the second decode test.")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(model: Path, llama_bench: Path, threads: int, depth: int, rounds: int) -> None:
    our_rounds, their_rounds = [], []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            artifact = qcompile.compile(model, target="cpu", output=Path(scratch) / "artifact")
        except qcompile.CompileError as error:
            raise click.ClickException(str(error)) from None
        for _ in range(rounds):
            their_rounds.append(llama_cpp(llama_bench.resolve(), model, threads, depth))
            speeds, device = ours(artifact, threads, depth)
            our_rounds.append(speeds)

    def cell(figures: list[float]) -> str:
        return f"{statistics.median(figures):,.0f} ({min(figures):,.0f} to {max(figures):,.0f})"

    print(f"{model.name} on {device}. Tokens per second: the median and range of {rounds} rounds.\n")
    print("| Test | qrun | llama.cpp | Ratio |\n|---|---|---|---|")
    tests = (f"prefill, {PROMPT_TOKENS} tokens", f"decode, {NEW_TOKENS} tokens", f"decode after {depth:,} tokens")
    for index, test in enumerate(tests):
        mine, theirs = ([speeds[index] for speeds in side] for side in (our_rounds, their_rounds))
        print(f"| {test} | {cell(mine)} | {cell(theirs)} | {statistics.median(mine) / statistics.median(theirs):.2f} |")


if __name__ == "__main__":
    main()
