"""Launches of a vision tower's own stages."""

from qcompile._stages import VisionStage
from qcompile._targets.cuda.program import Program


def add(program: Program, stage: VisionStage) -> None:
    raise NotImplementedError(stage)
