"""Launches that choose tokens from the logits. Most steps run only `sample`."""

from qcompile._stages import Edge
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import step_input
from qcompile_kernels.cuda import choices, rowwise
from qcompile_kernels.cuda.layout import pitch
from qrun._choices import buffers
from qrun._plan import TEXT, Argument, Condition, Extent


def sample(program: Program, edge: Edge) -> None:
    program.vocabulary = width = edge.width
    logits, sampled, asked = program.edge(edge), Argument("buffer", "sampled"), step_input("choices")
    draw = rowwise.sample(width), [step_input("sampling"), logits, sampled], [Extent(by="outputs")]
    if program.name != TEXT:
        program.launch(*draw, Condition("outputs", 1))
        return
    masks, tallies, unadjusted, scores = (program.buffer(*each) for each in buffers(width, pitch(width)).items())
    arguments = [asked, sampled, masks, tallies, logits, unadjusted]
    program.launch(choices.kernel("adjust", width), arguments, [Extent(by="adjusted")], Condition("adjusted", 1))
    program.launch(*draw, Condition("outputs", 1))
    arguments = [asked, sampled, logits, unadjusted, scores]
    program.launch(choices.kernel("score", width), arguments, [Extent(by="scored")], Condition("scored", 1))
