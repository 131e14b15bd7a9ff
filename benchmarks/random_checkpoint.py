"""Make a seeded, full-size random checkpoint for speed runs, or compile one without ever storing it.

python benchmarks/random_checkpoint.py llama8b
python benchmarks/random_checkpoint.py qwen30b --shapes model-shapes.json --shape Qwen3-30B-A3B --layers 4
python benchmarks/random_checkpoint.py artifacts/llama8b --lazy --target sm90
"""

import json
import struct
import time
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import click
import numpy as np

from qcompile import CompileError, _checkpoint, _console, _pipeline, _staging
from qcompile._containers import Contents
from qcompile._containers.tensor import File, Tensor
from qcompile._json import Settings
from qcompile._progress import size_text
from qcompile._threads import thread_pool
from qcompile._weights import StoredWeights
from qrun._artifact import TextSettings
from random_model import DEFAULT_SHAPES, Array, RandomModel, RandomTensor

SHARD_BYTES = 500_000_000
CHUNK_BYTES = 1 << 22


def write(model: RandomModel, folder: Path) -> None:
    shards: list[list[RandomTensor]] = []
    filled = SHARD_BYTES
    for tensor in model.tensors:
        if filled + tensor.size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.size
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    with thread_pool() as pool:
        list(pool.map(_write_shard, (folder / name for name in names), shards))
    places = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(model.config, indent=1))
    (folder / "tokenizer.json").write_text(model.tokenizer(), encoding="utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _write_shard(path: Path, tensors: list[RandomTensor]) -> None:
    """The safetensors library would want each tensor whole in memory."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        header[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [start, start + tensor.size],
        }
        start += tensor.size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors:
            array = np.atleast_1d(tensor.array())
            step = max(CHUNK_BYTES * len(array) // tensor.size, 1)
            for top in range(0, len(array), step):
                file.write(np.ascontiguousarray(array[top : top + step]).data)


@dataclass(frozen=True, eq=False)
class _LazyTensor(Tensor):
    """Gives the compiler's own format readers the bytes that `write` would have stored."""

    random: RandomTensor = field(kw_only=True)

    @cached_property
    def _array(self) -> Array:
        return self.random.array()

    def rows(self, start: int, stop: int) -> Array:
        return self._array[start:stop].copy().view(np.uint8).reshape(-1, self.size // self.shape[0])

    def columns(self, start: int, stop: int, dtype: np.dtype[np.generic]) -> Array:
        return self._array.view(dtype)[:, start:stop]


def lazy_checkpoint(model: RandomModel) -> _checkpoint.Checkpoint:
    nowhere = cast(File, SimpleNamespace(path=Path(model.name)))
    tensors = {t.name: _LazyTensor(t.name, t.dtype, t.shape, nowhere, 0, t.size, random=t) for t in model.tensors}
    config = Settings(model.config, f"The config of {model.name}")
    weights = StoredWeights(Contents("random", [], config, dict(tensors), config.section("quantization_config")))
    graph = _checkpoint.describe(model.config, weights)
    text, source = TextSettings(stop_ids=[0]), {"name": model.name, "container": "random"}
    return _checkpoint.Checkpoint(model.name, graph, model.tokenizer(), text, weights.account(), source, None, [])


@click.command(help="Write a seeded random checkpoint to the new folder OUTPUT. With --lazy, OUTPUT is its artifact.")
@click.argument("output", type=Path)
@click.option("--shapes", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="JSON: configs by name.")
@click.option("--shape", default=next(iter(DEFAULT_SHAPES)), show_default=True, help="The entry to use.")
@click.option(
    "--format", type=click.Choice(["gptq", "bf16"]), default="gptq", help="gptq (default) is int4, group 128."
)
@click.option("--layers", type=click.IntRange(1), help="Keep only this many layers.")
@click.option("--seed", type=click.IntRange(0), default=0)
@click.option("--lazy", is_flag=True, help="Compile straight from the generators, with no checkpoint on disk.")
@click.option("--target", help="With --lazy: as for qcompile.")
def main(
    output: Path,
    shapes: Path | None,
    shape: str,
    format: str,
    layers: int | None,
    seed: int,
    lazy: bool,
    target: str | None,
) -> None:
    start = time.perf_counter()
    if target and not lazy:
        raise click.UsageError("--target needs --lazy.")
    if not lazy and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise click.UsageError(f"{output} already exists. Remove it, or choose another folder.")
    try:
        options = _pipeline.Options.parse(target, output) if lazy else None
        model = RandomModel.make(shape, shapes, format, layers, seed)
        if options:
            with _console.progress() as progress:
                compiled = _pipeline.compile_checkpoint(lazy_checkpoint(model), options, progress)
            click.echo(_console.summary(compiled, progress.seconds, time.perf_counter() - start), err=True)
            return
        size = sum(tensor.size for tensor in model.tensors)
        _staging.check_space(output, size)
        with _staging.unwinding_on_sigterm(), _staging.staged(output) as folder:
            write(model, folder.path)
    except CompileError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Wrote {size_text(size)} to {output} in {time.perf_counter() - start:.1f} s", err=True)


if __name__ == "__main__":
    main()
