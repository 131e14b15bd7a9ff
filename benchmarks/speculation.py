"""What --speculate gains on tasks that copy and edit their prompt, and what it costs on free text.

python benchmarks/speculation.py ARTIFACT

It needs a real chat model. Each task is decoded with one seed, with and without guesses.
"""

import json
import statistics
import time
from pathlib import Path
from typing import Any

import click

import qrun
from qrun._request import Request

TURN_TOKENS = 16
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


class Decoding:
    """One reply, timed from its first token."""

    def __init__(self, engine: qrun.Engine, request: Request) -> None:
        self._runner, self.reply = engine._runner, list[int]()
        self._runner.scheduler.add(0, request)
        self._seconds = 0.0
        self.reach(1)
        self._seconds = 0.0

    def reach(self, tokens: int) -> None:
        start = time.perf_counter()
        while len(self.reply) < tokens and self._runner.scheduler.busy:
            self.reply += [token for _, token, _ in self._runner.advance()]
        self._seconds += time.perf_counter() - start

    @property
    def rate(self) -> float:
        return (len(self.reply) - 1) / self._seconds


def take_turns(plain: qrun.Engine, guessing: qrun.Engine, request: Request) -> tuple[Decoding, Decoding]:
    """A shared machine's speed drifts within a second, so the two alternate every few tokens."""
    pair = Decoding(plain, request), Decoding(guessing, request)
    for turn, tokens in enumerate(range(TURN_TOKENS, request.max_tokens + 2 * TURN_TOKENS, TURN_TOKENS)):
        for each in pair[:: (-1) ** turn]:
            each.reach(tokens)
    return pair


@click.command(help=__doc__)
@click.argument("artifact", type=click.Path(exists=True, path_type=Path))
@click.option("--speculate", type=click.Choice(["ngram", "mtp"]), default="ngram", show_default=True)
@click.option("--rounds", default=9, show_default=True)
@click.option("--max-tokens", default=200, show_default=True)
@click.option("--temperature", default=0.0, show_default=True)
def main(artifact: Path, speculate: str, rounds: int, max_tokens: int, temperature: float) -> None:
    small: dict[str, Any] = {"max_model_len": 1024, "max_num_seqs": 1, "kv_cache_memory_bytes": 1 << 30}
    with qrun.load(artifact, **small) as plain, qrun.load(artifact, speculate=speculate, **small) as guessing:
        for name, text in TASKS.items():
            prompt = plain._codec.encode_chat([{"role": "user", "content": text}])
            request = plain._request(prompt, max_tokens, temperature, seed=0)
            before = guessing._runner.scheduler.stats().guesses
            pairs = [take_turns(plain, guessing, request) for _ in range(rounds)]
            after, ratios = guessing._runner.scheduler.stats().guesses, [b.rate / a.rate for a, b in pairs]
            figures = {
                "task": name,
                "tokens": len(pairs[0][0].reply),
                "same_reply": all(a.reply == b.reply for a, b in pairs),
                "guessed": (after.made - before.made) / rounds,
                "accepted": (sum(after.accepted) - sum(before.accepted)) / rounds,
                "plain": round(statistics.median(a.rate for a, _ in pairs), 1),
                speculate: round(statistics.median(b.rate for _, b in pairs), 1),
                "ratio": round(statistics.median(ratios), 3),
                "range": [round(min(ratios), 3), round(max(ratios), 3)],
            }
            click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
