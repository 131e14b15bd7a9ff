"""Stages to CUDA launches."""

from qcompile import _stages
from qcompile._stages import Listing, Stage
from qcompile._targets.cuda import attention, delta, experts, latent, projection, rowwise, sampling, vision
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import Choose, collective, logits_of
from qcompile._targets.lowered import Lowered
from qcompile_kernels.cuda.chips import Chip
from qcompile_kernels.cuda.projection import DECODE_TOKENS
from qrun._plan import Condition

_NOTES = (
    f"Steps of up to {DECODE_TOKENS} tokens multiply the exact integer codes and scale each group's sum in float32.",
    "Larger steps, and unquantized matrices of another type, may round each weight to the activations' type.",
)


def lower(listing: Listing, target: str = "sm90", choose: Choose | None = None) -> Lowered:
    program = Program(target, choose)
    for stages in program.each_program(listing):
        program.fresh_in_fp8.clear()
        for stage in (stage for stage in stages if stage.output != _stages.SAMPLED):
            _add(program, stage)
            program.fresh_in_fp8.discard(stage.output)
        program.skip_without_outputs()
        if logits := logits_of(stages):
            sampling.sample(program, logits)
        for stage in (stage for stage in stages if stage.output == _stages.SAMPLED):
            _add(program, stage)
    sources = [kernel.source for kernel in program.kernels.values()]
    return Lowered(
        "cuda", program.weights.packed, sources, program.plan, (*_NOTES, *_chip_notes(program.chip), *program.notes)
    )


def _chip_notes(chip: Chip) -> list[str]:
    if not chip.native_mma:
        return ["Each product is rearranged for Volta's tensor cores, which is right but slow."]
    if chip.capability >= 100:
        return ["Blackwell's FP4 instructions are not used: 4-bit weights are unpacked to 16 bits in registers."]
    return []


def _add(program: Program, stage: Stage) -> None:
    match stage:
        case _stages.EmbedStage():
            rowwise.embed(program, stage)
        case _stages.NormStage():
            rowwise.norm(program, stage)
        case _stages.PermuteStage():
            rowwise.permute(program, stage)
        case _stages.ProjectStage():
            projection.project(program, stage)
        case _stages.GateStage():
            rowwise.gate(program, stage)
        case _stages.AttendStage():
            attention.attend(program, stage)
        case _stages.NormAddStage():
            rowwise.norm_add(program, stage)
        case _stages.CapStage():
            rowwise.cap(program, stage)
        case _stages.LatentStage():
            latent.attend(program, stage)
        case _stages.DeltaStage():
            delta.recur(program, stage)
        case _stages.ExpertsStage():
            experts.mix(program, stage)
        case _stages.CopyStage():
            rowwise.copy(program, stage)
        case _stages.CollectiveStage():
            program.launches.append(collective(stage, program.edge(stage.output), Condition(stage.output.rows, 1)))
        case _:
            vision.add(program, stage)
