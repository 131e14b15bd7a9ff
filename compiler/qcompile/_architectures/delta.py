"""Gated DeltaNet: a recurrent layer with a state of fixed size, in place of attention."""

import numpy as np

from qcompile._architectures.builder import Builder, runs
from qcompile._errors import CompileError
from qcompile._graph import DeltaNet, DeltaRule, Value


def delta_net(model: Builder, layer: int, source: Value, *, grouped: bool) -> Value:
    """Either layout of the inputs is taken. `grouped` is the usual one: two matrices, with runs for each key head."""
    config, weights, name = model.config, model.weights, f"model.layers.{layer}.linear_attn"
    model.require("hidden_act", "silu", "swish")  # it follows the convolution too
    model.require("output_gate_type", "swish", "silu")
    key_heads, key_size = config.integer("linear_num_key_heads"), config.integer("linear_key_head_dim")
    value_heads, value_size = config.integer("linear_num_value_heads"), config.integer("linear_value_head_dim")
    if value_heads % key_heads:
        raise CompileError(
            f"{config.origin}: linear_num_value_heads ({value_heads}) is not a multiple of linear_num_key_heads "
            f"({key_heads}). Check that the weights and the config come from the same model."
        )
    values = value_heads * value_size
    channels = 2 * key_heads * key_size + values
    filters = weights.filters(f"{name}.conv1d.weight", channels, config.integer("linear_conv_kernel_dim"))

    if weights.has(f"{name}.in_proj_qkvz", grouped):
        *qkv, z = runs(key_size, key_size, values // key_heads, values // key_heads, repeats=key_heads)
        parts = {f"{name}.in_proj_qkv": np.concatenate(qkv), f"{name}.in_proj_z": z}
        mixed, gate = model.linears(f"{name}.in_proj_qkvz", source, parts)
    else:
        mixed = model.linear(f"{name}.in_proj_qkv", source, channels)
        gate = model.linear(f"{name}.in_proj_z", source, values)
    if weights.has(f"{name}.in_proj_ba", grouped):
        b, a = runs(value_heads // key_heads, value_heads // key_heads, repeats=key_heads)
        beta, decay = model.linears(f"{name}.in_proj_ba", source, {f"{name}.in_proj_b": b, f"{name}.in_proj_a": a})
    else:
        beta, decay = (model.linear(f"{name}.in_proj_{letter}", source, value_heads) for letter in "ba")

    if weights.has(f"{name}.A", False):
        rates = -weights.vector(f"{name}.A", value_heads)
    else:
        rates = np.exp(np.minimum(weights.vector(f"{name}.A_log", value_heads), 80))  # stays finite in float32
    bias, norm = weights.vector(f"{name}.dt_bias", value_heads), weights.vector(f"{name}.norm.weight", value_size)
    tiled = config.flag("linear_value_heads_tiled")
    rule = DeltaRule(key_heads, key_size, filters, rates, bias, norm, model.epsilon, tiled)
    result = model.emit(DeltaNet(Value(name, values), mixed, gate, beta, decay, rule))
    return model.linear(f"{name}.out_proj", result, source.width)
