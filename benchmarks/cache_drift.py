"""What --kv-cache-dtype fp8 costs in accuracy, against the same artifact's 16-bit cache.

python benchmarks/cache_drift.py ARTIFACT TEXT_FILE

The text is one sequence. Prints a JSON object for each band of positions.
"""

import json
from pathlib import Path

import click
import numpy as np
import torch

import qrun

BANDS = (256, 1024, 4096, 16384)


@click.command(help=__doc__)
@click.argument("artifact", type=click.Path(exists=True, path_type=Path))
@click.argument("text_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--tokens", "most", default=4096, show_default=True)
def main(artifact: Path, text_file: Path, most: int) -> None:
    found = []
    for dtype in ("auto", "fp8"):
        with qrun.load(artifact, max_num_seqs=1, max_model_len=most, kv_cache_dtype=dtype) as engine:
            tokens = engine.tokenize(text_file.read_text(encoding="utf-8"))[:most]
            found.append(torch.from_numpy(engine.logits(tokens)[:-1]).log_softmax(1))
    for band in np.split(np.arange(len(tokens) - 1), [edge for edge in BANDS if edge < len(tokens) - 1]):
        want, got = (each[band] for each in found)
        following = torch.tensor(tokens)[band + 1]
        figures = {
            "positions": [int(band[0]), int(band[-1])],
            "perplexity": float(torch.nn.functional.nll_loss(want, following).exp()),
            "fp8_perplexity": float(torch.nn.functional.nll_loss(got, following).exp()),
            "kl_divergence": float((want.exp() * (want - got)).sum(1).mean()),
            "same_best_token": float((want.argmax(1) == got.argmax(1)).float().mean()),
        }
        click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
