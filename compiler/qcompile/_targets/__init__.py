"""The names of targets, and the way to each one's lowering."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from qcompile._errors import CompileError
from qcompile._matrix import Matrix
from qcompile._stages import Listing
from qcompile._targets.draft import Choose
from qcompile._targets.lowered import Lowered
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.toolchains import nvrtc
from qcompile_kernels.tuning import Card

SUPPORTED = ("cpu", *CHIPS)
_CARDS = {
    "sm70": ("volta", "v100"),
    "sm75": ("turing", "t4", "rtx2060", "rtx2070", "rtx2080"),
    "sm80": ("a100", "a800", "a30"),
    "sm86": ("a10", "a10g", "a40", "a6000", "rtxa5000", "rtxa6000", "rtx3060", "rtx3070", "rtx3080", "rtx3090"),
    "sm89": ("ada", "l4", "l40", "l40s", "rtx6000ada", "rtx4060", "rtx4070", "rtx4080", "rtx4090"),
    "sm90": ("hopper", "h100", "h200", "h800", "h20", "gh200"),
    "sm100": ("b100", "b200", "gb200"),
    "sm103": ("b300", "gb300"),
    "sm120": ("rtx5060", "rtx5070", "rtx5080", "rtx5090", "rtxpro6000"),
    "sm121": ("gb10", "dgxspark"),
}
_BY_CARD = {card: target for target, cards in _CARDS.items() for card in cards}


class Present(NamedTuple):
    device: str
    card: Card


def parse(requested: str | Sequence[str] | None) -> tuple[str, ...]:
    """Canonical names, each once, from a comma list or a sequence of names and aliases."""
    if requested is None:
        return (default(),)
    names = (requested if isinstance(requested, str) else ",".join(requested)).split(",")
    chosen = {_canonical(name) for name in names}
    return tuple(target for target in SUPPORTED if target in chosen)


def takes_ptx(target: str) -> bool:
    """Hopper's own instructions are on no newer card."""
    return target not in ("cpu", "sm90")


def for_ptx(targets: tuple[str, ...]) -> tuple[tuple[str, ...], list[str]]:
    """The targets that let every newer card run a bundle, and notes on that."""
    if targets == ("cpu",):
        return targets, ["--ptx has no effect on cpu."]
    if "sm90" not in targets or any(takes_ptx(each) and int(each[2:]) <= 100 for each in targets):
        return targets, []
    return parse([*targets, "sm89"]), ["--ptx adds the target sm89, because no newer card has sm90's instructions."]


def default() -> str:
    from qrun._devices import cuda_driver

    present = (f"sm{capability}" for capability in cuda_driver.capabilities())
    return next((target for target in present if target in SUPPORTED), "cpu")


def lower(stages: Listing, target: str, choose: Choose | None = None) -> Lowered:
    if target == "cpu":
        from qcompile._targets import cpu

        return cpu.lower(stages, choose=choose)
    from qcompile._targets import cuda

    return cuda.lower(stages, target=target, choose=choose)


def lower_ranks(ranks: Sequence[Listing], target: str, choose: Choose) -> list[Lowered]:
    if target == "cpu":
        from qcompile._targets import cpu

        return cpu.lower_ranks(ranks, choose=choose)
    return [lower(stages, target, choose) for stages in ranks]


def toolchain(target: str) -> str:
    """The one that builds its tunable kernels."""
    return "zig" if target == "cpu" else "nvrtc"


def cuda_release(target: str) -> int:
    """The one that will build its kernels, or 0 for the cpu. Raises ToolchainError if it cannot."""
    if target == "cpu":
        return 0
    nvrtc.require(CHIPS[target])
    return nvrtc.release()


def usual_card(target: str) -> Card:
    from qcompile._targets import cpu
    from qcompile._targets.cuda import program

    return cpu.usual_card() if target == "cpu" else program.usual_card(target)


def card_present(target: str) -> Present | None:
    if target == "cpu":
        return Present("cpu", usual_card(target))
    from qrun._devices import cuda_driver

    for index, capability in enumerate(cuda_driver.capabilities()):
        if target == f"sm{capability}":
            return Present(f"cuda:{index}", Card(target, cuda_driver.processors(index)))
    return None


def packed_size(matrix: Matrix, target: str) -> int:
    return _sizer(matrix, target)(matrix.rows, matrix.columns)


def padded_shape(matrix: Matrix, target: str) -> tuple[int, int]:
    """The largest matrix that would take the same bytes."""
    size, limit = _sizer(matrix, target), packed_size(matrix, target)
    rows = bisect_right(range(1, matrix.rows + 1024), limit, key=lambda rows: size(rows, matrix.columns))
    return rows, bisect_right(range(1, matrix.columns + 1024), limit, key=lambda columns: size(matrix.rows, columns))


def _sizer(matrix: Matrix, target: str) -> Callable[[int, int], int]:
    from qcompile_kernels.cpu import layout as cpu
    from qcompile_kernels.cuda import layout as cuda

    return (cpu.Layout if target == "cpu" else cuda.Layout)(matrix.encoding).size


def _canonical(name: str) -> str:
    plain = re.sub(r"[\s_.-]", "", name.lower())
    capability = re.fullmatch(r"(?:sm)?(\d+)[af]?", plain)
    card = re.sub(r"^(nvidia)?(geforce|tesla)?|(ti|super)+$", "", plain)
    target = f"sm{capability[1]}" if capability else _BY_CARD.get(card, plain)
    if target in SUPPORTED:
        return target
    raise CompileError(
        f"Unknown target {name.strip()!r}. Use cpu, a card such as h100 or rtx4090, or one of {', '.join(CHIPS)}."
    )
