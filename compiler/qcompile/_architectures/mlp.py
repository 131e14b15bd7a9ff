"""Gated feed-forward blocks: one MLP, or a mixture of experts."""

from qcompile._architectures.builder import COLUMNS, ROWS, Builder, part, runs
from qcompile._errors import CompileError
from qcompile._graph import Expert, Experts, Gate, Routing, Value
from qcompile_kernels.activation import Activation

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
}


def activation_of(model: Builder, key: str = "hidden_act") -> Activation:
    if (name := model.config.text(key, "silu")) not in ACTIVATIONS:
        raise model.config.unsupported(f"the activation {name[:60]!r} ({key})", "silu or gelu_pytorch_tanh")
    return ACTIVATIONS[name]


def mlp(
    model: Builder,
    layer: int,
    source: Value,
    *,
    module: str = "mlp",
    width: int | None = None,
    activation: Activation | None = None,
    fused: bool = False,
) -> Value:
    """`fused` allows one gate_up_proj."""
    name, activation = f"model.layers.{layer}.{module}", activation or activation_of(model)
    width = width or model.size("intermediate_size", (f"{name}.up_proj", ROWS), (f"{name}.down_proj", COLUMNS))
    bias = "mlp_bias" in model.defaults and model.biased("mlp_bias", f"{name}.up_proj")
    halves = dict(zip((f"{name}.gate_proj", f"{name}.up_proj"), runs(width, width), strict=True))
    if fused and model.weights.has(f"{name}.gate_up_proj", True):
        gate, up = model.linears(f"{name}.gate_up_proj", source, halves, bias)
    else:
        gate, up = (model.linear(half, source, width, bias) for half in halves)
    gated = model.emit(Gate(Value(name, width), gate, up, activation))
    return model.linear(f"{name}.down_proj", gated, source.width, bias)


def router(model: Builder, layer: int, source: Value, *count_keys: str, bias: bool = False) -> Value:
    """A logit for each expert. Configs have several names for their count, of which the first has the default."""
    name = f"model.layers.{layer}.mlp.gate"
    key = next((key for key in count_keys if key in model.stated), count_keys[0])
    return model.linear(name, source, model.size(key, (name, ROWS)), bias)


def experts(
    model: Builder,
    layer: int,
    source: Value,
    logits: Value,
    routing: Routing,
    *,
    width_key: str,
    activation: Activation | None = None,
    bias: bool = False,
    alternating: bool = False,
    shared: Value | None = None,
    shared_gate: Value | None = None,
) -> Value:
    """An expert's gate_up_proj, if it has one, holds all the gate's rows first unless they are `alternating`."""
    name, hidden = f"model.layers.{layer}.mlp", source.width
    _check(model, routing, logits.width)
    width = model.size(width_key, (f"{name}.experts.0.up_proj", ROWS), (f"{name}.experts.0.down_proj", COLUMNS))
    halves = (range(0, 2 * width, 2), range(1, 2 * width, 2)) if alternating else runs(width, width)

    def expert(module: str) -> Expert:
        names = f"{module}.gate_proj", f"{module}.up_proj"
        if model.weights.has(f"{module}.gate_up_proj", False):
            both = model.affine(f"{module}.gate_up_proj", 2 * width, hidden, bias)
            gate, up = (part(both, half, rows) for half, rows in zip(names, halves, strict=True))
        else:
            gate, up = (model.affine(half, width, hidden, bias) for half in names)
        return Expert(gate, up, model.affine(f"{module}.down_proj", hidden, width, bias))

    members = tuple(expert(f"{name}.experts.{index}") for index in range(logits.width))
    activation = activation or activation_of(model)
    return model.emit(Experts(Value(name, hidden), source, logits, routing, members, activation, shared, shared_gate))


def _check(model: Builder, routing: Routing, count: int) -> None:
    origin, (members, left_over) = model.config.origin, divmod(count, routing.groups)
    if left_over or members < routing.group_best or routing.kept_groups > routing.groups:
        raise CompileError(
            f"{origin}: {count} experts do not make {routing.groups} equal groups (n_group) of at least "
            f"{routing.group_best}, from which to keep {routing.kept_groups} (topk_group). Correct those keys."
        )
    if routing.chosen > members * routing.kept_groups:
        raise CompileError(
            f"{origin}: num_experts_per_tok is {routing.chosen}, but there are only "
            f"{members * routing.kept_groups} experts to choose from. Correct it."
        )
