"""Time a shape's kernels on this machine's GPU, with no weights, and add the records to those that qcompile ships.

python benchmarks/make_records.py --format gptq
python benchmarks/make_records.py --shapes model-shapes.json --shape Qwen3-30B-A3B --format mxfp4
"""

from pathlib import Path

import click

from qcompile import _console, _program
from qcompile._tune import records
from qcompile._tune.tuner import Settings
from random_checkpoint import lazy_checkpoint
from random_formats import FORMATS
from random_model import DEFAULT_SHAPES, RandomModel

LAYERS = 6  # enough for every kind, and for Q4_K_M's mixture


@click.command(help=__doc__)
@click.option("--shapes", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="JSON: configs by name.")
@click.option("--shape", default=next(iter(DEFAULT_SHAPES)), show_default=True, help="The entry to use.")
@click.option("--format", type=click.Choice(list(FORMATS)), default="gptq", show_default=True)
@click.option("--fp8", is_flag=True, help="For --activations fp8.")
@click.option("--tune", type=click.Choice(["auto", "full"]), default="full", show_default=True)
@click.option("--output", type=Path, default=records.SHIPPED, help="Another file to add them to.")
def main(shapes: Path | None, shape: str, format: str, fp8: bool, tune: str, output: Path) -> None:
    graph = lazy_checkpoint(RandomModel.make(shape, shapes, format, LAYERS)).graph
    program = _program.prepare(graph, "sm90", fp8=fp8, tuning=Settings.parse(tune, 600, None))
    if not program.tuner.present:
        raise click.ClickException("This needs a Hopper GPU.")
    with _console.progress() as progress:
        tuner = _program.tuned(program, progress).tuner
    if tuner.warnings:
        raise click.ClickException("\n".join(tuner.warnings))
    new = [answer.record for answer in tuner.answers.values() if answer.record and answer.origin == "measured"]
    with records.timing():  # other shapes may be running
        outdated = {record[:5] for record in new}
        old = [record for record in (records.read(output) if output.exists() else ()) if record[:5] not in outdated]
        output.write_text(records.to_text([*old, *new]))
    click.echo(f"Wrote {len(new)} records to {output} in {progress.seconds.get('tuning', 0):.0f} s", err=True)


if __name__ == "__main__":
    main()
