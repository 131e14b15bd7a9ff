"""The parts of an artifact's plans that are chosen at run time."""

from collections.abc import Iterator
from typing import NamedTuple

from qrun._plan import DRAFT, DRAFT_NEXT, Argument, Plan


class Variant(NamedTuple):
    fp8: bool = False  # the cache's type
    draft: bool = False  # whether the multi-token head is loaded


PLAIN = Variant()


def arguments(plan: Plan) -> Iterator[Argument]:
    return (argument for program in plan.programs.values() for launch in program for argument in launch.arguments)


def without_draft(plan: Plan) -> Plan:
    """Less the head's programs, its layer of the cache, and the kernels and buffers that only it uses."""
    if DRAFT not in plan.programs:
        return plan
    rest = plan._replace(programs={n: each for n, each in plan.programs.items() if n not in (DRAFT, DRAFT_NEXT)})
    own = _names(plan) - _names(rest)
    kv = plan.caches["kv"]
    return rest._replace(
        kernels={name: each for name, each in plan.kernels.items() if ("kernel", name.partition("@")[0]) not in own},
        buffers={name: each for name, each in plan.buffers.items() if ("buffer", name) not in own or name == "sampled"},
        caches=plan.caches | {"kv": kv._replace(page_bytes=kv.page_bytes[: -1 if _caches(plan) else None])},
    )


def _names(plan: Plan) -> set[tuple[str, str]]:
    kernels = {("kernel", launch.kernel) for program in plan.programs.values() for launch in program}
    return kernels | {("buffer", name) for kind, name, _ in arguments(plan) if kind in ("buffer", "tensor_map")}


def _caches(plan: Plan) -> bool:
    """Whether this rank has the head's attention."""
    return any(argument.kind == "cache" for launch in plan.programs[DRAFT] for argument in launch.arguments)
