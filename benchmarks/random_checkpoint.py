"""Make a seeded, full-size random checkpoint for speed runs, or compile one without ever storing it.

python benchmarks/random_checkpoint.py llama8b
python benchmarks/random_checkpoint.py llama8b-gguf --format q4_k_m
python benchmarks/random_checkpoint.py qwen30b --shapes model-shapes.json --shape Qwen3-30B-A3B --layers 4
python benchmarks/random_checkpoint.py artifacts/llama8b --lazy --target sm90
python benchmarks/random_checkpoint.py r1 --shapes model-shapes.json --shape DeepSeek-R1 --format awq --hollow
"""

import time
from functools import lru_cache
from pathlib import Path
from typing import cast

import click
import numpy as np

from qcompile import CompileError, _checkpoint, _console, _pipeline, _staging
from qcompile._containers import Contents
from qcompile._containers.tensor import File, Tensor
from qcompile._json import Settings
from qcompile._progress import size_text
from qcompile._weights import StoredWeights
from qrun._artifact import TextSettings
from random_files import write
from random_formats import FORMATS, Array
from random_model import DEFAULT_SHAPES, SAMPLING, RandomModel, RandomTensor

_recent_rows = lru_cache(256)(RandomTensor.rows)  # those of every expert would take gigabytes


class _LazyFile:
    """Gives the compiler's own format readers the bytes that `write` would have stored for one tensor."""

    fetch = None

    def __init__(self, model: RandomModel, tensor: RandomTensor) -> None:
        self.path, self._tensor = Path(model.name), tensor

    @property
    def rows(self) -> Array:
        return _recent_rows(self._tensor)

    def read(self, start: int, size: int) -> Array:
        width = self.rows.shape[1]
        covering = self.rows[start // width : -(-(start + size) // width)]
        return covering.copy().ravel()[start % width : start % width + size]


class _LazyTensor(Tensor):
    def columns(self, start: int, stop: int, dtype: np.dtype[np.generic]) -> Array:
        return cast(_LazyFile, self.file).rows.view(dtype)[:, start:stop]


def _lazy_tensor(model: RandomModel, tensor: RandomTensor) -> Tensor:
    order = None
    if model.format.gguf and tensor.name.endswith(("q_proj.weight", "k_proj.weight")):  # rotated pairs are neighbours
        order = np.arange(tensor.shape[0]).reshape(-1, model.head_size // 2, 2).swapaxes(1, 2).ravel()
    file = cast(File, _LazyFile(model, tensor))
    return _LazyTensor(tensor.name, tensor.dtype, tensor.shape, file, 0, tensor.size, order)


def lazy_checkpoint(model: RandomModel) -> _checkpoint.Checkpoint:
    tensors = {tensor.name: _lazy_tensor(model, tensor) for tensor in model.tensors}
    config = Settings(model.config, f"The config of {model.name}")
    weights = StoredWeights(Contents("random", [], config, tensors, config.section("quantization_config")))
    graph = _checkpoint.describe(model.config, weights, model.markers())
    text, source = TextSettings(stop_ids=[0], generation=SAMPLING), {"name": model.name, "container": "random"}
    return _checkpoint.Checkpoint(
        model.name, graph, model.tokenizer(), text, weights.account(), source, None, weights.notes, weights.stored
    )


@click.command(help="Write a seeded random checkpoint to the new folder OUTPUT. With --lazy, OUTPUT is its artifact.")
@click.argument("output", type=Path)
@click.option("--shapes", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="JSON: configs by name.")
@click.option("--shape", default=next(iter(DEFAULT_SHAPES)), show_default=True, help="The entry to use.")
@click.option("--format", type=click.Choice(list(FORMATS)), default="gptq", show_default=True)
@click.option("--layers", type=click.IntRange(1), help="Keep only this many layers.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--lazy", is_flag=True, help="Compile straight from the generators, with no checkpoint on disk.")
@click.option("--hollow", is_flag=True, help="Write only the headers, which is enough for qcompile --dry-run.")
@click.option("--target", help="With --lazy: as for qcompile.")
@click.option("--tp", type=int, default=1, help="With --lazy: as for qcompile.")
def main(
    output: Path,
    shapes: Path | None,
    shape: str,
    format: str,
    layers: int | None,
    seed: int,
    lazy: bool,
    hollow: bool,
    target: str | None,
    tp: int,
) -> None:
    start = time.perf_counter()
    if (target or tp != 1) and not lazy:
        raise click.UsageError(f"{'--target' if target else '--tp'} needs --lazy.")
    if lazy and hollow:
        raise click.UsageError("--lazy writes no checkpoint, so it cannot write a hollow one.")
    if not lazy and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise click.UsageError(f"{output} already exists. Remove it, or choose another folder.")
    try:
        options = _pipeline.Options.parse(target, output, tune_budget=0, tp=tp) if lazy else None
        model = RandomModel.make(shape, shapes, format, layers, seed)
        if options:
            with _console.progress() as progress:
                compiled = _pipeline.compile_checkpoint(lazy_checkpoint(model), options, progress)
            click.echo(_console.summary(compiled, progress, time.perf_counter() - start), err=True)
            return
        _staging.check_space(output, 0 if hollow else model.size)
        with _staging.unwinding_on_sigterm(), _staging.staged(output) as folder:
            write(model, folder.path, hollow)
    except CompileError as error:
        raise click.ClickException(str(error)) from None
    click.echo(
        f"Wrote {'the headers of ' * hollow}{size_text(model.size)} to {output} in {time.perf_counter() - start:.1f} s",
        err=True,
    )


if __name__ == "__main__":
    main()
