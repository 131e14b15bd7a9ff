"""Kernels that choose experts, and that move rows between the order of tokens and the order of experts."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from qcompile_kernels.cuda.kernel import Unbuilt, block_threads, from_template
from qcompile_kernels.cuda.layout import pitch

MOST_EXPERTS, MOST_CHOSEN = 2048, 32  # one warp holds a token's scores in registers, and a choice in each lane
CHOICE_BYTES, RUN_BYTES = 8, 16


@dataclass(frozen=True)
class Rule:
    experts: int
    chosen: int
    score: Literal["softmax", "sigmoid"]
    normalize: bool
    biased: bool
    groups: int
    kept_groups: int
    group_best: int


@cache
def route(rule: Rule, logits_pitch: int, replay_rows: int) -> Unbuilt:
    sizes = {"chosen": rule.chosen, "pitch": logits_pitch, "replay_rows": replay_rows}
    return from_template("route", "route", 32, 0, rule=rule, **sizes)


@cache
def sort(experts: int, chosen: int) -> Unbuilt:
    return from_template("sort_pairs", "sort_pairs", 1024, experts=experts, chosen=chosen)


@cache
def gather(width: int, chosen: int, ordered: bool) -> Unbuilt:
    threads = block_threads(pitch(width) // 16, 512)
    sizes = {"width": width, "pitch": pitch(width), "chosen": chosen}
    return from_template("gather_pairs", "gather_pairs", threads, 0, ordered=ordered, **sizes)


@cache
def combine(width: int, chosen: int) -> tuple[Unbuilt, int]:
    """With the blocks for each token."""
    threads = block_threads(pitch(width) // 4, 128)
    kernel = from_template("combine", "combine", threads, width=width, pitch=pitch(width), chosen=chosen)
    return kernel, -(-width // (4 * threads))
