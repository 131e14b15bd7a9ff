"""Where a kernel's choice comes from, and tuning an artifact with no checkpoint. Times are made up."""

import json
import shutil
from pathlib import Path

import pytest

import qcompile
from qcompile import CompileError, _stages_file, _targets
from qcompile._dtypes import resolve
from qcompile._fuse import fuse
from qcompile._matrix import Matrix
from qcompile._program import lower, tuned
from qcompile._progress import Progress
from qcompile._stages import Edge, ProjectStage
from qcompile._tune import race, records, tuner
from qcompile._tune.tuner import Settings, Tuner
from qcompile_kernels.encoding import Encoding
from qcompile_kernels.source import Binary
from qcompile_kernels.tuning import Card
from qrun._artifact import Artifact
from support.graphs import FAMILIES

H100, GPTQ = Card("sm90", 132), Encoding("int", 4, 128, "f16")


@pytest.fixture(autouse=True)
def raced(monkeypatch, tmp_path):
    """No records and no GPU. In a race the last choice wins; this lists the questions."""
    questions = []

    class Race:
        def __init__(self, target, present, stage, fields):
            self.fields, self.faults = fields, []

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def winner(self, question):
            questions.append(question)
            return self.fields[question][-1], 1e-5

    (tmp_path / "shipped.json").write_text(records.to_text([]))
    monkeypatch.setattr(records, "SHIPPED", tmp_path / "shipped.json")
    monkeypatch.setattr(records, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(race, "Race", Race)
    monkeypatch.setattr(_targets, "card_present", lambda target: None)
    return questions


@pytest.fixture
def build(monkeypatch):
    def build(card=None, rows=4096, encoding=GPTQ, **settings):
        monkeypatch.setattr(_targets, "card_present", lambda target: card and _targets.Present("cuda:0", card))
        weight = Matrix("w", rows, 4096, encoding, None)
        stages = [ProjectStage(Edge("logits", rows), Edge("normed", 4096, "f16"), weight, None, "store")]
        return tuned(lower(Tuner("sm90", Settings(**settings)), None, [stages], 0), Progress()).tuner

    return build


def column(built, name):
    return [entry[name] for entry in built.report()]


def origins(built):
    return set(column(built, "from"))


def test_a_gpu_is_timed_once_and_its_records_serve_builds_without_it(build, raced):
    untuned, measured = build(), build(H100)
    assert (origins(untuned), origins(measured)) == ({"model"}, {"measured"})
    assert column(untuned, "choice") != column(measured, "choice") and len(raced) == len(measured.report())
    assert build(H100).report() == build().report() == measured.report() and len(raced) == len(measured.report())
    assert build(H100, mode="off").report() == untuned.report()
    assert column(build(H100, mode="full"), "choice") != column(measured, "choice")  # from a wider field


def test_other_shapes_toolchains_and_cards_borrow_or_take_the_model(build, monkeypatch, tmp_path):
    measured = build(H100)
    shutil.move(tmp_path / "cache/tuning.json", tmp_path / "shipped.json")
    assert origins(build()) == origins(build(H100)) == {"shipped"}
    with_zeros = build(encoding=Encoding("int", 4, 128, "f16", "zero"))
    assert origins(with_zeros) == {"nearest"} and column(with_zeros, "choice") == column(measured, "choice")
    assert origins(build(rows=1024)) == origins(build(Card("sm90", 114), budget=0)) == {"model"}
    monkeypatch.setattr(tuner, "toolchain_version", lambda name: "99.0")
    assert origins(build()) == {"nearest"} and origins(build(H100)) == {"measured"}


def test_imported_records_choose_the_card_and_outrank_the_cache(build, raced, tmp_path):
    theirs = build(Card("sm90", 114), mode="full")
    (tmp_path / "theirs.json").write_text(records.to_text(theirs.used_records()))
    build(H100), raced.clear()
    ours = build(H100, imported=Settings.parse(None, None, tmp_path / "theirs.json").imported)
    assert origins(ours) == {"imported"} and column(ours, "choice") == column(theirs, "choice") and not raced


def test_a_record_outside_the_space_is_ignored(build):
    forged = [record._replace(choice="#include <x>") for record in build(H100).used_records()]
    assert origins(build(imported=forged)) == {"measured"}


def test_small_matrices_are_timed_only_in_full(build):
    assert origins(build(H100, rows=64)) == {"model"} and origins(build(H100, rows=64, mode="full")) == {"measured"}


def test_the_budget_ends_tuning_and_says_so(build, raced, monkeypatch):
    monkeypatch.setattr(tuner.time, "monotonic", lambda: len(raced))
    built = build(H100, budget=3)
    assert column(built, "from").count("measured") == 3 and "--tune-budget" in built.warnings[0]


def test_a_damaged_cache_is_an_empty_one(build, tmp_path):
    build(H100)
    (tmp_path / "cache/tuning.json").write_text('{"records": [{"tokens"')
    assert origins(build()) == {"model"} and origins(build(H100)) == {"measured"}


RECORD = records.Record("sm90", 132, "projection", "1x1", 8, "0", "nvrtc", "", "gemv", 1.0)._asdict()


@pytest.mark.parametrize(
    ("flags", "content", "words"),
    [
        ({"tune": "max"}, None, "off, auto or full"),
        ({"tune_budget": -1}, None, "0 or more"),
        ({"tune_budget": float("nan")}, None, "0 or more"),
        ({"tune": "off", "tune_budget": 5}, None, "no use"),
        ({"activations": "int8"}, None, "auto or fp8"),
        ({"tuning": "absent.json"}, None, "Cannot read absent.json"),
        ({}, [1], "does not hold tuning records"),
        ({}, {"records": [{"choice": "x"}]}, "does not hold tuning records"),
        ({}, {"records": [RECORD | {"processors": 0}]}, "processors is 0"),
        ({}, {"records": [RECORD | {"shape": []}]}, r"shape is \[\]"),
    ],
)
def test_bad_flags_and_files_are_refused(tmp_path, flags, content, words):
    if content:
        (path := tmp_path / "records.json").write_text(json.dumps(content))
        flags = {"tuning": path}
    with pytest.raises(CompileError, match=words):
        qcompile.compile("no model is read", target="sm90", **flags)


@pytest.mark.parametrize("target", ["cpu", "sm90"])
@pytest.mark.parametrize("family", FAMILIES)
def test_stored_stages_lower_to_the_same_plan(family, target):
    stages = fuse(graph := FAMILIES[family](), resolve(graph, target))
    first, again = (_targets.lower(s, target) for s in (stages, _stages_file.from_bytes(_stages_file.to_bytes(stages))))
    binaries = {source.file: Binary(b"") for source in first.sources}
    assert again.sources == first.sources and again.plan(binaries) == first.plan(binaries)


def test_an_artifact_is_tuned_without_its_checkpoint(tiny, tmp_path, monkeypatch):
    from qcompile import _program, _retune

    monkeypatch.setattr(_program, "build", lambda some, done: {s.file: Binary(s.file.encode()) for s in some})
    source = shutil.copytree(tiny.path, tmp_path / "model")
    path = qcompile.compile(source, target="sm90", output=tmp_path / "artifact")
    before = Artifact(path)
    shutil.rmtree(source)
    with pytest.raises(CompileError, match="only its tuning can change"):
        qcompile.compile(path, tune="full", dtype="bf16")

    def fail_self_test(*_, **__):
        raise _retune.RunError("The self-test failed")

    monkeypatch.setattr(_targets, "card_present", lambda target: _targets.Present("cuda:0", H100))
    monkeypatch.setattr(_retune, "load", fail_self_test)
    with pytest.raises(CompileError, match="self-test failed"):
        qcompile.compile(path, tune="full")
    assert Artifact(path).manifest == before.manifest

    monkeypatch.setattr(_targets, "card_present", lambda target: None)  # the records are in the cache by now
    assert qcompile.compile(path, tune="auto") == path
    (after := Artifact(path)).verify()
    assert {entry["from"] for entry in after.report()["targets"]["sm90"]["tuning"]} == {"measured"}
    files = [dict(each.manifest["files"]) for each in (before, after)]
    changed = {name for name in files[0] | files[1] if files[0].get(name) != files[1].get(name)}
    assert {name.split("/")[0] for name in changed} == {"report.json", "targets"}
    listed = {*files[1], "manifest.json"}
    assert {file.relative_to(path).as_posix() for file in filter(Path.is_file, path.rglob("*"))} == listed
