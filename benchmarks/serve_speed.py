"""Start the qrun server on an artifact, and measure it through HTTP as a client sees it.

python benchmarks/serve_speed.py ARTIFACT [--context 1024] [--streams 8] [--bandwidth 3080] [-- QRUN FLAGS]
"""

import asyncio
import json
import random
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import click

from processes import serving
from qrun._artifact import Artifact


class Arrival(NamedTuple):
    time: float  # by time.perf_counter
    tokens: int  # in the stream so far, if they are counted


class Client:
    def __init__(self, session: aiohttp.ClientSession, vocabulary: int) -> None:
        self.session, self.vocabulary = session, vocabulary
        self.random = random.Random(0)

    def prompt(self, tokens: int) -> list[int]:
        """New each time, so that nothing is cached."""
        return self.random.choices(range(self.vocabulary), k=tokens)

    async def stream(
        self, prompt: list[int], new_tokens: int, greedy: bool = True, counted: bool = False
    ) -> list[Arrival]:
        request = {
            "prompt": prompt,
            "max_tokens": new_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": counted},
        } | ({"temperature": 0} if greedy else {})
        arrivals, generated = [], 0
        async with self.session.post("/v1/completions", json=request) as response:
            if not response.ok:
                raise click.ClickException(f"The server answered {response.status}: {await response.text()}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if chunk.get("usage"):
                    generated = chunk["usage"]["completion_tokens"]
                if chunk.get("choices"):
                    arrivals.append(Arrival(time.perf_counter(), generated))
        if generated != new_tokens:
            raise click.ClickException(f"The server generated {generated} tokens instead of {new_tokens}.")
        return arrivals

    async def first_token_seconds(self, prompt_tokens: int) -> float:
        prompt, start = self.prompt(prompt_tokens), time.perf_counter()
        return (await self.stream(prompt, 1))[0].time - start

    async def decode_rate(self, streams: int, prompt_tokens: int, new_tokens: int) -> float:
        """Tokens per second of all streams together, without the time that their prompts take."""
        if streams == 1:
            arrivals = await self.stream(self.prompt(prompt_tokens), new_tokens)
            return (new_tokens - 1) / (arrivals[-1].time - arrivals[0].time)
        seconds = []
        for tokens in (1, new_tokens):  # prompts and decoding overlap, so time the prompts alone and subtract
            start = time.perf_counter()
            await asyncio.gather(*(self.stream(self.prompt(prompt_tokens), tokens) for _ in range(streams)))
            seconds.append(time.perf_counter() - start)
        return streams * (new_tokens - 1) / (seconds[1] - seconds[0])


@asynccontextmanager
async def connected(artifact: Path, flags: Sequence[str]) -> AsyncIterator[Client]:
    vocabulary = Artifact(artifact).report()["vocabulary"]
    with serving(artifact, flags) as (_, address):
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(address, connector=connector, timeout=timeout) as session:
            yield Client(session, vocabulary)


async def measure(
    artifact: Path, flags: Sequence[str], context: int, tokens: int, streams: Sequence[int], repeats: int
) -> dict[str, Any]:
    start = time.perf_counter()
    async with connected(artifact, flags) as client:
        await client.stream(client.prompt(min(context, 16)), 1)
        first_token = time.perf_counter() - start
        await client.stream(client.prompt(context), min(tokens, 8))  # warm up
        prefill = statistics.median([await client.first_token_seconds(context) for _ in range(repeats)])
        decode = {
            count: statistics.median([await client.decode_rate(count, context, tokens) for _ in range(repeats)])
            for count in sorted({1, *streams})
        }
    return {
        "context": context,
        "new_tokens": tokens,
        "start_to_first_token_seconds": first_token,
        "prefill_tokens_per_second": context / prefill,
        "decode": [{"streams": count, "tokens_per_second": rate} for count, rate in decode.items()],
    }


def add_traffic(result: dict[str, Any], target: dict[str, Any], bandwidth: float | None) -> None:
    """A decode step reads the weights once, and each stream's cache and state. Only one token's experts are counted."""
    length = result["context"] + result["new_tokens"] / 2
    cache = target["cache_bytes_per_token"] * length + target["window_bytes_per_token"] * min(length, target["window"])
    cache += 2 * target["state_bytes"]  # it is written back too
    for row in result["decode"]:
        steps = row["tokens_per_second"] / row["streams"]
        row["gigabytes_per_second"] = steps * (target["weight_bytes_per_token"] + row["streams"] * cache) / 1e9
        row["bandwidth_share"] = row["gigabytes_per_second"] / bandwidth if bandwidth else None


def describe(result: dict[str, Any]) -> str:
    rows = {
        "process start to first token": f"{result['start_to_first_token_seconds']:.2f} s",
        f"prefill of {result['context']} tokens": f"{result['prefill_tokens_per_second']:,.0f} tokens/s",
    }
    for row in result["decode"]:
        share = f" ({row['bandwidth_share']:.0%} of bandwidth)" if row["bandwidth_share"] else ""
        speed = f"{row['tokens_per_second']:,.1f} tokens/s, reading {row['gigabytes_per_second']:,.1f} GB/s{share}"
        rows[f"decode, {row['streams']} at once"] = speed
    return "\n".join(f"{label:30}{text}" for label, text in rows.items())


@click.command(help="Serve ARTIFACT and measure it through HTTP. Flags after -- go to qrun.")
@click.argument("artifact", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("flags", nargs=-1)
@click.option("--context", type=click.IntRange(1), default=1024, show_default=True, help="Tokens in each prompt.")
@click.option("--tokens", type=click.IntRange(2), default=256, show_default=True, help="Tokens in each reply.")
@click.option("--streams", type=click.IntRange(1), multiple=True, help="Also decode this many at once. Repeatable.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="The median is reported.")
@click.option("--bandwidth", type=float, help="The memory's speed in GB/s: 3080 was measured on an H100.")
@click.option("--target", help="Which of the artifact's targets to run, if it has several.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def main(
    artifact: Path,
    flags: tuple[str, ...],
    context: int,
    tokens: int,
    streams: tuple[int, ...],
    repeats: int,
    bandwidth: float | None,
    target: str | None,
    as_json: bool,
) -> None:
    try:
        report = json.loads((artifact / "report.json").read_bytes())
    except FileNotFoundError:
        raise click.UsageError(f"{artifact} is not an artifact. Compile the model with qcompile first.") from None
    targets = [target] if target else list(report["targets"])
    if len(targets) != 1 or targets[0] not in report["targets"]:
        raise click.UsageError(f"Choose --target from {', '.join(report['targets'])}.")
    flags = ("--device", "cpu" if targets == ["cpu"] else "cuda", *flags)
    result = asyncio.run(measure(artifact, flags, context, tokens, streams, repeats))
    add_traffic(result, report["targets"][targets[0]], bandwidth)
    click.echo(json.dumps({"model": report["name"], "target": targets[0]} | result) if as_json else describe(result))


if __name__ == "__main__":
    main()
