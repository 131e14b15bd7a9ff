"""Launches that choose tokens from the logits. In most steps only `sample` has any tasks."""

from qcompile._stages import SAMPLED, Edge
from qcompile._targets.cpu.program import Program, pitch
from qcompile._targets.draft import step_input
from qrun._choices import buffers
from qrun._plan import TEXT, Buffer, Extent


def sample(program: Program, edge: Edge) -> None:
    program.vocabulary = edge.width
    logits, choices, sizes = program.edge(edge), step_input("choices"), (edge.width, pitch(edge.width))
    sampled = program.edge(SAMPLED)
    odds = program.buffer("odds", Buffer(4 * pitch(edge.width), "outputs"))
    draw = sampled, logits, odds, step_input("sampling"), *sizes
    if program.name != TEXT:
        program.launch("sample", [Extent(by="outputs")], *draw)
        return
    masks, tallies, unadjusted, scores = (program.buffer(*each) for each in buffers(*sizes).items())
    program.launch("adjust", [Extent(by="adjusted")], logits, unadjusted, tallies, masks, choices, *sizes)
    program.launch("sample", [Extent(by="outputs")], *draw)
    program.launch("score", [Extent(by="scored")], scores, logits, unadjusted, sampled, choices, *sizes)
