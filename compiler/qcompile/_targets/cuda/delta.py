"""Launches of Gated DeltaNet."""

from qcompile._stages import DeltaStage
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import step_input
from qcompile_kernels.cuda import delta
from qcompile_kernels.cuda.projection import DECODE_TOKENS
from qrun._plan import Argument, Buffer, Condition, Extent

_NOTE = (
    "Gated DeltaNet keeps its state in float32. For a sequence that brings more than {} tokens to a step, "
    "its products take f16 operands, scaled so that they cannot overflow."
)


def recur(program: Program, stage: DeltaStage) -> None:
    rule, dtype = stage.rule, stage.output.dtype
    taps = rule.convolution.shape[1]
    s = delta.Shape(rule.key_heads, rule.value_heads, rule.key_size, rule.value_size, taps, rule.tiled)
    _check(program, s)
    assert program.short_limit == DECODE_TOKENS, "no architecture has both this and latent attention"
    program.notes[_NOTE.format(DECODE_TOKENS)] = None
    seats = Argument("state", value=len(program.state_bytes))
    program.state_bytes.append(s.seat_bytes)
    source = program.edge(stage.source)
    constants = [
        program.vector("convolution", rule.convolution.T.ravel()),
        program.vector("rates", rule.rates),
        program.vector("bias", rule.decay_bias),
    ]
    norm = [program.vector("norm", rule.norm), Argument("float", value=rule.epsilon)]
    heads = Extent(s.value_heads)

    for to in program.operands(stage.output):
        arguments = [*constants, *norm, step_input("short_spans"), source, seats, to.buffer, to.lane_order]
        grid, short = [heads, Extent(by="short_spans")], (to.when, Condition("short_spans", 1))
        program.launch(delta.decode(s, dtype), arguments, grid, *short, Condition("forks", 0, 0))
        forking = delta.decode(s, dtype, forking=True)
        program.launch(forking, [*arguments, step_input("forks")], grid, *short, Condition("forks", 1))

    scratch = [program.buffer(f"delta.{name}.{size}", Buffer(size, "tokens")) for name, size in s.scratch_bytes.items()]
    spans, chunks, each_chunk = step_input("long_spans"), step_input("chunks"), Extent(by="chunks")
    when = Condition("long_spans", 1)
    arguments = [*constants, spans, chunks, source, seats, *scratch]
    program.launch(delta.prepare(s, program.chip), arguments, [Extent(s.key_heads), each_chunk], when)
    grid = [Extent(s.scan_blocks), heads, Extent(by="long_spans")]
    program.launch(delta.scan(s, program.chip), [spans, *scratch, seats], grid, when)
    arguments = [*norm, spans, chunks, source, scratch[-1], seats, program.edge(stage.output)]
    program.launch(delta.finish(s, dtype), arguments, [heads, each_chunk], when)


def _check(program: Program, s: delta.Shape) -> None:
    program.require("Gated DeltaNet key heads of size {}", s.key_size, delta.largest_key(program.chip))
    program.require("Gated DeltaNet value heads of size {}", s.value_size, delta.LARGEST_HEAD)
    program.require("Gated DeltaNet convolutions of {} taps", s.taps, delta.MOST_TAPS)
