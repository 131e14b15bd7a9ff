"""Gated DeltaNet: a launch for the convolution, and one for the states."""

import numpy as np

from qcompile._errors import CompileError
from qcompile._graph import DeltaRule, Vector
from qcompile._stages import DeltaStage
from qcompile._targets.cpu.program import Parameter, Program, pitch
from qcompile._targets.draft import step_input
from qcompile_kernels.cpu.layout import round_up
from qcompile_kernels.cpu.library import DELTA_COLUMNS, MOST_TAPS
from qrun._plan import Argument, Buffer, Extent


def recur(program: Program, stage: DeltaStage) -> None:
    rule, taps = stage.rule, stage.rule.convolution.shape[1]
    if taps > MOST_TAPS:
        raise CompileError(f"The cpu target takes convolutions of up to {MOST_TAPS} taps, not {taps}.")
    key_pitch, value_pitch = round_up(rule.key_size, 16), round_up(rule.value_size, DELTA_COLUMNS)
    head_pitch = round_up(rule.value_heads, 16)
    channels = 2 * rule.key_heads * key_pitch + rule.value_heads * value_pitch
    mixed_pitch = channels + 2 * head_pitch
    seat_bytes = 4 * (channels * (taps - 1) + rule.value_heads * rule.key_size * value_pitch)
    arguments: tuple[Parameter, ...] = (
        program.edge(stage.output),
        program.buffer(f"convolved.{mixed_pitch}", Buffer(4 * mixed_pitch, "tokens")),
        program.edge(stage.source),
        program.vector("convolution", _convolution(rule, key_pitch, value_pitch)),
        *(program.vector("decay", rule.rates), program.vector("decay", rule.decay_bias)),
        program.vector("norm", rule.norm),
        Argument("state", value=len(program.state_bytes)),
        *map(step_input, ("starts", "seats", "lengths", "forks")),
        Argument("count", "forks"),
        *(rule.key_heads, rule.key_size, key_pitch, rule.value_heads, rule.value_size, value_pitch, head_pitch),
        *(taps, rule.tiled, pitch(stage.output.width), mixed_pitch, pitch(stage.source.width), seat_bytes),
        float(rule.epsilon),
    )
    program.state_bytes.append(seat_bytes)
    for kernel, tasks in (("convolve", 2 * rule.key_heads + rule.value_heads + 1), ("recur", rule.value_heads)):
        program.launch(program.library.use(kernel), [Extent(tasks), Extent(by="sequences")], *arguments)


def _convolution(rule: DeltaRule, key_pitch: int, value_pitch: int) -> Vector:
    """As [head][tap][channel], with each head padded."""

    def arranged(weights: Vector, size: int, padded: int) -> Vector:
        heads = weights.reshape(-1, size, weights.shape[1]).transpose(0, 2, 1)
        return np.pad(heads, ((0, 0), (0, 0), (0, padded - size))).ravel()

    keyed, valued = np.split(rule.convolution, [2 * rule.key_heads * rule.key_size])
    return np.concatenate([arranged(keyed, rule.key_size, key_pitch), arranged(valued, rule.value_size, value_pitch)])
