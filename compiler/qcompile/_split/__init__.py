"""Divide a model among ranks: each layer's matrices with --tp, and the layers themselves with --pp."""

import numbers
from dataclasses import replace

from qcompile._dtypes import Dtypes
from qcompile._errors import CompileError
from qcompile._fuse import fuse
from qcompile._graph import Graph
from qcompile._split import collectives, layers, tensors
from qcompile._stages import Stage
from qrun._split import MOST_RANKS, Split


def parse(tp: object, pp: object) -> Split:
    counts = []
    for flag, count in (("--tp", tp), ("--pp", pp)):
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 1:
            raise CompileError(f"{flag} is {count!r}. Give a whole number of ranks, 1 or more.")
        counts.append(int(count))
    if (split := Split(*counts)).ranks > MOST_RANKS:
        raise CompileError(f"{split} makes {split.ranks} ranks, and the most is {MOST_RANKS}.")
    return split


def stages_by_rank(graph: Graph, dtypes: Dtypes, split: Split) -> list[list[Stage]]:
    if split.ranks == 1:
        return [fuse(graph, dtypes)]
    if (vocabulary := graph.operations[-1].output.width) < split.tp:
        raise CompileError(f"--tp {split.tp} is more than the {vocabulary} tokens of this model's vocabulary.")
    shards = [layers.by_layer(_fused(graph, dtypes, index, split.tp)) for index in range(split.tp)]
    residual, tokens = shards[0][0][0].output, tensors.vocabulary_shares(vocabulary, split.tp)
    parts = layers.divide(shards[0], split.pp)
    owned = ([stage for layer in part for stage in shard[layer]] for part in parts for shard in shards)
    return [collectives.connect(stages, rank, split, residual, tokens) for rank, stages in enumerate(owned)]


def _fused(graph: Graph, dtypes: Dtypes, index: int, ranks: int) -> list[Stage]:
    if ranks == 1:
        return fuse(graph, dtypes)
    own, values = tensors.shard(graph, index, ranks)
    return fuse(own, replace(dtypes, edges={values[value]: dtype for value, dtype in dtypes.edges.items()}))
