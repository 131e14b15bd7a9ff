"""Load a server with mixed, cancelled and bad requests, and check every reply against the same request made alone.

python benchmarks/soak.py ARTIFACT --seconds 600 -- --max-model-len 512 --kv-cache-memory-bytes 40000000

Replies must be equal, which holds on the CPU, where batching changes no bit. It needs Linux, for /proc.
"""

import asyncio
import json
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import click

from processes import serving
from soak_requests import Ask, bad_request, good_requests, texts

WARM_UP = 0.3  # of the time; memory is compared from then on
MOST_GROWTH = 0.05


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)

    def count(self, outcome: str, right: bool, detail: object) -> None:
        self.outcomes[outcome] += 1
        if not right:
            self.faults.append(f"{outcome}: {detail!r:.400}")


async def _reply(session: aiohttp.ClientSession, ask: Ask, **fields: object) -> tuple[int, object]:
    async with session.post(ask.path, json=ask.body | fields) as response:
        body = await response.text()
        return response.status, texts(body) if response.status == 200 else body


async def _client(
    session: aiohttp.ClientSession, expected: Sequence[tuple[Ask, object]], rng: random.Random, end: float, tally: Tally
) -> None:
    while time.monotonic() < end:
        (ask, alone), draw = rng.choice(expected), rng.random()
        if draw < 0.1:
            path, body = bad_request(rng)
            async with session.post(path, data=body) as response:
                text = await response.text()
                tally.count("refused", response.status == 400 and "error" in json.loads(text), (path, body, text))
        elif draw < 0.2:  # hangs up in the middle of a stream
            async with session.post(ask.path, json=ask.body | {"stream": True}) as response:
                for _ in range(rng.randrange(8)):
                    await response.content.readany()
                tally.count("cancelled", response.status == 200, ask)
                response.close()
        else:
            patience = rng.expovariate(5) if draw < 0.3 else None  # perhaps while it still waits
            try:
                got = await asyncio.wait_for(_reply(session, ask, stream=rng.random() < 0.5), patience)
            except TimeoutError:
                tally.outcomes["cancelled"] += 1
            else:
                tally.count("answered", got == (200, alone), (ask.path, got, alone))


async def _metrics(session: aiohttp.ClientSession, name: str) -> float:
    async with session.get("/metrics") as response:
        values = re.findall(rf"^{name}(?:\{{.*\}})? (\S+)$", await response.text(), re.MULTILINE)
    if not values:
        raise click.ClickException(f"The server has no metric {name}.")
    return sum(map(float, values))


async def _slots_held(session: aiohttp.ClientSession) -> float:
    """Once the last cancellations have had time to arrive."""
    for _ in range(100):
        held = await _metrics(session, "qrun:cache_slots") - await _metrics(session, "qrun:cache_slots_free")
        if not held:
            break
        await asyncio.sleep(0.1)
    return held


def _megabytes(server: int) -> float:
    """The private memory of the server and its engine process."""
    children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    statuses = "".join(Path(f"/proc/{process}/status").read_text() for process in (server, *children))
    return sum(map(int, re.findall(r"^RssAnon:\s+(\d+)", statuses, re.MULTILINE))) / 1024


async def soak(
    artifact: Path, flags: Sequence[str], seconds: float, clients: int, distinct: int, seed: int
) -> dict[str, Any]:
    rng, tally = random.Random(seed), Tally()
    with serving(artifact, flags) as (server, address):
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
        async with aiohttp.ClientSession(address, connector=connector, timeout=timeout) as session:
            expected = []
            for index, ask in enumerate(good_requests(rng, distinct)):
                status, alone = await _reply(session, ask, cache_salt=f"alone {index}")
                tally.count("alone", status == 200 and bool(alone), (ask, alone))
                expected.append((ask, alone))

            end, memory = time.monotonic() + seconds, []
            load = asyncio.gather(
                *(_client(session, expected, random.Random(rng.random()), end, tally) for _ in range(clients))
            )
            for _ in range(10):
                await asyncio.wait([load], timeout=seconds / 10)
                memory.append(round(_megabytes(server.pid), 1))
            await load
            return {
                "outcomes": dict(tally.outcomes),
                "faults": tally.faults,
                "slots_held": await _slots_held(session),
                "preemptions": await _metrics(session, "vllm:num_preemptions_total"),
                "prefix_tokens_hit": await _metrics(session, "vllm:prefix_cache_hits_total"),
                "generated_tokens": await _metrics(session, "vllm:generation_tokens_total"),
                "megabytes": memory,
                "memory_growth": memory[-1] / memory[round(10 * WARM_UP) - 1] - 1,
            }


@click.command(help="Soak a server of ARTIFACT, and print the outcome as JSON. Flags after -- go to qrun.")
@click.argument("artifact", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("flags", nargs=-1)
@click.option("--seconds", type=click.FloatRange(1), default=600, show_default=True)
@click.option("--clients", type=click.IntRange(1), default=64, show_default=True)
@click.option("--distinct", type=click.IntRange(1), default=120, show_default=True, help="Different good requests.")
@click.option("--seed", type=int, default=0)
def main(artifact: Path, flags: Sequence[str], seconds: float, clients: int, distinct: int, seed: int) -> None:
    result = asyncio.run(soak(artifact, flags, seconds, clients, distinct, seed))
    click.echo(json.dumps(result, indent=1))
    if not result["preemptions"]:
        raise click.ClickException("No sequence was preempted. Pass a smaller --kv-cache-memory-bytes to qrun.")
    sys.exit(bool(result["faults"] or result["slots_held"] or result["memory_growth"] > MOST_GROWTH))


if __name__ == "__main__":
    main()
