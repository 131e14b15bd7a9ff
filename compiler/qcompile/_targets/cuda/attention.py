"""Launches of attention over the paged cache."""

import math
from dataclasses import replace

import numpy as np

from qcompile._stages import AttendStage
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import Question, step_input
from qcompile_kernels.cuda import attention
from qrun._plan import Argument, Buffer, Condition, Extent

_WIDEST_WINDOW = 2**31 - 1  # no sequence is longer, and the kernels count in 32 bits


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
    shares = program.choose(Question(attention.Splitting(h), 1), None if stage.window else stage)
    h = replace(h, tuned_shares=shares)
    cache = program.cache(h.page_bytes, h.dtype, stage.window)
    queries = program.buffer(f"queries.{h.heads}x{h.padded}", Buffer(h.heads * h.padded * 2, "tokens"))
    partials = program.buffer(f"partials.{h.shares}x{h.partial_bytes}", Buffer(h.partial_bytes, h.shares))
    group = "window_" if stage.window else ""
    _rope(program, stage, h, step_input(f"{group}slots"), queries, cache)

    scale = Argument("float", value=h.score_scale(stage.scale))
    tables = [step_input(f"{group}page_starts"), step_input(f"{group}pages")]
    context = [step_input("lengths"), *tables, queries]
    options = [program.edge(stage.source)] if stage.gated else []
    if stage.sinks is not None:
        options.append(program.vector("sinks", stage.sinks * np.float32(math.log2(math.e))))
    short = [step_input("short_rows"), Argument("count", "short_tokens")]
    each_token, heads = Extent(by="short_tokens"), [Extent(h.kv_heads), Extent(h.batches)]
    most_split = h.shares // 2
    split, whole = (
        Condition("short_tokens", 1, most_split),
        Condition("short_tokens", max(most_split, h.roomy_tokens) + 1),
    )
    for to in program.operands(stage.output):
        results = [partials, to.buffer, to.lane_order, *options]
        arguments = [*short, *context, cache, scale, *results]
        program.launch(attention.attend(h), arguments, [each_token, *heads], to.when, whole)
        if h.roomy_tokens > most_split:
            roomy = Condition("short_tokens", most_split + 1, h.roomy_tokens)
            kernel = attention.attend(h, 2 * attention.DECODE_WARPS)
            program.launch(kernel, arguments, [each_token, *heads], to.when, roomy)
        program.launch(attention.attend(h), arguments, [Extent(h.shares), *heads], to.when, split)
        arguments = [*short, step_input("lengths"), *results]
        program.launch(attention.merge(h), arguments, [each_token, Extent(h.heads)], to.when, split)
    blocks = h.heads
    if not program.chip.hopper:
        flash, blocks = attention.mma_flash(h), attention.mma_flash_blocks(h)
    elif attention.fits_ring(h):
        flash, cache = attention.flash_ring(h), program.cache_map(cache, 2 * h.padded)
    else:
        flash = attention.flash(h)
    arguments = [step_input("tiles"), *context, cache, scale, program.edge(stage.output), *options]
    program.launch(flash, arguments, [Extent(blocks), Extent(by="tiles")], Condition("tiles", 1))


def _rope(
    program: Program, stage: AttendStage, h: attention.Heads, slots: Argument, queries: Argument, cache: Argument
) -> None:
    frequencies, choice = stage.frequencies, []
    if stage.long_frequencies is not None:
        frequencies, choice = np.concatenate([frequencies, stage.long_frequencies]), [step_input("long_ropes")]
    constants = [program.vector("frequencies", frequencies)]
    constants += [*program.scaling(stage.query_scaling), *program.scaling(stage.key_scaling)]
    program.launch(
        attention.rope(h, len(stage.frequencies), stage.gain, long=bool(choice)),
        [*constants, step_input("positions"), slots, program.edge(stage.source), queries, cache, *choice],
        [Extent(by="tokens"), Extent(-(-(h.heads + 2 * h.kv_heads) // attention.ROPE_WARPS))],
    )
