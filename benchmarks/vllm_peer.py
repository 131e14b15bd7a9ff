"""Time vLLM on a checkpoint, offline and greedy, with the loads of serve_speed.py. Prints a JSON object for each.

python benchmarks/vllm_peer.py CHECKPOINT [--linear-backend marlin]        needs vllm 0.26 and a GPU
"""

import json
import random
import statistics
import time

import click

LOADS = ((1, 1024), (1, 16000), (8, 1024), (64, 1024))  # streams, and the tokens in each prompt
STEPS = 256


@click.command(help=__doc__)
@click.argument("checkpoint", type=click.Path(exists=True, file_okay=False))
@click.option("--linear-backend", help="One of vLLM's, in place of its default.")
@click.option("--repeats", type=click.IntRange(1), default=3, show_default=True, help="The median is reported.")
def main(checkpoint: str, linear_backend: str | None, repeats: int) -> None:
    from vllm import LLM, SamplingParams

    backend = {"linear_backend": linear_backend} if linear_backend else {}
    model = LLM(checkpoint, max_model_len=17000, enable_prefix_caching=False, max_num_seqs=64, **backend)

    def seconds(streams: int, context: int, new_tokens: int) -> float:
        prompts = [{"prompt_token_ids": random.choices(range(300, 100_000), k=context)} for _ in range(streams)]
        start = time.perf_counter()
        model.generate(prompts, SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start

    for streams, context in LOADS:
        seconds(streams, context, 4)  # warm up
        runs = [(seconds(streams, context, 1), seconds(streams, context, 1 + STEPS)) for _ in range(repeats)]
        first, whole = map(statistics.median, zip(*runs, strict=True))
        speeds = {"prefill": streams * context / first, "decode": streams * STEPS / (whole - first)}
        click.echo(json.dumps({"streams": streams, "context": context, **speeds}))


if __name__ == "__main__":
    main()
