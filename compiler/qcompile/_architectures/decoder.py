"""The pre-norm decoder that Llama and its relatives share."""

from qcompile._architectures import rope
from qcompile._architectures.builder import COLUMNS, ROWS, Builder
from qcompile._errors import CompileError
from qcompile._json import Settings
from qcompile._matrix import Matrix

MAX_LAYERS = 1024
TABLE, HEAD = "model.embed_tokens", "lm_head"
# Options of other families, which this decoder does not compute, and the value at which each does nothing.
FOREIGN_OPTIONS = {
    "attention_multiplier": 0,
    "attn_logit_softcapping": 0,
    "clip_qkv": 0,
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "num_local_experts": 0,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "scale_depth": None,
    "scale_emb": 1,
    "use_bidirectional_attention": False,
}


def decoder(
    model: Builder,
    *,
    window: int = 0,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
    default_head_size: int | None = None,
) -> None:
    config, first = model.config, "model.layers.0"
    _refuse_options(config)
    epsilon = config.number("rms_norm_eps", 1e-6)
    hidden = model.size("hidden_size", (TABLE, COLUMNS), (f"{first}.self_attn.q_proj", COLUMNS))
    vocabulary = model.size("vocab_size", (TABLE, ROWS), (HEAD, ROWS))
    inner = model.size("intermediate_size", (f"{first}.mlp.up_proj", ROWS), (f"{first}.mlp.down_proj", COLUMNS))
    heads, kv_heads, head_size = _heads(model, f"{first}.self_attn", hidden, default_head_size, head_norms)
    frequencies, gain = rope.read(model, head_size)
    if 0 < window < model.context:  # one as long as the context hides nothing
        raise CompileError(
            f"{config.origin}: a sliding_window of {window} tokens is not supported. A context of that length "
            f"""gives the same answers: pass --hf-overrides '{{"max_position_embeddings": {window}}}'."""
        )
    scale = gain**2 * head_size**-0.5  # the whole head is rotated, so the rope's gain can move to the scores

    table = model.weights.matrix(TABLE, vocabulary, hidden)
    stream = model.embed(table)
    for index in range(layer_count(config)):
        layer = f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"

        normed = model.norm(f"{layer}.input_layernorm", stream, epsilon)
        query = model.linear(f"{attention}.q_proj", normed, heads * head_size, qkv_bias)
        key = model.linear(f"{attention}.k_proj", normed, kv_heads * head_size, qkv_bias)
        value = model.linear(f"{attention}.v_proj", normed, kv_heads * head_size, qkv_bias)
        if head_norms:
            query = model.norm(f"{attention}.q_norm", query, epsilon, head_size)
            key = model.norm(f"{attention}.k_norm", key, epsilon, head_size)
        query, key = model.rope(query, head_size, frequencies), model.rope(key, head_size, frequencies)
        attended = model.attention(attention, query, key, value, head_size, scale)
        stream = model.add(stream, model.linear(f"{attention}.o_proj", attended, hidden, output_bias))

        normed = model.norm(f"{layer}.post_attention_layernorm", stream, epsilon)
        gate = model.linear(f"{mlp}.gate_proj", normed, inner, mlp_bias)
        up = model.linear(f"{mlp}.up_proj", normed, inner, mlp_bias)
        gated = model.gate(mlp, gate, up, "silu")
        stream = model.add(stream, model.linear(f"{mlp}.down_proj", gated, hidden, mlp_bias))

    model.linear(HEAD, model.norm("model.norm", stream, epsilon), vocabulary, tied=_tied(model, table))


def layer_count(config: Settings) -> int:
    return config.integer("num_hidden_layers", 32, most=MAX_LAYERS)


def declared_bias(model: Builder, key: str, module: str) -> bool:
    """Whether the config asks for these biases and the checkpoint has them, going by the first layer's."""
    declared = model.config.flag(key)
    if declared and not model.weights.has(f"model.layers.0.{module}.bias", True):
        model.notes.append(f"The config sets {key}, but {module} has no stored bias, so none was used.")
        return False
    return declared


def _refuse_options(config: Settings) -> None:
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise config.unsupported(f"the activation {activation!r} (hidden_act)", "silu")
    for key, idle in FOREIGN_OPTIONS.items():
        if key in config and config.values[key] != idle:
            raise config.unsupported(f"{key} = {config.values[key]!r:.60}", "no such option")
    for kind in config.items("layer_types", str, []):
        if kind not in ("full_attention", "sliding_attention"):
            raise config.unsupported(f"the layer type {kind!r}", "full attention in every layer")


def _heads(
    model: Builder, attention: str, hidden: int, default_size: int | None, head_norms: bool
) -> tuple[int, int, int]:
    config = model.config
    heads = config.integer("num_attention_heads", 32)
    if "head_dim" in config:  # the tensors show only its product with the head count, so they cannot overrule it
        head_size = config.integer("head_dim")
    else:
        queries = (f"{attention}.q_proj", ROWS), (f"{attention}.o_proj", COLUMNS)
        head_size = model.size("head_dim", *queries, unit=heads, default=default_size or max(hidden // heads, 1))
    if model.weights.shape(TABLE):
        model.weights.matrix(f"{attention}.q_proj", heads * head_size, hidden)  # a wrong head size is reported here
    pairs = (f"{attention}.k_proj", ROWS), (f"{attention}.v_proj", ROWS)
    kv_heads = model.size("num_key_value_heads", *pairs, unit=head_size, default=heads)
    # Unless something else shows the head size, a wrong count of query heads looks just like this. But a config that
    # gives equal counts has most likely left out the grouping.
    stated, sized = config.integer("num_key_value_heads", heads), head_norms or "head_dim" in config
    if stated not in (kv_heads, heads) and not (sized or "rotary_dim" in config):
        raise CompileError(
            f"{config.origin}: num_attention_heads ({heads}) and num_key_value_heads ({stated}) do not fit "
            f"{attention}.k_proj, and either could be the wrong one. Correct it, or state head_dim."
        )
    if heads % kv_heads or head_size % 2:
        raise CompileError(
            f"{config.origin}: {heads} query heads of size {head_size} cannot share {kv_heads} key heads. The size "
            "must be even and the counts must divide. Check that the weights and the config come from the same model."
        )
    return heads, kv_heads, head_size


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
