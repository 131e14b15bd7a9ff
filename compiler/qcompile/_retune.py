"""Choose an existing artifact's kernels again. Its weights and its self-test stay as they are."""

import os
import shutil
from pathlib import Path
from typing import Any

from qcompile import _program, _report, _stages_file, _staging, _writer
from qcompile._dtypes import Dtypes
from qcompile._errors import CompileError
from qcompile._program import Program
from qcompile._progress import Progress
from qcompile._tune.tuner import Settings, Tuner
from qcompile._version import version
from qrun import RunError, load
from qrun._artifact import MANIFEST, REPORT, WEIGHT_ALIGNMENT, Artifact


def retune(path: Path, output: Path, settings: Settings, progress: Progress) -> dict[str, Any]:
    """Publish the result at `output`, which may be `path`, and return its report."""
    try:
        artifact = Artifact(path)
        _staging.check_output(output)
        with _staging.unwinding_on_sigterm():
            programs = [_program.tuned(_restore(artifact, each, settings), progress) for each in artifact.targets]
            with _staging.staged(output) as folder:
                report = _write(folder, artifact, programs, _program.build_kernels(programs, progress))
                for present in filter(None, (program.tuner.present for program in programs)):
                    load(folder.path, present.device, max_num_seqs=1).close()  # runs the self-test
    except RunError as error:
        raise CompileError(str(error)) from None
    return report


def _restore(artifact: Artifact, target: str, settings: Settings) -> Program:
    refusal = CompileError(
        f"{artifact.path} was written by another version of qcompile, and this one cannot tune it. "
        "It still runs as it is. To tune it, compile its model again."
    )
    image = artifact.image(target)
    try:
        stages = _stages_file.from_bytes(artifact.read(_stages_file.stages_file(target)))
    except (FileNotFoundError, LookupError, TypeError):
        raise refusal from None
    program = _program.lower(
        Tuner(target, settings), Dtypes({}, "f16", ()), stages, image.plan.long_rope, image.plan.ptx
    )
    for name, packed in program.lowered.weights.items():
        start, stop = image.tensors.get(name, (0, 0))
        if not 0 <= stop - start - packed.size < WEIGHT_ALIGNMENT:
            raise refusal
    return program


def _write(
    folder: _staging.Folder, artifact: Artifact, programs: list[Program], binaries: _program.Binaries
) -> dict[str, Any]:
    report = artifact.report()
    report["warnings"] = [warning for warning in report["warnings"] if ": Tuning " not in warning]
    for program in programs:
        facts = _report.target(program, _writer.write_program(folder, program, binaries))
        report["targets"][program.target] |= {key: value for key, value in facts.items() if key != "dtypes"}
        report["warnings"] += _report.tuning_warnings(program)
    folder.write_json(REPORT, report)
    for name, entry in artifact.manifest["files"].items():
        if name not in folder.files and not name.startswith("targets/"):
            _share(artifact.path / name, folder.path / name)
            folder.files[name] = entry
    changed = {"toolchain": {"qcompile": version()} | _program.toolchains(programs)}
    folder.write_json(MANIFEST, artifact.manifest | changed | {"files": dict(sorted(folder.files.items()))})
    return report


def _share(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
