"""The compiler, in a straight line."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from qcompile import _bundle, _checkpoint, _dtypes, _split, _staging, _targets, _writer
from qcompile._errors import CompileError
from qcompile._graph import Embed, Graph, Operation, matrices_of
from qcompile._program import Program, build_kernels, building_kernels, prepare, tuned
from qcompile._progress import Progress
from qcompile._sample import sample_tokens
from qcompile._tune.tuner import Settings
from qcompile._writer import Compiled
from qcompile_kernels.encoding import Float
from qrun._plan import VISION
from qrun._split import WHOLE, Split

if TYPE_CHECKING:
    from qcompile._reference import Reference, TowerReference

Quantize = Literal["int8", "int4"] | None
_NO_FP8 = (
    "--activations fp8 has no effect on {}: it needs sm90, and dense projections whose weights are FP8 or 4-bit "
    "integers, with 128 or more columns to a scale."
)


@dataclass(frozen=True)
class Options:
    targets: tuple[str, ...]
    output: Path | None = None
    dtype: Float | None = None
    quantize: Quantize = None
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    hf_overrides: str | Mapping[str, Any] | None = None
    text_only: bool = False
    mmproj: str | None = None
    notes: tuple[str, ...] = ()  # on flags that other engines need, and that change nothing here
    fp8: bool = False
    tuning: Settings | None = None  # if any flag of tuning was given
    ptx: bool = False
    split: Split = WHOLE

    @staticmethod
    def parse(
        target: str | Sequence[str] | None,
        output: str | PathLike[str] | None = None,
        dtype: str = "auto",
        quantize: str | None = None,
        revision: str | None = None,
        *,
        tokenizer: str | PathLike[str] | None = None,
        chat_template: str | PathLike[str] | None = None,
        hf_overrides: str | Mapping[str, Any] | None = None,
        text_only: bool = False,
        mmproj: str | PathLike[str] | None = None,
        trust_remote_code: bool = False,
        quantization: str | None = None,
        activations: str = "auto",
        tune: str | None = None,
        tune_budget: float | None = None,
        tuning: str | PathLike[str] | None = None,
        ptx: bool = False,
        tp: int = 1,
        pp: int = 1,
    ) -> "Options":
        if quantize not in (None, "int8", "int4"):
            raise CompileError(f"Cannot quantize to {quantize!r}. Use int8 or int4.")
        if activations not in ("auto", "fp8"):
            raise CompileError(f"Unknown --activations {activations!r}. Use auto or fp8, or see --dtype.")
        if text_only and mmproj is not None:
            raise CompileError("--text-only has no use for --mmproj. Leave one out.")
        notes, tunes = [], (tune, tune_budget, tuning)
        if trust_remote_code:
            notes.append("--trust-remote-code has no effect: a checkpoint's Python code is never run.")
        if quantization is not None:
            notes.append(
                "--quantization has no effect: formats are read from the checkpoint. --quantize rounds weights."
            )
        targets = _targets.parse(target)
        if ptx:
            targets, remarks = _targets.for_ptx(targets)
            notes += remarks
        return Options(
            targets=targets,
            output=None if output is None else Path(os.path.expanduser(output)),
            dtype=_dtypes.parse(str(dtype).lower().removeprefix("torch.")),
            quantize=cast(Quantize, quantize),
            revision=revision,
            tokenizer=None if tokenizer is None else fspath(tokenizer),
            chat_template=None if chat_template is None else fspath(chat_template),
            hf_overrides=hf_overrides,
            text_only=bool(text_only),
            mmproj=None if mmproj is None else fspath(mmproj),
            notes=tuple(notes),
            fp8=activations == "fp8",
            tuning=None if tunes == (None, None, None) else Settings.parse(*tunes),
            ptx=bool(ptx),
            split=_split.parse(tp, pp),
        )


def compile_model(model: str | PathLike[str], options: Options, progress: Progress | None = None) -> Compiled:
    try:
        return _compile(model, options, progress or Progress())
    except OSError as error:
        if not _staging.is_full(error):
            raise
        raise CompileError(
            f"Cannot write {error.filename or 'a temporary file'}: {error.strerror}. "
            "Free some space, or set TMPDIR to a folder on another disk."
        ) from error


def _compile(model: str | PathLike[str], options: Options, progress: Progress) -> Compiled:
    if options.output:
        _staging.recover(options.output)
    if options.tuning:  # the model may be an artifact that was being tuned in place
        _staging.recover(Path(os.path.expanduser(model)))
    if options.tuning and _staging.is_artifact(Path(os.path.expanduser(model))):
        return _tune_artifact(Path(os.path.expanduser(model)), options, progress)
    if options.output:
        _staging.check_output(options.output)  # before a download that may be long
    with progress.step("read"):
        checkpoint = read(model, options)
    return compile_checkpoint(checkpoint, options, progress)


def _tune_artifact(path: Path, options: Options, progress: Progress) -> Compiled:
    from qcompile._retune import retune

    assert options.tuning
    if options != Options(options.targets, options.output, tuning=options.tuning):
        raise CompileError(f"{path} is an artifact, so only its tuning can change. For other flags, compile its model.")
    return retune(path, options.output or path, options.tuning, progress)


def read(model: str | PathLike[str], options: Options, dry_run: bool = False) -> _checkpoint.Checkpoint:
    checkpoint = _checkpoint.load(
        fspath(model),
        revision=options.revision,
        quantize=options.quantize,
        tokenizer=options.tokenizer,
        chat_template=options.chat_template,
        hf_overrides=options.hf_overrides,
        text_only=options.text_only,
        mmproj=options.mmproj,
        dry_run=dry_run,
    )
    flags = checkpoint.source["flags"] | ({"dtype": options.dtype} if options.dtype else {})
    flags |= {"ptx": True} if options.ptx else {}
    flags |= {name: str(count) for name, count in options.split._asdict().items() if count > 1}
    notes = [*options.notes, *checkpoint.notes]
    if options.fp8:
        flags |= {"activations": "fp8"}
        notes += [_NO_FP8.format(each) for each in options.targets if not _dtypes.fp8_inputs(checkpoint.graph, each)]
    return replace(checkpoint, notes=notes, source=checkpoint.source | {"flags": flags})


def program_for(
    checkpoint: _checkpoint.Checkpoint, target: str, options: Options, peaks: _dtypes.Peaks | None = None
) -> Program:
    types = options.dtype, peaks, checkpoint.dtype, options.fp8
    with _checkpoint.collector_paused():  # each rank has its own cut of every expert
        return prepare(checkpoint.graph, target, *types, options.tuning, options.ptx, options.split)


def compile_checkpoint(checkpoint: _checkpoint.Checkpoint, options: Options, progress: Progress) -> Compiled:
    graph, output = checkpoint.graph, options.output or default_output(checkpoint.name, options.targets)
    _staging.check_output(output)

    # The reference's ranges seldom change a type, so kernels are built on that guess while it runs.
    guessed = [program_for(checkpoint, target, options) for target in options.targets]
    _staging.check_space(output, _writer.space_needed(guessed))
    with _staging.unwinding_on_sigterm(), building_kernels(guessed, progress) as early:
        tokens = sample_tokens(checkpoint)
        reference, seen = _evaluate(graph, tokens, guessed, progress), _evaluate_tower(graph, guessed, progress)
        peaks = {**reference.peaks, **(seen.peaks if seen else {})}
        programs = [program_for(checkpoint, target, options, peaks) for target in options.targets]
        # The tolerances must follow the final types.
        if any(program.dtypes.rounding not in reference.rounded for program in programs):
            reference = _evaluate(graph, tokens, programs, progress)
        if seen and any(program.dtypes.of(VISION).rounding not in seen.rounded for program in programs):
            seen = _evaluate_tower(graph, programs, progress)
        built = early.result()
        programs = [tuned(program, progress) for program in programs]
        binaries = build_kernels(programs, progress, built=built)
        return _writer.write(output, checkpoint, reference, seen, programs, binaries, progress)


def _evaluate(graph: Graph, tokens: Sequence[int], programs: Sequence[Program], progress: Progress) -> "Reference":
    with progress.step("reference", _weights_read(graph.operations)) as advance:
        from qcompile._reference import evaluate  # importing torch takes seconds

        roundings = {rounding for program in programs for rounding in program.dtypes.roundings.values()}
        return evaluate(graph, tokens, sorted(roundings), advance)


def _evaluate_tower(graph: Graph, programs: Sequence[Program], progress: Progress) -> "TowerReference | None":
    if not graph.tower:
        return None
    with progress.step("tower", _weights_read(graph.tower.operations)) as advance:
        from qcompile._reference import evaluate_tower
        from qrun._vision.self_test import image

        roundings = {program.dtypes.of(VISION).rounding for program in programs}
        return evaluate_tower(graph.tower, *image(graph.tower.settings), sorted(roundings), advance)


def _weights_read(operations: Sequence[Operation]) -> int:
    return sum(m.rows * m.columns for op in operations if not isinstance(op, Embed) for m in matrices_of(op))


def default_output(name: str, targets: Sequence[str]) -> Path:
    return Path("artifacts", "-".join([_bundle.plain_name(name), *targets]))
