"""Launches of attention over the paged cache."""

import math

from qcompile._errors import CompileError
from qcompile._stages import (
    AttendStage,
)
from qcompile._targets.cuda.program import Program, step_input
from qcompile_kernels.cuda import attention
from qrun._plan import Argument, Buffer, Condition, Extent


def attend(program: Program, stage: AttendStage) -> None:
    if stage.head_size > attention.LARGEST_HEAD:
        raise CompileError(
            f"Attention heads of size {stage.head_size} are too large for {program.target}, whose limit is "
            f"{attention.LARGEST_HEAD}. Compile with --target cpu."
        )
    h = attention.Heads(stage.heads, stage.kv_heads, stage.head_size, stage.cache_dtype, stage.output.dtype)
    cache = program.cache(attention.PAGE_TOKENS, h.page_bytes, h.dtype)
    queries = program.buffer(f"queries.{h.heads}x{h.padded}", Buffer(h.heads * h.padded * 2, "tokens"))
    partials = program.buffer(f"partials.{h.shares}x{h.partial_bytes}", Buffer(h.partial_bytes, h.shares))

    constants = [program.vector("frequencies", stage.frequencies)]
    constants += [*program.scaling(stage.query_scaling), *program.scaling(stage.key_scaling)]
    program.launch(
        attention.rope(h, len(stage.frequencies)),
        [*constants, step_input("positions"), step_input("slots"), program.edge(stage.source), queries, cache],
        [Extent(by="tokens"), Extent(-(-(h.heads + 2 * h.kv_heads) // attention.ROPE_WARPS))],
    )

    scale = Argument("float", value=stage.scale * math.log2(math.e))
    context = [step_input("lengths"), step_input("page_starts"), step_input("pages"), queries, cache, scale]
    short = [step_input("short_rows"), Argument("count", "short_tokens")]
    each_token, heads = Extent(by="short_tokens"), [Extent(h.kv_heads), Extent(h.batches)]
    split, whole = Condition("short_tokens", 1, h.shares // 2), Condition("short_tokens", h.shares // 2 + 1)
    for to in program.operands(stage.output):
        results = [partials, to.buffer, to.lane_order]
        program.launch(attention.attend(h), [*short, *context, *results], [each_token, *heads], to.when, whole)
        program.launch(attention.attend(h), [*short, *context, *results], [Extent(h.shares), *heads], to.when, split)
        arguments = [*short, step_input("lengths"), *results]
        program.launch(attention.merge(h), arguments, [each_token, Extent(h.heads)], to.when, split)
    arguments = [step_input("tiles"), *context, program.edge(stage.output)]
    program.launch(attention.flash(h), arguments, [Extent(h.heads), Extent(by="tiles")], Condition("tiles", 1))
