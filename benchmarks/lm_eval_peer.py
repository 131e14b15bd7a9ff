"""Score a small task with lm-eval twice: through qrun's server, and with transformers in float32.

python benchmarks/lm_eval_peer.py CHECKPOINT ARTIFACT        needs lm-eval[api,hf]
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import click

from processes import python, serving

CAPITALS = {
    **{"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Kenya": "Nairobi", "Peru": "Lima"},
    **{"Canada": "Ottawa", "Australia": "Canberra", "Brazil": "Brasília", "Norway": "Oslo", "Ghana": "Accra"},
    **{"Mongolia": "Ulaanbaatar", "Iceland": "Reykjavík", "Bhutan": "Thimphu", "Eritrea": "Asmara", "Mali": "Bamako"},
    **{"Suriname": "Paramaribo", "Moldova": "Chișinău", "Lesotho": "Maseru", "Tuvalu": "Funafuti"},
}
QUESTION = "The capital of {{country}} is"
# One task for each kind of request that lm-eval makes.
TASKS: dict[str, dict[str, Any]] = {
    "choose": {"output_type": "multiple_choice", "doc_to_text": QUESTION, "doc_to_choice": "cities"}
    | {"doc_to_target": "answer", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]},
    "write": {"output_type": "generate_until", "doc_to_text": QUESTION, "doc_to_target": " {{city}}"}
    | {"generation_kwargs": {"until": [".", ","], "max_gen_toks": 12, "do_sample": False}}
    | {"metric_list": [{"metric": "exact_match"}]},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": QUESTION + " {{city}}."}
    | {"metric_list": [{"metric": "bits_per_byte"}]},
}


def write_tasks(folder: Path) -> None:
    cities, rows = list(CAPITALS.values()), []
    for index, (country, city) in enumerate(CAPITALS.items()):
        offered = sorted(cities[(index + step) % len(cities)] for step in range(4))
        rows.append({"country": country, "city": city, "cities": offered, "answer": offered.index(city)})
    (folder / "rows.json").write_text(json.dumps(rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.json")}}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test"} | data | task))


def score(folder: Path, label: str, model: str, arguments: str) -> tuple[dict[str, float], dict[str, list[Any]]]:
    """The metrics, and each task's answers."""
    command = ["-m", "lm_eval", "--model", model, "--model_args", arguments, "--log_samples"]
    command += ["--tasks", ",".join(TASKS), "--include_path", str(folder), "--output_path", str(folder / label)]
    python(*command, "--device", "cpu")
    results = json.loads(next((folder / label).rglob("results_*.json")).read_bytes())["results"]
    metrics: dict[str, float] = {}
    answers = {}
    for name, task in TASKS.items():
        metrics |= {each["metric"]: results[name][f"{each['metric']},none"] for each in task["metric_list"]}
        lines = next((folder / label).rglob(f"samples_{name}_*.jsonl")).read_text().splitlines()
        answers[name] = [answer for line in lines for answer in json.loads(line)["filtered_resps"]]
    return metrics, answers


@click.command(help="Compare lm-eval's scores of ARTIFACT, through HTTP, with those of its CHECKPOINT.")
@click.argument("checkpoint")
@click.argument("artifact", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(checkpoint: str, artifact: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, serving(artifact, []) as (_, address):
        folder = Path(scratch)
        write_tasks(folder)
        metrics, expected = score(folder, "hf", "hf", f"pretrained={checkpoint},dtype=float32")
        click.echo(json.dumps({"back_end": "hf", **metrics}))
        for tokenizer in ("huggingface", "remote"):
            arguments = f"model={checkpoint},base_url={address}/v1/completions,tokenizer_backend={tokenizer}"
            metrics, got = score(folder, tokenizer, "local-completions", arguments)
            pairs = list(zip(got["choose"], expected["choose"], strict=True))
            agreement = {
                "worst_loglikelihood_difference": max(abs(float(a[0]) - float(b[0])) for a, b in pairs),
                "greedy_flags_that_differ": sum(a[1] != b[1] for a, b in pairs),
                "texts_that_differ": sum(a != b for a, b in zip(got["write"], expected["write"], strict=True)),
            }
            click.echo(json.dumps({"back_end": "local-completions", "tokenizer": tokenizer, **metrics, **agreement}))


if __name__ == "__main__":
    main()
