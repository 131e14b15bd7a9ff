"""Compare formats' decode speed at one shape, in bytes of the source checkpoint read each second.

python benchmarks/format_speed.py --jobs 4
python benchmarks/format_speed.py gptq awq q4_k_m --target cpu --layers 1
"""

import json
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from processes import RECORDS_ONLY, python
from qrun._artifact import Artifact
from random_files import GGUF_FILE
from random_formats import FORMATS
from random_model import DEFAULT_SHAPES, RandomModel

BASELINE = "gptq"
WRITER = Path(__file__).with_name("random_checkpoint.py")
HEADINGS = f"{'format':16}{'tokens/s':>10}{'GB/token':>10}{'GB/s':>9}{'of gptq':>9}{'packed':>8}{'prefill/s':>11}"
ROW = (
    "{format:16}{tokens_per_second:10.1f}{gigabytes:10.3f}{rate:9.1f}{share:>9}"
    "{packed_ratio:8.3f}{prefill_tokens_per_second:11,.0f}"
)


@dataclass(frozen=True)
class Run:
    scratch: Path
    target: str
    model_flags: Sequence[str]
    lazy: bool
    context: int

    def prepare(self, name: str) -> dict[str, float]:
        """Leave the format's artifact in the scratch folder, and give the seconds that each step took."""
        source, artifact, start = self.scratch / f"{name}-source", self.scratch / name, time.perf_counter()
        flags = ["--format", name, *self.model_flags]
        if self.lazy:
            python(WRITER, artifact, "--lazy", "--target", self.target, *flags)
            return {"compile_seconds": time.perf_counter() - start}
        try:
            python(WRITER, source, *flags)
            written, entry = time.perf_counter(), source / GGUF_FILE if FORMATS[name].gguf else source
            python("-m", "qcompile", entry, "--target", self.target, "--output", artifact, RECORDS_ONLY)
            return {"write_seconds": written - start, "compile_seconds": time.perf_counter() - written}
        finally:
            shutil.rmtree(source, ignore_errors=True)

    def measure(self, name: str, model: RandomModel) -> dict[str, Any]:
        artifact, device = self.scratch / name, "cpu" if self.target == "cpu" else "cuda"
        flags = ["--bench", "--json", "--bench-context", self.context, "--device", device]
        bench = json.loads(python("-m", "qrun", artifact, *flags))
        packed = Artifact(artifact).report()["targets"][bench["target"]]["weight_bytes_per_token"]
        source = model.bytes_per_token
        return {
            "device": bench["device"],
            "tokens_per_second": bench["decode_tokens_per_second"],
            "source_bytes_per_token": source,
            "source_bytes_per_second": source * bench["decode_tokens_per_second"],
            "packed_ratio": packed / source,
            "prefill_tokens_per_second": bench["prefill_tokens_per_second"],
        }


def _batches(models: dict[str, RandomModel], jobs: int, room: float) -> list[list[str]]:
    """At most `jobs` formats to a batch, and no more bytes of checkpoints than `room`."""
    batches: list[list[str]] = []
    for name in models:
        if not batches or len(batches[-1]) == jobs or sum(models[n].size for n in (*batches[-1], name)) > room:
            batches.append([])
        batches[-1].append(name)
    return batches


def _line(result: dict[str, Any]) -> str:
    if "error" in result:
        return f"{result['format']:16}failed: {result['error']}"
    share = f"{result['share_of_gptq']:.1%}" if "share_of_gptq" in result else "-"
    scaled = {"gigabytes": result["source_bytes_per_token"] / 1e9, "rate": result["source_bytes_per_second"] / 1e9}
    return ROW.format_map(result | scaled | {"share": share})


@click.command(help="Write, compile and time each of FORMATS. Default: all that are quantized.")
@click.argument("formats", nargs=-1, type=click.Choice(list(FORMATS)))
@click.option("--target", default="sm90", show_default=True)
@click.option(
    "--jobs", type=click.IntRange(1), default=1, help="Formats to prepare at once. Nothing runs beside a timing."
)
@click.option("--shapes", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="JSON: configs by name.")
@click.option("--shape", default=next(iter(DEFAULT_SHAPES)), show_default=True, help="The entry to use.")
@click.option("--layers", type=click.IntRange(1), help="Keep only this many layers.")
@click.option("--context", type=click.IntRange(1), default=1024, show_default=True)
@click.option("--lazy", is_flag=True, help="Compile from the generators, with no checkpoint on disk.")
@click.option("--scratch", type=click.Path(exists=True, file_okay=False), help="Where the temporary files go.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each format, one to a line.")
def main(
    formats: Sequence[str],
    target: str,
    jobs: int,
    shapes: Path | None,
    shape: str,
    layers: int | None,
    context: int,
    lazy: bool,
    scratch: str | None,
    as_json: bool,
) -> None:
    names = sorted(formats or [name for name in FORMATS if name != "bf16"], key=lambda name: name != BASELINE)
    models = {name: RandomModel.make(shape, shapes, name, layers) for name in names}
    flags = [
        f"--{flag}={value}" for flag, value in {"shapes": shapes, "shape": shape, "layers": layers}.items() if value
    ]
    results: dict[str, dict[str, Any]] = {}
    if not as_json:
        click.echo(HEADINGS)
    with tempfile.TemporaryDirectory(dir=scratch) as folder, ThreadPoolExecutor(jobs) as pool:
        run = Run(Path(folder), target, flags, lazy, context)
        # An artifact can be 1.15 times its checkpoint, and both exist until the compile ends.
        for batch in _batches(models, jobs, shutil.disk_usage(folder).free / (1.2 if lazy else 2.2)):
            prepared = {name: pool.submit(run.prepare, name) for name in batch}
            for future in prepared.values():
                future.exception()  # waits
            for name in batch:
                result = results[name] = {"format": name}
                try:
                    result |= prepared[name].result() | run.measure(name, models[name])
                    if baseline := results.get(BASELINE, {}).get("source_bytes_per_second"):
                        result["share_of_gptq"] = result["source_bytes_per_second"] / baseline
                except click.ClickException as error:  # the other formats are still worth their time
                    result["error"] = error.message
                shutil.rmtree(run.scratch / name, ignore_errors=True)
                click.echo(json.dumps(result) if as_json else _line(result))
    sys.exit(any("error" in result for result in results.values()))


if __name__ == "__main__":
    main()
