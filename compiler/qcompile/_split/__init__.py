"""Divide a model among ranks: each layer's matrices with --tp, and the layers themselves with --pp."""

import numbers
from itertools import product

from qcompile._dtypes import Dtypes
from qcompile._errors import CompileError
from qcompile._fuse import fuse
from qcompile._graph import Graph
from qcompile._split import collectives, layers, tensors
from qcompile._stages import Listing, Stage, listed
from qrun._plan import TEXT, VISION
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


def stages_by_rank(graph: Graph, dtypes: Dtypes, split: Split) -> list[Listing]:
    """The tower is with the first layers, and the draft with the last."""
    if split.ranks == 1:
        return [listed(_fused(graph, dtypes, 0, 1))]
    if (vocabulary := graph.operations[-1].output.width) < split.tp:
        raise CompileError(f"--tp {split.tp} is more than the {vocabulary} tokens of this model's vocabulary.")
    shards = [_fused(graph, dtypes, index, split.tp) for index in range(split.tp)]
    texts = [layers.by_layer(shard.pop(TEXT)) for shard in shards]
    first, *later = texts[0]
    parts = layers.divide([[*shards[0].get(VISION, ()), *first], *later], split.pp)
    tokens, ranks = tensors.vocabulary_shares(vocabulary, split.tp), list[Listing]()
    for part, (text, others) in product(parts, zip(texts, shards, strict=True)):
        own = {TEXT: [stage for layer in part for stage in text[layer]]}
        own |= {name: stages for name, stages in others.items() if part == parts[0 if name == VISION else -1]}
        ranks.append(listed(collectives.connect(own, len(ranks), split, first[0].output, tokens)))
    return ranks


def _fused(graph: Graph, dtypes: Dtypes, index: int, ranks: int) -> dict[str, list[Stage]]:
    if ranks > 1:
        graph, values = tensors.shard(graph, index, ranks)
        dtypes = dtypes.renamed(values)
    return {program: fuse(graph, dtypes, program) for program in graph.programs}
