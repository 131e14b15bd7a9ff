"""Draw docs/speed.svg from the first table of docs/performance.md.

python benchmarks/plot.py        needs matplotlib
"""

from itertools import dropwhile, takewhile
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
MODELS = {"Llama-3.1-8B's shape, GPTQ int4": 3, "Qwen3-30B-A3B's shape, MXFP4": 6}  # the column of each one's ratios


def first_table(text: str) -> list[list[str]]:
    lines = takewhile(str.strip, dropwhile(lambda line: not line.startswith("|"), text.splitlines()))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines][2:]


def main() -> None:
    from matplotlib import pyplot

    rows = first_table((DOCS / "performance.md").read_text(encoding="utf-8"))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "qcompile", "font.family": "sans-serif"})
    figure, panels = pyplot.subplots(1, len(MODELS), figsize=(9, 3), sharex=True, sharey=True, layout="constrained")
    for panel, (model, column) in zip(panels, MODELS.items(), strict=True):
        panel.bar_label(panel.barh([row[0] for row in rows], [float(row[column]) for row in rows]), fmt=" %.2f")
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=model, xlabel="qrun's speed over vLLM's, on an H100")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
