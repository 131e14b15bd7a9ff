"""Stages to launches for the CPU. Each launch's arguments follow its struct in qcompile_templates/cpu."""

import platform
from collections.abc import Sequence

from qcompile import _stages
from qcompile._errors import CompileError
from qcompile._stages import Listing, Stage
from qcompile._targets.cpu import attention, delta, experts, latent, projection, rowwise, sampling, vision
from qcompile._targets.cpu.program import Program
from qcompile._targets.draft import Choose, collective, first_guess, logits_of
from qcompile._targets.lowered import Lowered
from qcompile_kernels.cpu.layout import NAME
from qcompile_kernels.cpu.library import MACHINES, Library
from qcompile_kernels.cpu.schedule import ANY_CPU
from qcompile_kernels.tuning import Card
from qrun._devices.cpu_host import processor_flags, usable_cores


def usual_card() -> Card:
    """This machine, by its best instruction set. A plan depends on it only after --tune full."""
    machine, flags = platform.machine(), processor_flags()
    sets = (each.name for each in MACHINES.get(machine, ()) if flags >= set(each.flags.split()))
    return Card(f"{machine}-{next(sets, 'portable')}", usable_cores())


def lower(stages: Listing, machine: str | None = None, choose: Choose | None = None) -> Lowered:
    """`machine` is the one architecture to build for; the default is all of them."""
    return lower_ranks([stages], machine, choose)[0]


def lower_ranks(ranks: Sequence[Listing], machine: str | None = None, choose: Choose | None = None) -> list[Lowered]:
    """All the ranks share one set of libraries."""
    if machine and machine not in MACHINES:
        raise CompileError(f"The cpu target needs Linux on {' or '.join(MACHINES)}, not on {machine}.")
    library, machines = Library(_stages.GATE_RUN), [machine] if machine else list(MACHINES)
    programs = [_fill(Program(machines, choose or first_guess(ANY_CPU), library), stages) for stages in ranks]
    sources = [source for each in programs[0].prefixes.items() for source in library.sources(*each)]
    return [Lowered(NAME, program.weights.packed, sources, program.plan, _notes(program)) for program in programs]


def _fill(program: Program, listing: Listing) -> Program:
    for stages in program.each_program(listing):
        program.roundings.clear()
        for stage in (stage for stage in stages if stage.output != _stages.SAMPLED):
            _add(program, stage)
            program.forget_rounding(stage.output)
        program.edge(_stages.SAMPLED)  # a device looks for it on every rank
        if logits := logits_of(stages):
            sampling.sample(program, logits)
        for stage in (stage for stage in stages if stage.output == _stages.SAMPLED):
            _add(program, stage)
    return program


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
        case _stages.CopyStage():
            rowwise.copy(program, stage)
        case _stages.CollectiveStage():
            program.launches.append(collective(stage, program.edge(stage.output)))
        case _:
            vision.add(program, stage)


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
