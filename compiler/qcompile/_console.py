"""What the command shows on stderr: bars on a terminal, plain lines elsewhere, and a closing summary."""

import os
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qcompile._progress import Advance, Progress, size_text
from qcompile._report import WIDENED
from qcompile._writer import Compiled

_LABELS = {
    "read": "Reading the checkpoint",
    "reference": "Running the reference",
    "tower": "Running the vision tower",
    "kernels": "Building kernels",
    "tuning": "Timing kernels",
    "weights": "Packing weights",
}


class _Lines(Progress):
    @contextmanager
    def show(self, name: str, total: int | None) -> Iterator[Advance]:
        sys.stderr.write(f"{_LABELS[name]}\n")
        yield lambda amount: None


class _Bars(Progress):
    def __init__(self) -> None:
        from rich import console, progress

        super().__init__()
        columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeElapsedColumn()
        self.bars = progress.Progress("{task.description}", *columns, console=console.Console(stderr=True))

    @contextmanager
    def show(self, name: str, total: int | None) -> Iterator[Advance]:
        if total is None:  # a download draws bars of its own
            yield lambda amount: None
            return
        self.bars.start()
        task = self.bars.add_task(_LABELS[name], total=total)
        yield lambda amount: self.bars.advance(task, amount)


@contextmanager
def progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        yield _Lines()
        return
    shown = _Bars()
    try:
        yield shown
    finally:
        if shown.bars.tasks:
            shown.bars.stop()


def outcome(compiled: Compiled, progress: Progress, total_seconds: float) -> dict[str, Any]:
    """What --json prints of a build."""
    cached, weights = progress.kernels_cached, progress.weights_reused
    return {
        "ok": True,
        "output": str(compiled.path),
        "sha256": compiled.sha256,
        "kernels": {"built": cached.count(False), "reused": cached.count(True)},
        "weights": {name: "reused" if reused else "packed" for name, reused in weights.items()},
        "seconds": {name: round(value, 2) for name, value in (progress.seconds | {"total": total_seconds}).items()},
        "report": compiled.report,
    }


def summary(compiled: Compiled, progress: Progress, total_seconds: float) -> str:
    report, parameters = compiled.report, _count_text(compiled.report["parameters"])
    rows = {"model": f"{report['architecture']}, {parameters} parameters as {', '.join(report['encodings'])}"}
    for label, what in (("tower", "for images"), ("draft", "for qrun --speculate mtp")):
        if part := report.get(label):  # a tuned artifact's report may be older than these
            rows[label] = f"{_count_text(part['parameters'])} of those parameters, {what}"
    for name, target in report["targets"].items():
        rows[name] = (
            f"{size_text(target['weight_bytes'])} of weights, {target['kernels']} kernels, "
            f"{size_text(1000 * target['cache_bytes_per_token'])} of cache per 1,000 tokens"
        )
        if ranks := target.get("ranks"):
            heaviest = size_text(max(rank["weight_bytes"] for rank in ranks))
            rows[name] += f"; {len(ranks)} ranks, with up to {heaviest} of the weights each"
    if origins := Counter(each["from"] for target in report["targets"].values() for each in target["tuning"]):
        rows["tuning"] = "choices: " + ", ".join(f"{number} {origin}" for origin, number in origins.most_common())
    for each in report["formats"]:
        if (ratio := max(each["packed_ratio"].values())) > WIDENED:
            grown = f"{each['format']} as {each['encoding']} takes {ratio:.2f}x its bytes"
            rows["widened"] = f"{rows['widened']}; {grown}" if "widened" in rows else grown
    if report["ignored_count"]:
        rows["ignored"] = f"{report['ignored_count']} of the checkpoint's tensors; report.json says why"
    rows["reused"] = _reused(progress)
    seconds = progress.seconds
    rows["time"] = ", ".join(f"{name} {seconds[name]:.1f} s" for name in _LABELS if name in seconds)
    rows["run it"] = f"qrun {shlex.quote(str(compiled.path))}"
    return "\n".join(
        [
            f"Compiled {report['name']} in {total_seconds:.1f} s",
            *(f"  {label:8} {text}" for label, text in rows.items()),
            *(f"Note: {note}" for note in report["notes"]),
            *(f"Warning: {warning}" for warning in report["warnings"]),
        ]
    )


def _count_text(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M"


def _reused(progress: Progress) -> str:
    parts = [name for name, reused in progress.weights_reused.items() if reused]
    if any(cached := progress.kernels_cached):
        parts.append(f"{sum(cached)} of {len(cached)} kernel files")
    return ", ".join(parts) or "nothing"
