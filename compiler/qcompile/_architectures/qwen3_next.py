"""Qwen3-Next: three Gated DeltaNet layers to one of gated attention, and experts beside a shared one."""

from functools import partial

from qcompile._architectures.attention import attention
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import Block, decoder, layers_of_type
from qcompile._architectures.delta import delta_net
from qcompile._architectures.draft import draft
from qcompile._architectures.qwen3_moe import mixture
from qcompile._graph import Value

MODEL_TYPE = "qwen3_next"
CLASS = "Qwen3NextForCausalLM"
HYBRID_DEFAULTS = {
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
DEFAULTS = HYBRID_DEFAULTS | {
    "num_hidden_layers": 48,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def describe(model: Builder) -> None:
    hybrid(model, partial(mixture, shares=True), grouped=True)


def hybrid(model: Builder, feed: Block, *, grouped: bool) -> None:
    config = model.config
    model.require("attn_output_gate", True)
    model.require("use_sliding_window", False)
    model.norms_add_one = True
    attend = partial(attention, head_norms=True, gated=True)
    recurrent = layers_of_type(
        model, "linear_attention", lambda layer: (layer + 1) % config.integer("full_attention_interval") != 0
    )

    def mix(model: Builder, layer: int, source: Value) -> Value:
        if recurrent[layer]:
            return delta_net(model, layer, source, grouped=grouped)
        return attend(model, layer, source)

    decoder(model, mix, feed)
    draft(model, attend, feed)
