"""One target's program: its types, stages and lowering, and the building of its kernels. No matrix is read."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import PurePosixPath
from typing import NamedTuple

from qcompile import _dtypes, _fp8_cache, _targets
from qcompile._errors import CompileError
from qcompile._graph import Graph
from qcompile._progress import Progress
from qcompile._rescale import rescaled
from qcompile._split import stages_by_rank
from qcompile._stages import Listing, by_program
from qcompile._targets.draft import logits_of
from qcompile._targets.lowered import Lowered, Packed
from qcompile._threads import thread_pool
from qcompile._tune.tuner import Settings, Tuner
from qcompile_kernels.build import build, toolchain_version
from qcompile_kernels.encoding import Float
from qcompile_kernels.source import Binary, Source, ToolchainError
from qrun._artifact import FP8
from qrun._plan import DRAFT, DRAFT_NEXT, TEXT, VISION, Plan, ptx_file
from qrun._split import WHOLE, Split

Binaries = Mapping[Source, Binary]
_FILE_ORDER = (TEXT, VISION, DRAFT, DRAFT_NEXT)  # so that a runtime with no use for the draft can stop short of it


class Rank(NamedTuple):
    stages: Listing
    lowered: Lowered
    weights_file: str
    fp8: "Rank | None" = None  # the same with an E4M3 cache

    @property
    def variants(self) -> dict[str, "Rank"]:
        """By the end of their plans' names."""
        return {"": self} | ({FP8: self.fp8} if self.fp8 else {})

    @property
    def weights(self) -> list[tuple[str, Packed]]:
        """Of both. Nearly all come twice."""
        return [item for each in self.variants.values() for item in each.lowered.weights.items()]

    @property
    def listing(self) -> Listing:
        """What `lower` makes both from."""
        return (self.fp8 or self).stages

    def plan(self, binaries: Binaries | None = None) -> Plan:
        """Without binaries, it is good only for its sizes."""
        sources = self.lowered.sources
        return self.lowered.plan({source.file: binaries[source] if binaries else Binary(b"") for source in sources})


@dataclass(frozen=True)
class Program:
    target: str
    dtypes: _dtypes.Dtypes
    ranks: Sequence[Rank]
    tuner: Tuner
    long_rope: int
    ptx: bool = False
    split: Split = WHOLE

    @property
    def sources(self) -> list[Source]:
        variants = (each for rank in self.ranks for each in rank.variants.values())
        return list(dict.fromkeys(source for each in variants for source in each.lowered.sources))

    def kernel_files(self, binaries: Binaries) -> dict[str, str | bytes]:
        """By name. The sources are for inspection only."""
        files: dict[str, str | bytes] = {source.file: binaries[source].image for source in self.sources}
        for source in self.sources:
            if source.toolchain == "nvrtc":
                files |= {f"{PurePosixPath(source.file).stem}.cu": source.text, **dict(source.headers)}
                files |= {ptx_file(source.file): binaries[source].ptx} if self.ptx else {}
        return files


def prepare(
    graph: Graph,
    target: str,
    dtype: Float | None = None,
    peaks: _dtypes.Peaks | None = None,
    declared: Float | None = None,
    fp8: bool = False,
    tuning: Settings | None = None,
    ptx: bool = False,
    split: Split = WHOLE,
) -> Program:
    dtypes = _dtypes.resolve(graph, target, dtype, peaks, declared)
    if fp8:
        dtypes = _dtypes.with_fp8(dtypes, graph, target)
    dtypes = _dtypes.with_fp8_cache(dtypes, graph, peaks or {})
    stages = stages_by_rank(rescaled(graph, dtypes.scales), dtypes, split)
    return lower(Tuner(target, tuning or Settings()), dtypes, stages, graph.long_rope, ptx, split)


def lower(
    tuner: Tuner,
    dtypes: _dtypes.Dtypes,
    stages: Sequence[Listing],
    long_rope: int,
    ptx: bool = False,
    split: Split = WHOLE,
) -> Program:
    """`stages` has each rank's. If they have an FP8 cache, there is a plan with it and one without."""
    ptx = ptx and _targets.takes_ptx(tuner.target)
    tuner.forget()
    logits = logits_of(by_program(stages[split.sampler])[TEXT])
    assert logits

    def plan(rank: int, lowered: Lowered, binaries: Mapping[str, Binary]) -> Plan:
        built = any(binary.image for binary in binaries.values())  # a dry run needs no toolchain
        cuda = _targets.cuda_release(tuner.target) if built else 0
        own = lowered.plan(binaries)
        return own._replace(vocabulary=logits.width, rank=rank, long_rope=long_rope, cuda=cuda, ptx=ptx)

    def rank_of(rank: int, listing: Listing, lowered: Lowered) -> Rank:
        file = f"weights/{lowered.layout}{split.suffix(rank)}.safetensors"
        return Rank(listing, replace(lowered, plan=partial(plan, rank, lowered)), file)

    listings = [*(stages if any(map(_fp8_cache.is_in, stages)) else ()), *map(_fp8_cache.without, stages)]
    lowerings = _targets.lower_ranks(listings, tuner.target, tuner.choose)
    every = list(map(rank_of, cycle(range(len(stages))), listings, lowerings))
    in_fp8, plain = every[: -len(stages)], every[-len(stages) :]
    ranks = [rank._replace(fp8=in_fp8[index]) if in_fp8 else rank for index, rank in enumerate(plain)]
    return Program(tuner.target, dtypes, ranks, tuner, long_rope, ptx, split)


def tuned(program: Program, progress: Progress) -> Program:
    """With the kernels that were fastest here, if its settings ask for any to be timed."""
    if not program.tuner.measure(progress):
        return program
    stages = [rank.listing for rank in program.ranks]
    return lower(program.tuner, program.dtypes, stages, program.long_rope, program.ptx, program.split)


def weights_files(programs: Iterable[Program]) -> dict[str, dict[str, Packed]]:
    """The tensors of each file. Targets with one layout share a file for each rank."""
    found: dict[str, list[tuple[str, Packed]]] = {}
    for rank in (rank for program in programs for rank in program.ranks):
        found.setdefault(rank.weights_file, []).extend(rank.weights)
    # A name keeps the place that it has first.
    return {file: dict(sorted(own, key=lambda item: _FILE_ORDER.index(item[1].program))) for file, own in found.items()}


def toolchains(programs: Sequence[Program]) -> dict[str, str]:
    """The version of each one that the programs need."""
    names = sorted({source.toolchain for program in programs for source in program.sources})
    try:
        for program in programs:
            _targets.cuda_release(program.target)
        return {name: toolchain_version(name) for name in names}
    except ToolchainError as error:
        raise CompileError(str(error)) from error


def build_kernels(
    programs: Sequence[Program], progress: Progress, built: Binaries | None = None, stop: threading.Event | None = None
) -> Binaries:
    """Add to `built` the programs' sources that it lacks."""
    binaries = dict(built or {})
    batches = [[source for source in program.sources if source not in binaries] for program in programs]
    if not any(batches):
        return binaries
    with progress.step("kernels", sum(map(len, batches))) as advance:

        def done(cached: bool) -> None:
            advance(1)
            progress.kernels_cached.append(cached)
            if stop and stop.is_set():
                raise CancelledError

        for sources in batches:
            try:
                by_file = build(sources, done)
            except ToolchainError as error:
                raise CompileError(str(error)) from error
            binaries |= {source: by_file[source.file] for source in sources}
    return binaries


@contextmanager
def building_kernels(programs: Sequence[Program], progress: Progress) -> Iterator[Future[Binaries]]:
    """`build_kernels` in the background. Leaving early stops it after the sources in hand."""
    toolchains(programs)  # a missing one is reported now, not after the caller's own work
    stop = threading.Event()
    with thread_pool(1) as pool:
        try:
            yield pool.submit(build_kernels, programs, progress, stop=stop)
        finally:
            stop.set()
