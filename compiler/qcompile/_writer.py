"""Lay out an artifact. The same input gives the same bytes: no file holds a time or an absolute path."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcompile import _bundle, _report, _reuse, _stages_file, _weights_file
from qcompile._checkpoint import Checkpoint
from qcompile._dtypes import Rounding
from qcompile._program import Binaries, Program, toolchains, weights_files
from qcompile._progress import Advance, Progress
from qcompile._staging import Folder, staged
from qcompile._tune import records
from qrun._artifact import (
    FORMAT,
    REPORT,
    SELF_TEST,
    TEXT_SETTINGS,
    TOKENIZER,
    VISION_SETTINGS,
    VISION_TEST,
    kernel_file,
    plan_file,
)
from qrun._plan import VISION
from qrun._self_test import Answers, Route, Rule
from qrun._version import VERSION

if TYPE_CHECKING:
    from qcompile._reference import Reference, TowerReference

_SMALL_FILES = 64 << 20  # room for the kernels, plans, tokenizer and runtime


@dataclass(frozen=True)
class Compiled:
    path: Path
    report: dict[str, Any]
    sha256: str  # the manifest's


def space_needed(programs: Sequence[Program]) -> int:
    return _weights_size(programs) + _SMALL_FILES


def write(
    output: Path,
    checkpoint: Checkpoint,
    reference: "Reference",
    seen: "TowerReference | None",
    programs: Sequence[Program],
    binaries: Binaries,
    progress: Progress,
) -> Compiled:
    """Publish the artifact at `output`."""
    roundings = {each.target + end: rounding for each in programs for end, rounding in each.dtypes.roundings.items()}
    rounded = {name: reference.rounded[rounding] for name, rounding in roundings.items()}
    answers = Answers.record(reference.tokens, reference.logits, rounded, _routes(reference, roundings))
    with progress.step("weights", _weights_size(programs)) as advance, staged(output) as folder:
        for program in programs:
            write_program(folder, program, binaries)
        report = _report.report(checkpoint, reference, answers, programs)
        if seen and (tower := checkpoint.graph.tower):
            rounded = {program.target: seen.rounded[program.dtypes.of(VISION).rounding] for program in programs}
            folder.write(VISION_TEST, Answers.record((), seen.embeddings, rounded).to_bytes())
            folder.write_json(VISION_SETTINGS, asdict(tower.settings))
        folder.write_json(REPORT, report)
        folder.write(SELF_TEST, answers.to_bytes())
        folder.write(TOKENIZER, checkpoint.tokenizer)
        folder.write_json(TEXT_SETTINGS, asdict(checkpoint.text))
        write_bundle(folder, checkpoint.name, programs)
        recipes = _reuse.recipes(checkpoint, programs)
        progress.weights_reused = _write_weights(folder, programs, recipes, output, advance)
        _reuse.require_unchanged(checkpoint)
        manifest = {
            "format": FORMAT,
            "name": checkpoint.name,
            "context": checkpoint.graph.context,
            "source": checkpoint.source,
            "toolchain": {"qcompile": VERSION} | toolchains(programs),
            "targets": {program.target: _listed_weights(program, recipes) for program in programs},
        }
        if (split := programs[0].split).ranks > 1:
            manifest["split"] = split._asdict()
        return Compiled(output, report, folder.write_manifest(manifest))


def _listed_weights(program: Program, recipes: Mapping[str, str]) -> Mapping[str, object]:
    ranks = [{"weights": rank.weights_file, "recipe": recipes.get(rank.weights_file)} for rank in program.ranks]
    return {"ranks": ranks} if ranks[1:] else ranks[0]


def write_bundle(folder: Folder, name: str, programs: Sequence[Program]) -> None:
    for file, content in _bundle.files(name, [program.target for program in programs], programs[0].split).items():
        folder.write(file, content)


def _write_weights(
    folder: Folder, programs: Sequence[Program], recipes: Mapping[str, str], older: Path, advance: Advance
) -> dict[str, bool]:
    """Returns, for each file, whether the older artifact had it."""
    offered, reused = _reuse.on_offer(older), {}
    for name, tensors in weights_files(programs).items():
        entry = offered.get(recipes.get(name, ""))
        reused[name] = entry is not None and folder.adopt(name, older, entry)
        if reused[name]:
            advance(folder.files[name]["size"])
        else:
            with closing(_weights_file.contents(tensors)) as pieces:
                folder.stream(name, pieces, advance)
    return reused


def _routes(reference: "Reference", roundings: Mapping[str, Rounding]) -> list[Route]:
    passes = {name: 1 + list(reference.rounded).index(rounding) for name, rounding in roundings.items()}
    routes = []
    for choices, logits, routing in reference.routed:
        rounded = {target: (choices[index], logits[index]) for target, index in passes.items()}
        rule = Rule(routing.score, routing.bias, routing.groups, routing.kept_groups, routing.group_best)
        routes.append(Route(choices[0], logits[0], rounded, rule))
    return routes


def _weights_size(programs: Sequence[Program]) -> int:
    return sum(map(_weights_file.file_size, weights_files(programs).values()))


def write_program(folder: Folder, program: Program, binaries: Binaries) -> None:
    for name, content in program.kernel_files(binaries).items():
        folder.write(kernel_file(program.target, name), content)
    for index, rank in enumerate(program.ranks):
        suffix = program.split.suffix(index)
        for end, variant in rank.variants.items():
            folder.write(plan_file(program.target, suffix + end), variant.plan(binaries).to_json())
        folder.write(_stages_file.stages_file(program.target, suffix), _stages_file.to_bytes(rank.listing))
    folder.write(f"targets/{program.target}/tuning.json", records.to_text(program.tuner.used_records()))
