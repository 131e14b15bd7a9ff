"""Choose the type of every edge and of the cache, and say why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from qcompile import _fp8_cache, _rescale
from qcompile._errors import CompileError
from qcompile._graph import (
    Activate,
    Attention,
    DeltaNet,
    Embed,
    Experts,
    Gate,
    Graph,
    Join,
    LatentAttention,
    Linear,
    Operation,
    PatchAttention,
    Pixels,
    Value,
    matrices_of,
)
from qcompile._matrix import Matrix
from qcompile._rescale import F16_MAX, F16_SMALLEST_PEAK, HEADROOM, Scales
from qcompile._rescale import Peaks as Peaks
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.cuda.projection import FP8_TOKENS, takes_fp8
from qcompile_kernels.encoding import Float, Scale
from qrun._artifact import FP8
from qrun._plan import DRAFT, DRAFT_NEXT, TEXT, VISION

_SPELLINGS: dict[str, Float | None] = {"auto": None, "bf16": "bf16", "bfloat16": "bf16"}
_SPELLINGS |= dict.fromkeys(("fp16", "f16", "float16", "half"), "f16")
_ROLES: dict[type, str] = {
    Attention: "attention output",
    LatentAttention: "attention output",
    DeltaNet: "recurrent output",
    Gate: "gated activations",
    PatchAttention: "attention",
    Activate: "activations",
    Pixels: "pixels",
}


class Choice(NamedTuple):
    what: str
    dtype: Scale
    reason: str
    repaired: bool = False  # it is not the type that --dtype asked for


class Rounding(NamedTuple):
    """Where a target loses precision: the coarsest form of a projection's input, and of what attention reads."""

    inputs: Literal["int8"] | Float
    cache: Float
    fp8: bool = False
    fp8_cache: bool = False  # whether keys and values are E4M3


@dataclass(frozen=True)
class Dtypes:
    edges: Mapping[Value, Float]  # those that are not f32
    cache: Float
    choices: Sequence[Choice]
    fp8: bool = False  # whether some projections round their inputs to E4M3
    scales: Scales = field(default_factory=dict)
    cache_scales: _fp8_cache.CacheScales = field(default_factory=dict)  # if set, stages are those of the FP8 plan
    others: Mapping[str, "Dtypes"] = field(default_factory=dict)  # the edges and caches of the programs after TEXT

    def of(self, program: str) -> "Dtypes":
        own = self.others.get(program, self)
        return replace(self, edges=own.edges, cache=own.cache, fp8=self.fp8 and program != VISION, others={})

    def renamed(self, values: Mapping[Value, Value]) -> "Dtypes":
        """For a graph that has these values in place of its own."""
        return replace(
            self,
            edges={values[value]: dtype for value, dtype in self.edges.items()},
            cache_scales={values[value]: scales for value, scales in self.cache_scales.items()},
            others={program: own.renamed(values) for program, own in self.others.items()},
        )

    @property
    def roundings(self) -> dict[str, Rounding]:
        """Of each plan's text, by the end of its name."""
        return {"": self.rounding} | ({FP8: self.rounding._replace(fp8_cache=True)} if self.cache_scales else {})

    @property
    def rounding(self) -> Rounding:
        if not self.edges:
            return Rounding("int8", self.cache)
        return Rounding("bf16" if "bf16" in self.edges.values() else "f16", self.cache, self.fp8)


def parse(requested: str) -> Float | None:
    if requested not in _SPELLINGS:
        raise CompileError(f"Unknown dtype {requested!r}. Use auto, bf16 or fp16.")
    return _SPELLINGS[requested]


def resolve(
    graph: Graph, target: str, requested: Float | None = None, peaks: Peaks | None = None, declared: Float | None = None
) -> Dtypes:
    """Without `peaks` this works on shapes alone, and takes every number to fit.

    `declared` is the config's type. It decides nothing, since tensors often differ from it, but the reasons mention it.
    """
    chooser = _Chooser(graph.operations, target, requested, peaks or {}, declared)
    text = _text(graph.operations, chooser)
    choices, scales, others = list(text.choices), dict(chooser.scales), {}
    if graph.tower:
        chooser = _Chooser(graph.tower.operations, target, requested, peaks or {}, declared)
        others[VISION] = _tower(graph.tower.operations, chooser)
        choices += others[VISION].choices
        scales |= chooser.scales
    if graph.draft:
        others[DRAFT] = others[DRAFT_NEXT] = _draft(graph.draft, target, text.cache)
        choices += others[DRAFT].choices
    return replace(text, choices=choices, scales=scales, others=others)


class _Chooser:
    def __init__(
        self,
        operations: Sequence[Operation],
        target: str,
        requested: Float | None,
        peaks: Peaks,
        declared: Float | None,
    ) -> None:
        self.operations, self.target = operations, target
        self.requested, self.peaks, self.declared = requested, peaks, declared
        self.narrow = target != "cpu" and not CHIPS[target].has_bf16
        self.scales = _rescale.choose(operations, peaks, target) if self.narrow else {}

    def choose(self, stored: str | None, tensors: Sequence[Value | Matrix], wide: Float) -> tuple[Float, str, bool]:
        if self.narrow:
            reason = f"{self.target} has no bf16{_rescale.explain(tensors, self.scales, self.peaks)}"
            return "f16", reason, self.requested == "bf16"
        return _choose(self.requested, stored, tensors, self.peaks, wide)

    def inputs(self, program: str) -> tuple[dict[Value, Float], list[Choice]]:
        """Of a GPU's projections. A tower's attention holds its operands in the type of its result."""
        attentions = (each for each in self.operations if isinstance(each, PatchAttention))
        operands = {each.output: (each.query, each.key, each.value) for each in attentions}
        edges: dict[Value, Float] = {}
        choices = []
        for (role, stored), sources in _projections(self.operations, program).items():
            matrices = [matrix for readers in sources.values() for matrix in readers]
            # Weights are converted to their input's type, so they must fit it too.
            weights = [matrix for matrix in matrices if matrix.encoding.values != "f16"]
            held = [value for source in sources for value in (source, *operands.get(source, ()))]
            dtype, reason, repaired = self.choose(stored, [*held, *weights], "bf16")
            edges |= dict.fromkeys(sources, dtype)
            reason += _consequences(dtype, matrices, self.declared)
            choices.append(Choice(f"{role} ({stored} weights)", dtype, reason, repaired))
        return edges, choices


def _text(operations: Sequence[Operation], chooser: _Chooser) -> Dtypes:
    choices = [Choice("residual stream, accumulators, softmax and logits", "f32", "sums are always kept in f32")]
    choices += _stored_types(operations, chooser.declared)
    edges: dict[Value, Float] = {}
    attentions = [operation for operation in operations if isinstance(operation, Attention)]
    cached = [value for attention in attentions for value in (attention.key, attention.value)]
    latents = [operation.inner for operation in operations if isinstance(operation, LatentAttention)]
    cached += latents
    if any(isinstance(operation, DeltaNet) for operation in operations):
        choices.append(Choice("recurrent state", "f32", "it sums over the whole sequence"))
    if chooser.target == "cpu":
        reason = "the cpu target computes in f32 or from int8 blocks"
        reason += ", whatever --dtype says" if chooser.requested else ""
        choices.append(Choice("projection inputs", "f32", reason))
    else:
        cached += [attention.query for attention in attentions]
        edges, of_inputs = chooser.inputs(TEXT)
        choices += of_inputs
    cache, reason, repaired = chooser.choose(None, cached, "f32" if chooser.target == "cpu" else "bf16")
    choices.append(Choice("latent cache" if latents else "key and value cache", cache, reason, repaired))
    if latents:
        reason = "unpacked to 16 bits, because the absorbed form multiplies along the axis that has no groups"
        choices.append(Choice("kv_b_proj", absorbed_type(cache), reason))
    return Dtypes(edges, cache, choices)


def _tower(operations: Sequence[Operation], chooser: _Chooser) -> Dtypes:
    """It has no cache, so that type is the coarsest that its attention holds."""
    if chooser.target == "cpu":
        return Dtypes({}, "f32", ())
    edges, choices = chooser.inputs(VISION)
    attended = {edges[each.output] for each in operations if isinstance(each, PatchAttention)}
    named = [choice._replace(what=f"tower's {choice.what}") for choice in choices]
    return Dtypes(edges, "bf16" if "bf16" in attended else "f16", named)


def _draft(operations: Sequence[Operation], target: str, cache: Float) -> Dtypes:
    """No reference gives its ranges. A draft that overflows is only rejected, and its cache is in the text's group."""
    if target == "cpu":
        return Dtypes({}, cache, ())
    dtype: Float = "bf16" if CHIPS[target].has_bf16 else "f16"
    reason = "its ranges are not measured" if dtype == "bf16" else f"{target} has no bf16"
    sources = [source for group in _projections(operations, DRAFT).values() for source in group]
    halves = [half for each in operations if isinstance(each, Join) for half in (each.first, each.second)]
    return Dtypes(dict.fromkeys([*sources, *halves], dtype), cache, [Choice("draft's inputs", dtype, reason)])


def with_fp8_cache(dtypes: Dtypes, graph: Graph, peaks: Peaks) -> Dtypes:
    if not (cache_scales := _fp8_cache.choose(graph, peaks, dtypes.scales)):
        return dtypes
    choice = Choice("cache under qrun --kv-cache-dtype fp8", "e4m3", _fp8_cache.explain(graph, peaks))
    return replace(dtypes, choices=[*dtypes.choices, choice], cache_scales=cache_scales)


def fp8_inputs(graph: Graph, target: str) -> int:
    """How many projections --activations fp8 applies to. The head and the experts keep their types."""
    weights = (operation.weight for operation in graph.operations[:-1] if isinstance(operation, Linear))
    return sum(takes_fp8(weight.encoding) for weight in weights) if target == "sm90" else 0


def with_fp8(dtypes: Dtypes, graph: Graph, target: str) -> Dtypes:
    if not (count := fp8_inputs(graph, target)):
        return dtypes
    reason = f"asked for by --activations, in steps of {FP8_TOKENS} tokens or more, with a scale for each token"
    choice = Choice(f"inputs of {count} projections", "e4m3", reason)
    return replace(dtypes, choices=[*dtypes.choices, choice], fp8=True)


def absorbed_type(cache: Float) -> Float:
    """Of latent attention's two matrices."""
    return "f16" if cache == "f16" else "bf16"


def _stored_types(operations: Sequence[Operation], declared: Float | None) -> list[Choice]:
    """Nothing is converted while it is packed. This says so for the types that a config is often wrong about."""
    tables = [operation.table for operation in operations if isinstance(operation, Embed)]
    weights = [matrix for op in operations if not isinstance(op, Embed) for matrix in matrices_of(op)]

    def kept(dtype: Scale) -> str:
        differs = declared and dtype in ("f16", "bf16") and dtype != declared
        return "kept as stored" + (f", although the config declares {declared}" if differs else "")

    scales = dict.fromkeys(matrix.encoding.scale for matrix in (*tables, *weights) if matrix.encoding.quantized)
    choices = [Choice(f"{dtype} scales", dtype, f"{kept(dtype)}; they suit inputs of any type") for dtype in scales]
    for table in tables:
        if dtype := table.encoding.dense_type:
            what = "embedding, tied to the head" if table in weights else "embedding"
            choices.append(Choice(what, dtype, f"{kept(dtype)}; its rows are widened to f32"))
    return choices


def _consequences(dtype: Float, matrices: Sequence[Matrix], declared: Float | None) -> str:
    others = sorted({matrix.encoding.dense_type or dtype for matrix in matrices} - {dtype})
    rounded = f"; the {' and '.join(others)} weights are converted to {dtype} in registers" if others else ""
    return rounded + (f"; the config declares {declared}" if declared not in (None, dtype) else "")


def _projections(operations: Sequence[Operation], program: str) -> dict[tuple[str, str], dict[Value, list[Matrix]]]:
    """Grouped by what they read. All layers take their group's type, since each variant costs a set of kernels."""
    readers: dict[Value, list[Matrix]] = defaultdict(list)
    roles: dict[Value, str] = {}
    for operation in operations:
        roles[operation.output] = _ROLES.get(type(operation), "normed activations")
        if isinstance(operation, Linear):
            readers[operation.source].append(operation.weight)
            if operation is operations[-1] and program != VISION:
                roles[operation.source] = "head input"
        elif isinstance(operation, Experts):
            roles[operation.inner] = "experts' gated activations"
            for gate, up, down in operation.experts:
                readers[operation.source] += gate.weight, up.weight
                readers[operation.inner].append(down.weight)
    groups: dict[tuple[str, str], dict[Value, list[Matrix]]] = defaultdict(dict)
    for value, role in roles.items():
        if weights := readers.get(value):
            kinds = {weight.encoding.values for weight in weights}
            stored = next((kind for kind in ("bf16", "f16", "f32") if kind in kinds), "quantized")
            groups[role, stored][value] = weights
    return groups


def _choose(
    requested: Float | None, stored: str | None, tensors: Iterable[Value | Matrix], peaks: Peaks, wide: Float
) -> tuple[Float, str, bool]:
    """A type, the reason for it, and whether it overrules `requested`."""
    if requested == "bf16":
        return "bf16", "asked for by --dtype", False
    if requested is None and stored == "bf16":
        return "bf16", "bf16 weights are used as they are", False
    measured = {tensor: peaks[tensor] for tensor in tensors if tensor in peaks}
    if obstacle := _obstacle_to_f16(measured):
        return wide, obstacle, requested is not None
    reason = "the weights are f16" if stored == "f16" else "f16 has three more bits than bf16"
    reason = "asked for by --dtype" if requested else reason
    if activations := [peak for tensor, peak in measured.items() if isinstance(tensor, Value)]:
        reason += f", and the reference's peak of {max(activations):.4g} leaves {HEADROOM}x headroom"
    return "f16", reason, False


def _obstacle_to_f16(peaks: Peaks) -> str | None:
    for tensor, peak in sorted(peaks.items(), key=lambda item: -item[1]):
        if isinstance(tensor, Matrix) and peak > F16_MAX:
            return f"the weights of {tensor.name} reach {peak:.4g}, beyond f16"
        if isinstance(tensor, Value) and peak * HEADROOM > F16_MAX:
            return f"{tensor.name} reaches {peak:.4g}, which leaves f16 less than {HEADROOM}x headroom"
        if 0 < peak < F16_SMALLEST_PEAK:
            return f"{tensor.name} never exceeds {peak:.4g}, too small for f16 to keep its digits"
    return None
