"""What --activations fp8 costs in accuracy. It needs a Hopper GPU.

python benchmarks/fp8_cost.py MODEL TEXT_FILE

MODEL is unquantized. Its projections are rounded to each kind of weight that the flag applies to, and every build is
compared with the unrounded model over the text. Prints a JSON object for each.
"""

import json
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import click
import numpy as np
import torch

import qrun
from qcompile import _checkpoint, _pipeline
from qcompile._graph import Linear
from qcompile._matrix import Matrix
from qcompile._progress import Progress
from qcompile_kernels.encoding import Block, Encoding

GROUP, WINDOW = 128, 256
KINDS = ("fp8", "int4")


def rounded(matrix: Matrix, kind: str) -> Matrix:
    """To the nearest level: FP8 with a scale for each row, or int4 with a scale and zero point for each group."""
    width = -(-matrix.columns // GROUP) * GROUP
    encoding = Encoding("e4m3", 8, width) if kind == "fp8" else Encoding("int", 4, GROUP, "f32", "zero")

    def read(start: int, stop: int) -> Block:
        weights = np.pad(matrix.read(start, stop).weights(), ((0, 0), (0, width - matrix.columns)))
        groups = weights.reshape(stop - start, -1, encoding.group)
        low, high, zeros = groups.min(2, initial=0), groups.max(2, initial=1e-30), None
        if kind == "fp8":
            scales = np.maximum(-low, high) / 448
            codes = torch.tensor(groups / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        else:
            scales = (high - low) / 15
            zeros = np.rint(-low / scales).astype(np.uint8)
            codes = (np.rint(groups / scales[..., None]) + zeros[..., None]).clip(0, 15).astype(np.uint8)
        return Block(encoding, codes.reshape(stop - start, -1)[:, : matrix.columns], scales, zeros)

    return replace(matrix, encoding=encoding, read=read)


def log_probabilities(checkpoint: _checkpoint.Checkpoint, activations: str, text: str) -> tuple[torch.Tensor, float]:
    """At each position of the text's windows, and the perplexity."""
    with tempfile.TemporaryDirectory() as scratch:
        options = _pipeline.Options.parse("sm90", Path(scratch, "artifact"), activations=activations, tune="off")
        with qrun.load(_pipeline.compile_checkpoint(checkpoint, options, Progress()).path, max_num_seqs=1) as engine:
            tokens = engine.tokenize(text)
            windows = [tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW + 1, WINDOW)]
            if not windows:
                raise click.UsageError(f"The text must have at least {WINDOW} tokens.")
            found = torch.cat([torch.tensor(engine.logits(window)[:-1]).log_softmax(1) for window in windows])
    following = torch.tensor([token for window in windows for token in window[1:]])
    return found, float(torch.nn.functional.nll_loss(found, following).exp())


@click.command(help=__doc__)
@click.argument("model")
@click.argument("text_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(model: str, text_file: Path) -> None:
    checkpoint, text = _checkpoint.load(model), text_file.read_text(encoding="utf-8")
    want, perplexity = log_probabilities(checkpoint, "auto", text)
    click.echo(json.dumps({"weights": "as stored", "positions": len(want), "perplexity": perplexity}))
    for kind, activations in product(KINDS, ("auto", "fp8")):
        *body, head = checkpoint.graph.operations
        body = [replace(each, weight=rounded(each.weight, kind)) if isinstance(each, Linear) else each for each in body]
        graph = replace(checkpoint.graph, operations=(*body, head))
        got, perplexity = log_probabilities(replace(checkpoint, graph=graph), activations, text)
        figures = {
            "perplexity": perplexity,
            "kl_divergence": float((want.exp() * (want - got)).sum(1).mean()),
            "same_best_token": float((want.argmax(1) == got.argmax(1)).float().mean()),
        }
        click.echo(json.dumps({"weights": kind, "activations": activations, **figures}))


if __name__ == "__main__":
    main()
