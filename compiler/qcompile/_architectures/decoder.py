"""The frame that every architecture shares: an embedding, layers of two residual blocks, a norm and a head."""

from collections.abc import Callable

from qcompile._architectures.builder import COLUMNS, ROWS, Builder
from qcompile._errors import CompileError
from qcompile._graph import Embed, Value
from qcompile._matrix import Matrix

Block = Callable[[Builder, int, Value], Value]  # from a layer's number and its normed stream to an update

MAX_LAYERS = 1024
TABLE, HEAD = "model.embed_tokens", "lm_head"
# Options that are refused unless an architecture's DEFAULTS name them, and the value at which each does nothing.
FOREIGN_OPTIONS: dict[str, object] = {
    "attention_chunk_size": 0,
    "attention_multiplier": 0,
    "attn_logit_softcapping": 0,
    "clip_qkv": 0,
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "index_topk": 0,
    "interleaved_sliding_window": 0,
    "is_causal": True,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "num_local_experts": 0,
    "per_layer_config": {},
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "scale_depth": None,
    "scale_emb": 1,
    "use_bidirectional_attention": False,
}


def decoder(model: Builder, mix: Block, feed: Block, *, scaled_embedding: bool = False) -> None:
    table, stream = embed(model, scaled_embedding)
    for layer in layers(model):
        stream = layer_of(model, layer, stream, mix, feed)
    head(model, table, stream)


def layer_of(model: Builder, layer: int, stream: Value, mix: Block, feed: Block) -> Value:
    """Each block reads a norm of the stream, and adds its result to the stream."""
    name = f"model.layers.{layer}"
    stream = model.add(stream, mix(model, layer, model.norm(f"{name}.input_layernorm", stream)))
    return model.add(stream, feed(model, layer, model.norm(f"{name}.post_attention_layernorm", stream)))


def embed(model: Builder, scaled: bool) -> tuple[Matrix, Value]:
    """If `scaled`, rows are multiplied by the square root of their width."""
    config = model.config
    for key, idle in FOREIGN_OPTIONS.items():
        if key in config and key not in model.defaults and config.values[key] != idle:
            raise config.unsupported(f"{key} = {config.values[key]!r:.60}", "no such option")
    hidden = model.size("hidden_size", (TABLE, COLUMNS), ("model.layers.0.self_attn.q_proj", COLUMNS), (HEAD, COLUMNS))
    table = model.weights.matrix(TABLE, model.size("vocab_size", (TABLE, ROWS), (HEAD, ROWS)), hidden)
    return table, model.emit(Embed(Value(TABLE, hidden), table, hidden**0.5 if scaled else 1.0))


def head(model: Builder, table: Matrix, stream: Value) -> None:
    model.linear(HEAD, model.norm("model.norm", stream), table.rows, tied=_tied(model, table))
    if model.enabled("final_logit_softcapping"):
        model.logit_cap = model.config.number("final_logit_softcapping")


def layers(model: Builder) -> range:
    return range(model.config.integer("num_hidden_layers", most=MAX_LAYERS))


def layers_of_type(model: Builder, special: str, usual: Callable[[int], bool]) -> list[bool]:
    """Which layers are of this type, and not full attention. `usual` decides if the config has no layer_types."""
    config = model.config
    if "layer_types" not in config:
        return [usual(layer) for layer in layers(model)]
    kinds = config.items("layer_types", str)
    for kind in kinds:
        if kind not in ("full_attention", special):
            raise config.unsupported(f"the layer type {kind[:60]!r}", f"full_attention and {special} layers")
    if len(kinds) < len(layers(model)):
        raise config.invalid("layer_types", f"a list with an entry for each of the {len(layers(model))} layers")
    return [kinds[layer] == special for layer in layers(model)]


def _tied(model: Builder, table: Matrix) -> Matrix | None:
    """The embedding, if it is also the head."""
    declared = model.config.flag("tie_word_embeddings")
    if model.weights.has(HEAD, not declared):
        if declared and model.weights.drop_copy(HEAD, table):
            return table
        if declared:
            model.notes.append(f"The config ties the embeddings, but the stored {HEAD} differs from them and was used.")
        return None
    if "tie_word_embeddings" not in model.config:
        model.notes.append(f"There is no {HEAD}, so the embedding serves as the head.")
    elif not declared:
        raise CompileError(
            f"The tensor {HEAD}.weight is missing, and {model.config.origin} does not tie it to the embedding. "
            "Download the model again, or set tie_word_embeddings to true if the two are meant to be the same."
        )
    return table
