"""The tuner runs every choice of a stage, checks its results, and takes the fastest. Times are made up."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from emulator.driver import EmulatedDriver
from qcompile import _targets
from qcompile._dtypes import resolve
from qcompile._fuse import fuse
from qcompile._stages import AttendStage, ExpertsStage, ProjectStage
from qcompile._tune import race, trials
from qcompile_kernels.cuda import projection
from qcompile_kernels.cuda.chips import Chip
from qcompile_kernels.source import Binary
from qcompile_kernels.tuning import Card
from qrun._devices import cuda as cuda_device
from qrun._devices import cuda_driver, cuda_memory
from qrun._errors import RunError
from support.encodings import encodings
from support.graphs import FAMILIES


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Races the last stage of a kind in one bucket. `seconds` is by a choice's place in the field."""
    sources = []
    monkeypatch.setattr(Chip, "architecture", "sm_90a")  # so that Hopper runs another card's choices
    monkeypatch.setattr(Chip, "runs_on", (90,))
    if cuda_driver.capabilities()[:1] != [90]:
        monkeypatch.setattr(race, "build", lambda some: sources.extend(some) or {s.file: Binary(b"") for s in some})
        monkeypatch.setattr(cuda_device, "Driver", lambda index: EmulatedDriver(sources, tmp_path))
        monkeypatch.setattr(trials, "_MOST_COPIES", 2)
        monkeypatch.setattr(trials, "_CONTEXTS", (64, 128))
        monkeypatch.setattr(race, "_FILL_TOKENS", 64)
        monkeypatch.setattr(race.Race, "_rounds", lambda self, tokens: 1)

    def run(family, kind, tokens, seconds, field=lambda space: space, target="sm90"):
        graph, asked, present = FAMILIES[family](), [], _targets.Present("cuda:0", Card(target, 132))

        def choose(question, stage):
            if isinstance(stage, kind) and question.tokens == tokens and stage.output.rows == "tokens":
                asked.append((question, stage))
            return question.problem.space(question.tokens, present.card)[0]

        _targets.lower(fuse(graph, resolve(graph, target)), target, choose)
        question, stage = asked[-1]
        choices = field(question.problem.space(tokens, present.card))[: len(seconds)]
        assert len(choices) == len(seconds)
        monkeypatch.setattr(race.Race, "_seconds", lambda self, question, choice: seconds[choices.index(choice)])
        with race.Race(target, present, stage, {question: choices}) as running:
            return choices.index(running.winner(question)[0]), running.faults

    return run


@pytest.mark.parametrize(
    ("family", "kind", "tokens", "seconds", "winner"),
    [
        ("gemma", ProjectStage, 1, [1, 0.99], 0),  # within the noise
        ("hybrid", ExpertsStage, 32, [1, 2, 0.5], 2),
        ("hybrid", AttendStage, 1, [1, 0.9], 1),
    ],
)
def test_the_fastest_wins(run, family, kind, tokens, seconds, winner):
    assert run(family, kind, tokens, seconds) == (winner, [])


def test_an_older_cards_tiles_are_raced_too(run):
    assert run("gemma", ProjectStage, 64, [1, 2, 0.5], target="sm86") == (2, [])


def test_a_choice_with_wrong_results_is_left_out_however_fast(run, monkeypatch):
    def kernel(p, tile, right=projection.kernel):
        return right(replace(p, rows=p.rows - 1) if getattr(tile, "most_stages", 0) == 3 else p, tile)

    monkeypatch.setattr(projection, "kernel", kernel)
    field = [projection.GemmTile(32, 1, 1, most_stages=stages) for stages in (2, 3, 4)]
    winner, (fault,) = run("gemma", ProjectStage, 32, [1, 0.1, 0.5], lambda space: field)
    assert winner == 2 and "up to 3 stages" in fault and "wrong" in fault


def test_a_card_with_too_little_free_memory_for_the_trials_context_is_not_run(run, monkeypatch):
    def one_page(*arguments, divide=cuda_memory.divide_memory):
        return divide(*arguments)._replace(pages=1)

    monkeypatch.setattr(cuda_memory, "divide_memory", one_page)
    with pytest.raises(RunError, match="kv cache has room for 64 tokens"):
        run("hybrid", AttendStage, 1, [1, 0.9])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(encodings())
def test_a_trials_weights_are_finite_and_of_a_useful_size(encoding):
    weights = trials.random_block(encoding, 16, 4096).weights()
    assert weights.any() and np.abs(weights @ np.random.default_rng(0).standard_normal(4096)).max() < 2e4
