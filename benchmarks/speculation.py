"""What --speculate gains on tasks that copy and edit their prompt, and what it costs on free text.

python benchmarks/speculation.py ARTIFACT

It needs a real chat model. Each task is decoded greedily with and without guesses, in alternating rounds.
"""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import click

import qrun
from qrun._request import Request

CODE = """def read_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, count, price = line.strip().split(",")
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return orders


def total_price(orders):
    total = 0
    for order in orders:
        total += order["count"] * order["price"]
    return total


def largest_order(orders):
    largest = None
    for order in orders:
        if largest is None or order["count"] > largest["count"]:
            largest = order
    return largest
"""
NOTICE = (
    "The library on Mill Street will close for repairs on Monday, and will open again three weeks later. During that "
    "time, borrowed books can be returned to the box beside the town hall, and no fines will be charged. The reading "
    "group will meet in the school gymnasium at its usual hour. Members who have reserved a book will receive a letter "
    "when it is ready to collect. The staff thank all visitors for their patience, and look forward to showing them "
    "the new roof, the warmer reading room and the larger shelves for children."
)
TASKS = {
    "edit code": f"Rewrite this code with the function total_price renamed to total_cost.\n\n```python\n{CODE}```",
    "edit prose": f"Repeat this text exactly, but change Monday to Friday.\n\n{NOTICE}",
    "free: story": "Write a story about a lighthouse keeper who finds a map.",
    "free: explanation": "Explain how vaccines work.",
    "free: advice": "I am moving to a new city. How can I make friends there?",
}


def decode(engine: qrun.Engine, request: Request) -> tuple[list[int], float]:
    """The reply, and its tokens per second after the first."""
    runner, reply, first = engine._runner, list[int](), 0.0
    runner.scheduler.add(0, request)
    while runner.scheduler.busy:
        reply += [token for _, token, _ in runner.advance()]
        first = first or (time.perf_counter() if reply else 0.0)
    return reply, (len(reply) - 1) / (time.perf_counter() - first)


@click.command(help=__doc__)
@click.argument("artifact", type=click.Path(exists=True, path_type=Path))
@click.option("--speculate", type=click.Choice(["ngram", "mtp"]), default="ngram", show_default=True)
@click.option("--rounds", default=9, show_default=True)
@click.option("--max-tokens", default=200, show_default=True)
def main(artifact: Path, speculate: str, rounds: int, max_tokens: int) -> None:
    small: dict[str, Any] = {"max_model_len": 1024, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 30}
    with qrun.load(artifact, **small) as plain, qrun.load(artifact, speculate=speculate, **small) as guessing:
        for name, text in TASKS.items():
            request = plain._request(plain._codec.encode_chat([{"role": "user", "content": text}]), max_tokens, 0)
            before = guessing._runner.scheduler.stats().guesses
            pairs = [(decode(plain, request), decode(guessing, request)) for _ in range(rounds)]
            after, ratios = guessing._runner.scheduler.stats().guesses, [b[1] / a[1] for a, b in pairs]
            figures = {
                "task": name,
                "tokens": len(pairs[0][0][0]),
                "same_reply": all(a[0] == b[0] for a, b in pairs),
                "guessed": (after.made - before.made) / rounds,
                "accepted": (sum(after.accepted) - sum(before.accepted)) / rounds,
                "plain": round(statistics.median(a[1] for a, _ in pairs), 1),
                speculate: round(statistics.median(b[1] for _, b in pairs), 1),
                "ratio": round(statistics.median(ratios), 3),
                "range": [round(min(ratios), 3), round(max(ratios), 3)],
            }
            click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
