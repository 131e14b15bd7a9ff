"""Multi-head latent attention: every head's key and value come from one compressed vector."""

import numpy as np

from qcompile._architectures import rope
from qcompile._architectures.builder import ROWS, Builder, runs
from qcompile._architectures.decoder import TABLE
from qcompile._errors import CompileError
from qcompile._graph import Latent, LatentAttention, Value
from qcompile._json import Settings
from qcompile._matrix import Matrix, pick
from qcompile_kernels.encoding import Block, Encoding

EPSILON = 1e-6  # of the two inner norms, whatever rms_norm_eps is
FLOATS = Encoding.dense("f32")


def latent_attention(model: Builder, layer: int, source: Value) -> Value:
    config, name = model.config, f"model.layers.{layer}.self_attn"
    heads, rank = config.integer("num_attention_heads"), config.integer("kv_lora_rank")
    plain, turned = config.integer("qk_nope_head_dim"), config.integer("qk_rope_head_dim")
    if turned % 2:
        raise config.invalid("qk_rope_head_dim", "even")

    def biased(module: str) -> bool:
        return model.biased("attention_bias", f"{name}.{module}")

    def project(module: str, source: Value, count: int, before: int, bias: bool = False) -> Value:
        """To `count` heads, each of `before` elements and then the ones that turn, with each pair side by side."""
        module, width = f"{name}.{module}", count * (before + turned)
        if config.flag("rope_interleave", True):
            return model.linear(module, source, width, bias)
        if model.weights.shape(TABLE):  # a wrong size is reported before a table is made from it
            model.weights.matrix(module, width, source.width)
        rows = np.arange(width).reshape(count, -1)
        rows[:, before:] = rows[:, before:].reshape(count, 2, -1).swapaxes(1, 2).reshape(count, -1)
        return model.linears(module, source, {f"{module}.paired": rows.ravel()}, bias)[0]

    compressed = project("kv_a_proj_with_mqa", source, 1, rank, biased("kv_a_proj_with_mqa"))
    if model.weights.has(f"{name}.q_a_proj", model.enabled("q_lora_rank")):
        narrow = model.size("q_lora_rank", (f"{name}.q_a_proj", ROWS))
        low = model.linear(f"{name}.q_a_proj", source, narrow, biased("q_a_proj"))
        query = project("q_b_proj", model.norm(f"{name}.q_a_layernorm", low, epsilon=EPSILON), heads, plain)
    else:
        query = project("q_proj", source, heads, plain)

    turns, norm = rope.read(model, turned), model.weights.vector(f"{name}.kv_a_layernorm.weight", rank)
    if turns.long_frequencies is not None:
        raise config.unsupported("latent attention with the rope type 'longrope'", "a default or yarn rope")
    key_up, value_up = _expansions(model, name, heads, rank, plain, config.integer("v_head_dim"))
    scale = _sharpening(model) ** 2 * (plain + turned) ** -0.5
    latent = Latent(heads, norm, EPSILON, key_up, value_up, turns.frequencies, turns.gain, scale)
    scales = model.weights.cache_scales(name, "k")  # as in vLLM, the keys' serves the latent
    cache_scale = scales[0] if scales else None
    attended = model.emit(LatentAttention(Value(name, value_up.rows), query, compressed, latent, cache_scale))
    return model.linear(f"{name}.o_proj", attended, source.width, biased("o_proj"))


def _sharpening(model: Builder) -> float:
    """The part of YaRN's gain that applies to the whole head, and not only to the elements that turn."""
    scaling = Settings(rope.parameters(model.config), model.config.origin)
    strength = scaling.number("mscale_all_dim", 0, least=0)
    if scaling.text("rope_type", "default") == "default" or not strength:
        return 1
    return rope.yarn_gain(scaling.number("factor"), strength)


def _expansions(model: Builder, name: str, heads: int, rank: int, plain: int, value_size: int) -> tuple[Matrix, Matrix]:
    """`Latent.key_up` and `Latent.value_up`."""
    if model.weights.has(f"{name}.k_b_proj", False):
        keys = _unpacked(model.weights.matrix(f"{name}.k_b_proj", heads * rank, plain), f"{name}.key_up")
        values = model.weights.matrix(f"{name}.v_b_proj", heads * value_size, rank)
        return keys, _unpacked(values, f"{name}.value_up")
    both, bias = model.affine(f"{name}.kv_b_proj", heads * (plain + value_size), rank)
    if bias is not None:
        raise CompileError(f"The tensor {name}.kv_b_proj.bias is not supported. Use a model without it.")
    key_rows, value_rows = runs(plain, value_size, repeats=heads)
    keys = _unpacked(pick(both, f"{name}.keys", key_rows), f"{name}.keys")

    def read(start: int, stop: int) -> Block:
        first, last = start // rank, -(-stop // rank)
        by_head = keys.read(first * plain, last * plain).codes.reshape(last - first, plain, rank)
        rows = np.ascontiguousarray(by_head.swapaxes(1, 2)).reshape(-1, plain)
        return Block(FLOATS, rows[start - first * rank : stop - first * rank])

    key_up = Matrix(f"{name}.key_up", heads * rank, plain, FLOATS, read, parent=both)
    return key_up, _unpacked(pick(both, f"{name}.values", value_rows), f"{name}.value_up")


def _unpacked(matrix: Matrix, name: str) -> Matrix:
    """The same values in float32, with the columns in their natural order."""

    def read(start: int, stop: int) -> Block:
        values = matrix.read(start, stop).weights()
        return Block(FLOATS, values if matrix.order is None else values[:, np.argsort(matrix.order)])

    return Matrix(name, matrix.rows, matrix.columns, FLOATS, read, parent=matrix.parent or matrix)
