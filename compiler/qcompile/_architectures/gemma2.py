"""Gemma 2: Gemma with a norm after each block too, a window in every other layer, and soft caps."""

from collections.abc import Sequence

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import embed, head, layers
from qcompile._architectures.mlp import activation_of, mlp

MODEL_TYPE = "gemma2"
CLASS = "Gemma2ForCausalLM"
SANDWICH_DEFAULTS = {
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
DEFAULTS = SANDWICH_DEFAULTS | {
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}


def describe(model: Builder) -> None:
    sandwich(model, sliding(model, lambda layer: layer % 2 == 0), head_norms=False)


def sandwich(model: Builder, windows: Sequence[int], *, head_norms: bool) -> None:
    model.norms_add_one = True
    scale, activation = model.config.number("query_pre_attn_scalar") ** -0.5, activation_of(model, "hidden_activation")
    table, stream = embed(model, scaled=True)
    for layer in layers(model):
        name = f"model.layers.{layer}"
        normed = model.norm(f"{name}.input_layernorm", stream)
        attended = attention(model, layer, normed, windows=windows, head_norms=head_norms, scale=scale)
        stream = model.add(stream, model.norm(f"{name}.post_attention_layernorm", attended))

        fed = mlp(model, layer, model.norm(f"{name}.pre_feedforward_layernorm", stream), activation=activation)
        stream = model.add(stream, model.norm(f"{name}.post_feedforward_layernorm", fed))
    head(model, table, stream)
