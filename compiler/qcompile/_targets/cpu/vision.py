"""Launches of a vision tower's own stages."""

from qcompile._stages import VisionStage
from qcompile._targets.cpu.program import Program


def add(program: Program, stage: VisionStage) -> None:
    raise NotImplementedError(stage)
