"""The text that the reference evaluates and the self-test replays."""

from itertools import chain, cycle, islice

from qcompile._checkpoint import Checkpoint
from qcompile._graph import Embed
from qrun._self_test import TOKENS

TEXT = (
    "The river rises in the hills to the north of the town and flows south for about 120 miles before it reaches "
    "the sea. In the spring, when the snow melts, the water is cold and fast, and the fields along its banks are "
    "often flooded. By the end of the summer it is so low that children can walk from one side to the other. "
    '"When I was young," the old ferryman said, "there was no bridge here, and everyone had to wait for my boat."'
)


def sample_tokens(checkpoint: Checkpoint) -> list[int]:
    from tokenizers import Tokenizer

    graph = checkpoint.graph
    known = min(graph.operations[-1].output.width, *(op.table.rows for op in graph.operations if isinstance(op, Embed)))
    encoded = Tokenizer.from_str(checkpoint.tokenizer).encode(TEXT, add_special_tokens=False).ids
    body = [token for token in encoded if token < known] or range(known)  # a toy tokenizer may know no English
    return list(islice(chain(checkpoint.text.prefix_ids, cycle(body)), min(TOKENS, graph.context)))
