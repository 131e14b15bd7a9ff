"""Choose an existing artifact's kernels again. Its weights and its self-test stay as they are."""

from pathlib import Path
from typing import Any

from qcompile import _program, _report, _stages_file, _staging, _writer
from qcompile._dtypes import Dtypes
from qcompile._errors import CompileError
from qcompile._program import Program
from qcompile._progress import Progress
from qcompile._tune.tuner import Settings, Tuner
from qrun import RunError, load
from qrun._artifact import FP8, REPORT, WEIGHT_ALIGNMENT, Artifact
from qrun._ranks import placement
from qrun._variants import Variant
from qrun._version import VERSION


def retune(path: Path, output: Path, settings: Settings, progress: Progress) -> _writer.Compiled:
    """Publish the result at `output`, which may be `path`."""
    try:
        artifact = Artifact(path)
        _staging.check_output(output)
        with _staging.unwinding_on_sigterm():
            programs = [_program.tuned(_restore(artifact, each, settings), progress) for each in artifact.targets]
            with _staging.staged(output) as folder:
                report, sha256 = _write(folder, artifact, programs, _program.build_kernels(programs, progress))
                for present in filter(None, (program.tuner.present for program in programs)):
                    if device := _device_for(artifact, present.device):
                        load(folder.path, device, max_num_seqs=1).close()  # runs the self-test
    except RunError as error:
        raise CompileError(str(error)) from None
    progress.weights_reused = dict.fromkeys(_program.weights_files(programs), True)
    return _writer.Compiled(output, report, sha256)


def _device_for(artifact: Artifact, present: str) -> str | None:
    """One card can tune a split artifact, but it takes a card for each rank to run it."""
    if artifact.split.ranks == 1 or present == "cpu":
        return present
    try:
        return ",".join(placement.choose(artifact, "cuda")[1])
    except RunError:
        return None


def _restore(artifact: Artifact, target: str, settings: Settings) -> Program:
    refusal = CompileError(
        f"{artifact.path} was written by another version of qcompile, and this one cannot tune it. "
        "It still runs as it is. To tune it, compile its model again."
    )
    split = artifact.split
    try:
        files = (_stages_file.stages_file(target, split.suffix(rank)) for rank in range(split.ranks))
        stages = [_stages_file.from_bytes(artifact.read(file)) for file in files]
    except (FileNotFoundError, LookupError, TypeError):
        raise refusal from None
    plan = artifact.plan(target)
    program = _program.lower(Tuner(target, settings), Dtypes({}, "f16", ()), stages, plan.long_rope, plan.ptx, split)
    for index, rank in enumerate(program.ranks):
        images = (artifact.image(target, index, Variant(fp8=end == FP8, draft=True)) for end in rank.variants)
        tensors = {name: span for image in images for name, span in image.tensors.items()}
        for name, packed in rank.weights:
            start, stop = tensors.get(name, (0, 0))
            if not 0 <= stop - start - packed.size < WEIGHT_ALIGNMENT:
                raise refusal
    return program


def _write(
    folder: _staging.Folder, artifact: Artifact, programs: list[Program], binaries: _program.Binaries
) -> tuple[dict[str, Any], str]:
    report = artifact.report()
    report["warnings"] = [warning for warning in report["warnings"] if ": Tuning " not in warning]
    for program in programs:
        _writer.write_program(folder, program, binaries)
        facts = _report.target(program)
        report["targets"][program.target] |= {key: value for key, value in facts.items() if key != "dtypes"}
        report["warnings"] += _report.tuning_warnings(program)
    folder.write_json(REPORT, report)
    _writer.write_bundle(folder, artifact.name, programs)  # the new plans need the runtime that goes with them
    for name, entry in artifact.manifest["files"].items():
        kept = name not in folder.files and not name.startswith(("targets/", "runtime/"))
        if kept and not folder.adopt(name, artifact.path, entry):
            raise CompileError(
                f"Cannot carry over {artifact.path / name}: it is damaged, or there is no room for a copy. "
                f"Run `qrun {artifact.path} --check`, and check the free space."
            )
    toolchain = {"qcompile": VERSION} | _program.toolchains(programs)
    return report, folder.write_manifest(artifact.manifest | {"toolchain": toolchain})
