"""A multi-token head: one more layer, which guesses the token after next from a hidden state and the next token."""

from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import Block, layer_of, layers
from qcompile._errors import CompileError
from qcompile._graph import Carried, Embed, Join, Linear, Norm, Value
from qcompile._matrix import Matrix

COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
PARTS = ("eh_proj", "enorm", "hnorm")


def draft(model: Builder, mix: Block, feed: Block) -> None:
    """Call it after the decoder. The head is the layer after the last, with DeepSeek's names for its own parts."""
    layer = len(layers(model))
    expected = any(model.config.values.get(key) for key in COUNT_KEYS)
    if not any(model.weights.has(f"model.layers.{layer}.{part}", expected) for part in PARTS):
        return
    if zero := [key for key in COUNT_KEYS if not model.config.integer(key, 1, least=0)]:
        model.notes.append(f"The multi-token head was left out, as {zero[0]} is 0.")
        return
    head = model.branch()
    try:
        with model.weights.attempt():
            _describe(model, head, layer, mix, feed)
    except CompileError as error:
        model.notes.append(f"The multi-token head was left out, so --speculate mtp will not work. {error}")
    else:
        model.draft = head.operations
        model.notes += head.notes


def _describe(model: Builder, head: Builder, layer: int, mix: Block, feed: Block) -> None:
    embed, last_norm, logits = model.operations[0], model.operations[-2], model.operations[-1]
    assert isinstance(embed, Embed) and isinstance(last_norm, Norm) and isinstance(logits, Linear)
    name, width = f"model.layers.{layer}", embed.output.width
    own_norm = head.norm_weight(f"{name}.shared_head.norm", width)
    carried = head.emit(Carried(Value(f"{name}.carried", width), last_norm.weight, own_norm, head.epsilon))
    hidden = head.norm(f"{name}.hnorm", carried)
    table = _shared(head, f"{name}.embed_tokens", embed.table)
    token = head.norm(f"{name}.enorm", head.emit(Embed(Value(f"{name}.embed_tokens", width), table, embed.scale)))
    joined = head.emit(Join(Value(f"{name}.joined", 2 * width), token, hidden))
    stream = layer_of(head, layer, head.linear(f"{name}.eh_proj", joined, width), mix, feed)
    normed = head.emit(Norm(Value(f"{name}.shared_head.norm", width), stream, own_norm, head.epsilon))
    weight = _shared(head, f"{name}.shared_head.head", logits.weight)
    head.emit(Linear(Value(f"{name}.shared_head.head", weight.rows), normed, weight, logits.bias))
    head.weights.require_used((f"{name}.",))


def _shared(head: Builder, module: str, original: Matrix) -> Matrix:
    """The model's own matrix, unless the head has a different one."""
    if not head.weights.has(module, False) or head.weights.drop_copy(module, original):
        return original
    return head.weights.matrix(module, original.rows, original.columns)
