"""Stages to launches for the CPU. Each launch's arguments follow its struct in qcompile_templates/cpu."""

import platform
from collections.abc import Sequence
from typing import assert_never

from qcompile import _stages
from qcompile._errors import CompileError
from qcompile._stages import Stage
from qcompile._targets.cpu import attention, delta, experts, latent, projection, rowwise, sampling
from qcompile._targets.cpu.program import Program
from qcompile._targets.draft import Choose, first_guess, replay_pitch
from qcompile._targets.lowered import Lowered
from qcompile_kernels.cpu.layout import NAME
from qcompile_kernels.cpu.library import MACHINES
from qcompile_kernels.cpu.schedule import ANY_CPU
from qcompile_kernels.tuning import Card
from qrun._devices.cpu_host import processor_flags, usable_cores


def usual_card() -> Card:
    """This machine, by its best instruction set. A plan depends on it only after --tune full."""
    machine, flags = platform.machine(), processor_flags()
    sets = (each.name for each in MACHINES.get(machine, ()) if flags >= set(each.flags.split()))
    return Card(f"{machine}-{next(sets, 'portable')}", usable_cores())


def lower(stages: Sequence[Stage], machine: str | None = None, choose: Choose | None = None) -> Lowered:
    """`machine` is the one architecture to build for; the default is all of them."""
    if machine and machine not in MACHINES:
        raise CompileError(f"The cpu target needs Linux on {' or '.join(MACHINES)}, not on {machine}.")
    program = Program([machine] if machine else list(MACHINES), choose or first_guess(ANY_CPU))
    program.replay_pitch = replay_pitch(stages)
    for stage in stages:
        _add(program, stage)
        program.forget_rounding(stage.output)
    sampling.sample(program, next(stage.output for stage in reversed(stages) if stage.output.role == "logits"))
    sources = [source for each in program.prefixes.items() for source in program.library.sources(*each)]
    return Lowered(NAME, program.weights.packed, sources, program.plan, _notes(program))


def _add(program: Program, stage: Stage) -> None:
    match stage:
        case _stages.EmbedStage():
            rowwise.embed(program, stage)
        case _stages.NormStage():
            rowwise.norm(program, stage)
        case _stages.NormAddStage():
            rowwise.norm_add(program, stage)
        case _stages.CapStage():
            rowwise.cap(program, stage)
        case _stages.PermuteStage():
            rowwise.permute(program, stage)
        case _stages.ProjectStage():
            projection.project(program, stage)
        case _stages.GateStage():
            rowwise.gate(program, stage)
        case _stages.AttendStage():
            attention.attend(program, stage)
        case _stages.LatentStage():
            latent.attend(program, stage)
        case _stages.DeltaStage():
            delta.recur(program, stage)
        case _stages.ExpertsStage():
            experts.mix(program, stage)
        case _:
            assert_never(stage)


def _notes(program: Program) -> list[str]:
    built = (f"{machine} ({', '.join(each.name for each in MACHINES[machine])})" for machine in program.prefixes)
    notes = [f"Kernels are built for Linux on {' and '.join(built)}."]
    if program.unrounded:
        kinds = " or ".join(sorted(program.unrounded))
        notes.append(f"Matrices of {kinds} stay packed, and multiply float32 activations.")
    if program.rounded_blocks:
        sizes = " or ".join(map(str, sorted(program.rounded_blocks, reverse=True)))
        which = "Other quantized" if program.unrounded else "Quantized"
        notes.append(f"{which} matrices multiply activations rounded to int8, with a scale for each {sizes}.")
    return notes
