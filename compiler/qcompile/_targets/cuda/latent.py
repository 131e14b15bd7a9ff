"""Launches of latent attention."""

import math
from dataclasses import replace
from functools import partial

from qcompile._graph import Latent
from qcompile._matrix import Matrix
from qcompile._stages import LatentStage
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import step_input
from qcompile_kernels.cuda import latent as kernels
from qcompile_kernels.cuda.attention import ROPE_WARPS
from qcompile_kernels.cuda.latent import Latents
from qrun._plan import Argument, Buffer, Condition, Extent

_EVERY_LENGTH = 2**31 - 1
_PLAIN_ORDER = Argument("int", value=0)


def attend(program: Program, stage: LatentStage) -> None:
    latent, dtypes = stage.latent, (stage.cache_dtype, stage.output.dtype)
    _check_sizes(program, latent)
    sizes = latent.heads, latent.rank, latent.plain, latent.turned, latent.value_size
    shape = Latents(*sizes, *dtypes, program.chip, fp8=stage.fp8_scale is not None)
    fp8_scale = [] if stage.fp8_scale is None else [Argument("float", value=stage.fp8_scale)]
    key_up = _matrix(program, shape, latent.key_up, shape.padded_rank, shape.padded_plain)
    value_up = _matrix(program, shape, latent.value_up, shape.padded_value, shape.padded_rank)
    cache = program.cache(shape.page_bytes, "e4m3" if shape.fp8 else shape.dtype)
    query_size = shape.padded_plain + shape.padded_turned
    queries = program.buffer(f"queries.{shape.heads}x{query_size}", Buffer(shape.heads * query_size * 2, "tokens"))

    constants = [program.vector("frequencies", latent.frequencies), Argument("float", value=latent.gain)]
    constants += [program.vector("norm", latent.norm), Argument("float", value=latent.epsilon)]
    program.launch(
        kernels.rope(shape),
        [
            *constants,
            step_input("positions"),
            step_input("slots"),
            program.edge(stage.source),
            queries,
            cache,
            *fp8_scale,
        ],
        [Extent(by="tokens"), Extent(-(-(shape.heads + 1) // ROPE_WARPS))],
    )

    scale = Argument("float", value=latent.scale * (stage.fp8_scale or 1) * math.log2(math.e))
    context = [step_input("lengths"), step_input("page_starts"), step_input("pages"), queries, cache, scale]
    short = [step_input("short_rows"), Argument("count", "short_tokens")]
    some = Condition("short_tokens", 1)
    h = shape.absorbed
    absorbed = program.buffer(f"absorbed.{h.heads}x{h.padded}", Buffer(h.heads * h.padded * 2, "tokens"))
    arguments = [key_up, *short, queries, absorbed, _PLAIN_ORDER]
    program.launch(kernels.absorb(shape), arguments, _by_head_grid(shape, shape.padded_rank), some)
    _decode(program, shape, short, context, absorbed, fp8_scale)
    for to in program.operands(stage.output):
        arguments = [value_up, *short, absorbed, to.buffer, to.lane_order]
        program.launch(kernels.expand(shape), arguments, _by_head_grid(shape, shape.value_size), to.when, some)

    if not shape.has_flash:
        program.short_limit = _EVERY_LENGTH
        return
    arguments = [key_up, value_up, step_input("tiles"), *context, absorbed, program.edge(stage.output)]
    grid = [Extent(shape.heads * kernels.FLASH_PARTS), Extent(by="tiles")]
    program.launch(kernels.flash(shape), arguments, grid, Condition("tiles", 1))


def _decode(
    program: Program,
    shape: Latents,
    short: list[Argument],
    context: list[Argument],
    absorbed: Argument,
    fp8_scale: list[Argument],
) -> None:
    """Replaces the short sequences' absorbed queries with their weighted sums of latents."""
    shares, size = shape.shares, shape.absorbed.partial_bytes
    results = [program.buffer(f"partials.{shares}x{size}", Buffer(size, shares)), absorbed]
    each_token, batches = Extent(by="short_tokens"), Extent(shape.batches)
    split, whole = Condition("short_tokens", 1, shares // 2), Condition("short_tokens", shares // 2 + 1)
    for jobs, when in ((each_token, whole), (Extent(shares), split)):
        grid = [batches, jobs] if shape.has_flash else [jobs, batches]
        program.launch(kernels.attend(shape), [*short, *context, *results, *fp8_scale], grid, when)
    arguments = [*short, step_input("lengths"), *results, _PLAIN_ORDER]
    program.launch(kernels.merge(shape), arguments, [each_token, Extent(shape.heads)], split)


def _by_head_grid(shape: Latents, rows: int) -> list[Extent]:
    tokens = Extent(by="short_tokens", per=kernels.BY_HEAD_TOKENS)
    return [tokens, Extent(-(-rows // kernels.BY_HEAD_ROWS)), Extent(shape.heads)]


def _matrix(program: Program, shape: Latents, matrix: Matrix, padded_rows: int, padded_columns: int) -> Argument:
    assert matrix.encoding.dense_type == shape.dtype and matrix.order is None
    rows = matrix.rows // shape.heads
    pack = partial(kernels.pack, rows=rows, padded_rows=padded_rows, padded_columns=padded_columns)
    if shape.dtype != "f16":  # another target may have rounded it to f16, and shares the file
        matrix = replace(matrix, name=f"{matrix.name}.{shape.dtype}")
    return program.weights.matrix(matrix, shape.heads * padded_rows * padded_columns * 2, rows, pack)


def _check_sizes(program: Program, latent: Latent) -> None:
    program.require("Latents of size {}", latent.rank, kernels.LARGEST_RANK)
    program.require("Unturned parts of latent queries of size {}", latent.plain, kernels.LARGEST_PLAIN)
    program.require("Turned parts of latent queries of size {}", latent.turned, kernels.LARGEST_TURNED)
