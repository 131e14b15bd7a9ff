"""A plain float32 evaluation of the graph, streaming the source weights. It shares no code with any kernel.

Every tensor is [pass, token, width]. Pass 0 is exact. Each further pass rounds where a target does, so its distance
from pass 0 shows how far correct kernels may stray on this very model. All passes share one read of the weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray

from qcompile._dtypes import Peaks, Rounding
from qcompile._graph import Graph, Operation, Tower, Value
from qcompile._reference.evaluator import Evaluator, Inputs, Routed
from qcompile._reference.tensors import soft_cap, tensor
from qcompile._threads import thread_pool


@dataclass(frozen=True)
class Reference:
    tokens: Sequence[int]
    logits: NDArray[np.float32]  # [tokens, vocabulary]
    rounded: dict[Rounding, NDArray[np.float32]]  # the same, from each rounded pass
    peaks: Peaks
    loss: float  # mean, in nats, of each token given those before it
    routed: Sequence[Routed] = ()  # pass i + 1 is that of the i-th key of `rounded`


@dataclass(frozen=True)
class TowerReference:
    embeddings: NDArray[np.float32]  # [image tokens, width]
    rounded: dict[Rounding, NDArray[np.float32]]
    peaks: Peaks


def evaluate(
    graph: Graph,
    tokens: Sequence[int],
    roundings: Sequence[Rounding] = (),
    advance: Callable[[int], None] = lambda weights: None,
) -> Reference:
    """`advance` is told how many weights each step has read."""
    with _one_thread():
        evaluator = _run(graph.operations, Inputs(tokens, 0 < graph.long_rope < len(tokens)), roundings, advance)
        exact, *rounded = soft_cap(evaluator.values[graph.operations[-1].output], graph.logit_cap)
        loss = torch.nn.functional.cross_entropy(exact[:-1], torch.tensor(tokens[1:], dtype=torch.int64))
    by_rounding = {rounding: logits.numpy() for rounding, logits in zip(roundings, rounded, strict=True)}
    return Reference(tokens, exact.numpy(), by_rounding, evaluator.peaks, float(loss), evaluator.routed)


def evaluate_tower(
    tower: Tower,
    pixels: NDArray[np.float32],
    places: NDArray[np.int32],
    roundings: Sequence[Rounding] = (),
    advance: Callable[[int], None] = lambda weights: None,
) -> TowerReference:
    """The image is as `qrun._vision.patches` gives it."""
    inputs = Inputs(pixels=tensor(pixels), places=torch.tensor(places, dtype=torch.int64))
    with _one_thread():
        evaluator = _run(tower.operations, inputs, roundings, advance)
    exact, *rounded = evaluator.values[tower.operations[-1].output].numpy()
    return TowerReference(exact, dict(zip(roundings, rounded, strict=True)), evaluator.peaks)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Blocks run in parallel instead, and the result does not depend on the core count."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _run(
    operations: Sequence[Operation], inputs: Inputs, roundings: Sequence[Rounding], advance: Callable[[int], None]
) -> Evaluator:
    last_reader = {source: operation for operation in operations for source in _sources(operation)}
    with thread_pool() as pool:
        evaluator = Evaluator(inputs, roundings, pool, advance)
        for operation in operations:
            evaluator.run(operation)
            for source in _sources(operation):
                if last_reader[source] is operation:
                    del evaluator.values[source]
    return evaluator


def _sources(operation: Operation) -> set[Value]:
    members = (getattr(operation, field.name) for field in fields(operation) if field.name != "output")
    return {member for member in members if isinstance(member, Value)}
