"""Launches of attention over the paged cache."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qcompile._stages import AttendStage
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import Question, step_input
from qcompile_kernels.cuda import attention
from qrun._plan import Argument, Buffer, Condition, Extent

_WIDEST_WINDOW = 2**31 - 1  # no sequence is longer, and the kernels count in 32 bits
_IMAGES, _NO_IMAGES = Condition("spliced", 1), Condition("spliced", 0, 0)


class _Reading(NamedTuple):
    """What every kernel that reads the cache is given."""

    context: list[Argument]
    cache: Argument
    scale: Argument
    options: list[Argument]  # gates and sinks
    value_scale: list[Argument]  # of an FP8 cache

    def arguments(self, *results: Argument) -> list[Argument]:
        return [*self.context, self.cache, self.scale, *results, *self.options, *self.value_scale]


def attend(program: Program, stage: AttendStage) -> None:
    program.require("Attention heads of size {}", stage.head_size, attention.LARGEST_HEAD)
    h = attention.Heads(
        heads=stage.heads,
        kv_heads=stage.kv_heads,
        size=stage.head_size,
        dtype=stage.cache_dtype,
        output_dtype=stage.output.dtype,
        window=min(stage.window, _WIDEST_WINDOW),
        cap=float(stage.cap),
        sinks=stage.sinks is not None,
        gated=stage.gated,
        chip=program.chip,
    )
    # Both caches split alike, so the tuner is asked about one.
    timed = None if stage.window else replace(stage, fp8_scales=None)
    shares = program.choose(Question(attention.Splitting(h), 1), timed)
    h = replace(h, tuned_shares=shares, fp8=stage.fp8_scales is not None)
    cache = program.cache(h.page_bytes, "e4m3" if h.fp8 else h.dtype, stage.window)
    queries = program.buffer(f"queries.{h.heads}x{h.padded}", Buffer(h.heads * h.padded * 2, "tokens"))
    group = "window_" if stage.window else ""
    _rope(program, stage, h, step_input(f"{group}slots"), queries, cache)

    key_scale, value_scale = stage.fp8_scales or (1, 1)
    options = [program.edge(stage.source)] if stage.gated else []
    if stage.sinks is not None:
        options.append(program.vector("sinks", stage.sinks * np.float32(math.log2(math.e))))
    reading = _Reading(
        context=[step_input("lengths"), step_input(f"{group}page_starts"), step_input(f"{group}pages"), queries],
        cache=cache,
        scale=Argument("float", value=h.score_scale(stage.scale * key_scale)),
        options=options,
        value_scale=[Argument("float", value=value_scale)] if h.fp8 else [],
    )
    _decode(program, stage, h, reading)
    _prefill(program, stage, h, reading)


def _decode(program: Program, stage: AttendStage, h: attention.Heads, reading: _Reading) -> None:
    rows = h.shares * (2 if h.pairs_fit else 1)
    partials = program.buffer(f"partials.{rows}x{h.partial_bytes}", Buffer(h.partial_bytes, rows))
    short = [step_input("short_rows"), Argument("count", "short_tokens")]
    each_token, heads = Extent(by="short_tokens"), [Extent(h.kv_heads), Extent(h.batches)]
    most_split = h.shares // 2
    split, whole = (
        Condition("short_tokens", 1, most_split),
        Condition("short_tokens", max(most_split, h.roomy_tokens) + 1),
    )
    # The jobs that may be split: their kernel, their rows and count, a block for each row, and when they apply.
    splittings = [(attention.attend(h), short, each_token, [Condition("pairs", 0, 0)] if h.pairs_fit else [])]
    if h.pairs_fit:
        pairs = [step_input("pairs"), Argument("count", "pairs")]
        splittings.append((attention.attend(h, paired=True), pairs, Extent(2, by="pairs"), [Condition("pairs", 1)]))
    for to in program.operands(stage.output):
        results = [partials, to.buffer, to.lane_order]
        arguments = reading.arguments(*results)
        program.launch(attention.attend(h), short + arguments, [each_token, *heads], to.when, whole)
        if h.roomy_tokens > most_split:
            roomy = Condition("short_tokens", most_split + 1, h.roomy_tokens)
            kernel = attention.attend(h, 2 * attention.DECODE_WARPS)
            program.launch(kernel, short + arguments, [each_token, *heads], to.when, roomy)
        for kernel, jobs, each_row, when in splittings:
            program.launch(kernel, jobs + arguments, [Extent(h.shares), *heads], to.when, split, *when)
            merged = [*jobs, step_input("lengths"), *results, *reading.options]
            program.launch(attention.merge(h), merged, [each_row, Extent(h.heads)], to.when, split, *when)
        if stage.mutual:
            kernel, arguments = attention.attend(h, mutual=True), [*short, *arguments, step_input("sights")]
            program.launch(kernel, arguments, [each_token, *heads], to.when, Condition("short_tokens", 1), _IMAGES)


def _prefill(program: Program, stage: AttendStage, h: attention.Heads, reading: _Reading) -> None:
    tiles, output, some = step_input("tiles"), program.edge(stage.output), Condition("tiles", 1)
    grid = [Extent(attention.mma_flash_blocks(h)), Extent(by="tiles")]
    if stage.mutual:
        arguments = [tiles, *reading.arguments(output), step_input("sights")]
        program.launch(attention.mma_flash(h, mutual=True), arguments, grid, some, _IMAGES)
    if h.fp8 or not program.chip.hopper:
        flash = attention.mma_flash(h)
    elif attention.fits_ring(h):
        flash, grid[0] = attention.flash_ring(h), Extent(h.heads)
        reading = reading._replace(cache=program.cache_map(reading.cache, 2 * h.padded))
    else:
        flash, grid[0] = attention.flash(h), Extent(h.heads)
    program.launch(flash, [tiles, *reading.arguments(output)], grid, some, *[_NO_IMAGES] * stage.mutual)


def _rope(
    program: Program, stage: AttendStage, h: attention.Heads, slots: Argument, queries: Argument, cache: Argument
) -> None:
    frequencies, choice = stage.frequencies, []
    if stage.long_frequencies is not None:
        frequencies, choice = np.concatenate([frequencies, stage.long_frequencies]), [step_input("long_ropes")]
    arguments = [program.vector("frequencies", frequencies)]
    arguments += [*program.scaling(stage.query_scaling), *program.scaling(stage.key_scaling)]
    arguments += [step_input("positions"), slots, program.edge(stage.source), queries, cache, *choice]
    scales = [Argument("float", value=scale) for scale in stage.fp8_scales or ()]
    kernel = partial(attention.rope, h, len(stage.frequencies), stage.gain, long=bool(choice))
    grid = [Extent(by="tokens"), Extent(-(-(h.heads + 2 * h.kv_heads) // attention.ROPE_WARPS))]
    if stage.axes is None:
        program.launch(kernel(), arguments + scales, grid)
        return
    program.launch(kernel(), arguments + scales, grid, _NO_IMAGES)
    arguments += [program.vector("axes", stage.axes.astype(np.float32)), step_input("places")]
    program.launch(kernel(axes=True), arguments + scales, grid, _IMAGES)
