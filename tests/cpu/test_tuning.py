"""The cpu target's choices are raced on this processor, through the public interface. No time is asserted."""

import numpy as np
import pytest

import qcompile
import qrun
from qcompile._tune import race, records, trials
from qrun._artifact import Artifact
from support import checkpoints

pytestmark = pytest.mark.usefixtures("one_instruction_set")


def origins_and_logits(path):
    report = Artifact(path).report()
    assert not [warning for warning in report["warnings"] if "Tuning" in warning]
    with qrun.load(path) as engine:
        logits = [engine.logits(list(range(3, 40)), step=step) for step in (None, 1)]
    return {entry["from"] for entry in report["targets"]["cpu"]["tuning"]}, logits


def test_a_cpu_is_timed_only_when_asked_and_keeps_its_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(race, "_HEAT_SECONDS", 1e-4)
    monkeypatch.setattr(trials, "_MOST_COPIES", 2)
    monkeypatch.setattr(trials, "_LEAST_BYTES", 0)
    model = checkpoints.gptq(tmp_path / "model").path
    path = qcompile.compile(model, target="cpu", output=tmp_path / "artifact")
    before, want = origins_and_logits(path)
    after, got = origins_and_logits(qcompile.compile(path, tune="full", output=tmp_path / "tuned"))
    assert (before, after) == ({"model"}, {"measured"})
    np.testing.assert_array_equal(got, want)
    for flags, origin in (({}, "model"), ({"tuning": tmp_path / "tuned/targets/cpu/tuning.json"}, "imported")):
        assert origins_and_logits(qcompile.compile(model, target="cpu", output=path, **flags))[0] == {origin}
