"""How much of the engine's own decode speed reaches HTTP clients, when greedy and with the model's default sampling.

python benchmarks/http_share.py ARTIFACT [--streams 1 --streams 64] [-- QRUN FLAGS]
"""

import asyncio
import json
import statistics
from bisect import bisect_right
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import click

from processes import python
from qrun._artifact import Artifact
from serve_speed import Arrival, Client, connected

SMALLEST_STEP = 256  # tokens; it bounds how far the first stream gets ahead of the last


def steady_rate(streams: Sequence[Sequence[Arrival]], steps: int) -> float:
    """Tokens per second that arrive in the `steps` after the last stream's first token, as `qrun --bench` counts."""
    last = max(streams, key=lambda arrivals: arrivals[0].time)
    start = last[0].time
    stop = next(arrival.time for arrival in last if arrival.tokens >= last[0].tokens + steps)
    if any(arrivals[-1].time < stop for arrivals in streams):
        raise click.ClickException("A stream ended before the others were timed. Raise --max-num-batched-tokens.")

    def tokens_by(time: float) -> int:
        return sum(each[bisect_right(each, time, key=lambda arrival: arrival.time) - 1].tokens for each in streams)

    return (tokens_by(stop) - tokens_by(start)) / (stop - start)


async def _served_rate(client: Client, streams: int, context: int, steps: int, greedy: bool) -> float:
    tokens = steps + 2 + (streams - 1) * (1 + context // SMALLEST_STEP)
    asked = (client.stream(client.prompt(context), tokens, greedy, counted=True) for _ in range(streams))
    return steady_rate(await asyncio.gather(*asked), steps)


async def served_rates(
    artifact: Path, flags: Sequence[str], loads: Sequence[tuple[int, bool]], context: int, steps: int, repeats: int
) -> list[float]:
    rates = []
    async with connected(artifact, flags) as client:
        for streams, greedy in loads:
            await _served_rate(client, streams, min(context, 16), 4, greedy)  # warm up
            runs = [await _served_rate(client, streams, context, steps, greedy) for _ in range(repeats)]
            rates.append(statistics.median(runs))
    return rates


@click.command(help="Time ARTIFACT through HTTP and by qrun --bench, and print JSON lines. Flags after -- go to qrun.")
@click.argument("artifact", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("flags", nargs=-1)
@click.option("--streams", type=click.IntRange(1), multiple=True, default=(1, 64), show_default=True)
@click.option("--context", type=click.IntRange(1), default=1024, show_default=True, help="Tokens in each prompt.")
@click.option("--tokens", type=click.IntRange(2), default=256, show_default=True, help="Steps to time.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="The median is reported.")
def main(artifact: Path, flags: Sequence[str], streams: Sequence[int], context: int, tokens: int, repeats: int) -> None:
    defaults = Artifact(artifact).text_settings().generation
    loads = list(product(streams, (True, False)))
    rates = asyncio.run(served_rates(artifact, flags, loads, context, tokens, repeats))
    for (count, greedy), served in zip(loads, rates, strict=True):
        sampling = {"temperature": 0} if greedy else {"temperature": 1} | defaults
        bench = ["--bench", "--json", "--bench-sequences", count, "--bench-context", context, "--max-tokens", tokens]
        printed = python("-m", "qrun", artifact, *flags, *bench, "--temperature", sampling["temperature"])
        own = json.loads(printed)["decode_tokens_per_second"]
        click.echo(json.dumps({"streams": count, **sampling, "engine": own, "http": served, "share": served / own}))


if __name__ == "__main__":
    main()
