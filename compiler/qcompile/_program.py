"""One target's program: its types, stages and lowering, and the building of its kernels. No matrix is read."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from qcompile import _dtypes, _targets
from qcompile._errors import CompileError
from qcompile._fuse import fuse
from qcompile._graph import Graph
from qcompile._progress import Progress
from qcompile._rescale import rescaled
from qcompile._stages import Stage
from qcompile._targets.lowered import Lowered, Packed
from qcompile._threads import thread_pool
from qcompile._tune.tuner import Settings, Tuner
from qcompile_kernels.build import build, toolchain_version
from qcompile_kernels.encoding import Float
from qcompile_kernels.source import Binary, Source, ToolchainError
from qrun._plan import Plan, ptx_file

Binaries = Mapping[Source, Binary]


@dataclass(frozen=True)
class Program:
    target: str
    dtypes: _dtypes.Dtypes
    stages: Sequence[Stage]
    lowered: Lowered
    tuner: Tuner
    long_rope: int
    ptx: bool = False

    def kernel_files(self, binaries: Binaries) -> dict[str, str | bytes]:
        """By name. The sources are for inspection only."""
        files: dict[str, str | bytes] = {source.file: binaries[source].image for source in self.lowered.sources}
        for source in self.lowered.sources:
            if source.toolchain == "nvrtc":
                files |= {f"{PurePosixPath(source.file).stem}.cu": source.text, **dict(source.headers)}
                files |= {ptx_file(source.file): binaries[source].ptx} if self.ptx else {}
        return files

    @property
    def weights_file(self) -> str:
        return f"weights/{self.lowered.layout}.safetensors"


def prepare(
    graph: Graph,
    target: str,
    dtype: Float | None = None,
    peaks: _dtypes.Peaks | None = None,
    declared: Float | None = None,
    fp8: bool = False,
    tuning: Settings | None = None,
    ptx: bool = False,
) -> Program:
    dtypes = _dtypes.resolve(graph, target, dtype, peaks, declared)
    if fp8:
        dtypes = _dtypes.with_fp8(dtypes, graph, target)
    return lower(
        Tuner(target, tuning or Settings()), dtypes, fuse(rescaled(graph, dtypes.scales), dtypes), graph.long_rope, ptx
    )


def lower(tuner: Tuner, dtypes: _dtypes.Dtypes, stages: Sequence[Stage], long_rope: int, ptx: bool = False) -> Program:
    ptx = ptx and _targets.takes_ptx(tuner.target)
    tuner.forget()
    lowered = _targets.lower(stages, tuner.target, tuner.choose)

    def plan(binaries: Mapping[str, Binary]) -> Plan:
        built = any(binary.image for binary in binaries.values())  # a dry run needs no toolchain
        cuda = _targets.cuda_release(tuner.target) if built else 0
        return lowered.plan(binaries)._replace(long_rope=long_rope, cuda=cuda, ptx=ptx)

    return Program(tuner.target, dtypes, stages, replace(lowered, plan=plan), tuner, long_rope, ptx)


def tuned(program: Program, progress: Progress) -> Program:
    """With the kernels that were fastest here, if its settings ask for any to be timed."""
    if not program.tuner.measure(progress):
        return program
    return lower(program.tuner, program.dtypes, program.stages, program.long_rope, program.ptx)


def weights_files(programs: Iterable[Program]) -> dict[str, dict[str, Packed]]:
    """The tensors of each file. Targets with one layout share a file."""
    files: dict[str, dict[str, Packed]] = {}
    for program in programs:
        files.setdefault(program.weights_file, {}).update(program.lowered.weights)
    return files


def toolchains(programs: Sequence[Program]) -> dict[str, str]:
    """The version of each one that the programs need."""
    names = sorted({source.toolchain for program in programs for source in program.lowered.sources})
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
    batches = [[source for source in program.lowered.sources if source not in binaries] for program in programs]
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
