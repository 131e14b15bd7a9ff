"""Split models on the GPU path. On a GPU the ranks share the card, and try NCCL too."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import qcompile
import qrun
from emulator.ranks import emulate_in_ranks
from emulator.rig import ON_GPU
from qcompile import _pipeline, _program
from qcompile._tune.steps import make_step
from qrun._artifact import Image
from qrun._choices import SCORED, Choices
from qrun._devices import cuda, cuda_program, nccl
from qrun._plan import TEXT, VISION
from qrun._split import Split
from qrun._step import Limits
from support import checkpoints, families
from support.graphs import FAMILIES
from support.marks import slow

TRANSPORTS = ["host", "nccl"] if ON_GPU else ["host"]
SPLITS = [Split(2), *(pytest.param(each, marks=slow) for each in (Split(1, 2), Split(2, 2)))]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return families.saved(tmp_path_factory.mktemp("model"), "qwen3_next", vocab_size=321)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_ranks_match_transformers_and_feed_on_their_own_tokens(case, split, transport, monkeypatch, tmp_path):
    path = qcompile.compile(case.path, target="sm90", output=tmp_path / "artifact", tune="off", **split._asdict())
    monkeypatch.setenv("QRUN_COLLECTIVES", transport)
    if not ON_GPU:
        options = _pipeline.Options.parse("sm90", tune="off", **split._asdict())
        program = _pipeline.program_for(_pipeline.read(case.path, options), "sm90", options)
        emulate_in_ranks(monkeypatch, [rank.lowered.sources for rank in program.ranks], tmp_path)
    devices = ",".join(f"cuda:{0 if ON_GPU else rank}" for rank in range(split.ranks))
    with qrun.load(path, devices, max_num_seqs=2, max_num_batched_tokens=40) as engine:
        errors = checkpoints.relative_errors(engine.logits(case.tokens, [30, 12, 3, 1, 1, 1]), case.logits)
        assert np.median(errors) < 0.02 and np.sum(errors > 0.1) <= 2  # a near-tie between experts may flip
        # Two chunks, of which the first has no outputs, and then steps that are queued before their token is known.
        runner, reply = engine._runner, []
        runner.scheduler.add(0, engine._request(case.tokens, 6, 0, ignore_eos=True))
        while runner.scheduler.busy:
            reply += [token for _, token, _ in runner.advance()]
    logits = case.oracle(case.tokens + reply)[-7:-1]
    assert (logits.max(1) - logits[range(6), reply]).max() < 0.1


class Recorder:
    """Stands in for the driver and for NCCL's library, and lists what a rank queues."""

    name, capability, cuda, integrated, processors, stream = "recorder", 90, 13000, False, 132, 0

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return self[name] if name.startswith("nccl") else lambda *_: 0

    def __getitem__(self, name):
        return lambda *arguments: self.calls.append((name, arguments))

    def memory(self):
        return 1 << 32, 1 << 32

    def allocate_pinned(self, size):
        return np.zeros(size, np.uint8)

    def tensor_map(self, *_):
        return b""

    def configure(self, kernel, grid, overlap):
        return overlap

    def launch(self, function, overlap, parameters):
        self.calls.append(("launch", overlap))

    def capture(self, launch_all):
        self.calls.append(("capture", None))
        launch_all()
        return "graph"

    def replay(self, graph):
        self.calls.append(("replay", None))


@pytest.mark.parametrize("split", [Split(3), Split(1, 2), Split(2, 2)], ids=str)
def test_ranks_queue_matching_collectives_and_capture_them_in_the_same_step(split, monkeypatch, tmp_path):
    program, recorders, devices = _program.prepare(FAMILIES["hybrid"](), "sm90", split=split), [], []
    (tmp_path / "weights").write_bytes(bytes(256))
    for index, rank in enumerate(program.ranks):
        recorders.append(recorder := Recorder())
        monkeypatch.setattr(cuda, "Driver", lambda _, recorder=recorder: recorder)
        monkeypatch.setattr(nccl, "_load", lambda recorder=recorder: recorder)
        image = Image(rank.plan(), tmp_path, tmp_path / "weights", 0, dict.fromkeys(rank.lowered.weights, (0, 256)))
        devices.append(cuda.CudaDevice(image, Limits(128, 8, 8, 256), peers=nccl.Nccl(split, index)))

    plan = program.ranks[0].plan()
    shapes = [(2, 40, 40, True), (1, 80, 80, False), *[(3, 1, 9, True)] * 3, (1, 3, 9, True), (1, 3, 9, True)]
    for number, shape in enumerate(shapes):
        step = replace(make_step(plan, *shape), choices=Choices(flags=SCORED) if number == 3 else None)
        for recorder, device in zip(recorders, devices, strict=True):
            recorder.calls.clear()
            device.submit(step)
            device.collect()
        calls = [recorder.calls for recorder in recorders]
        graphs = [[name for name, _ in each if name in ("capture", "replay")] for each in calls]
        assert graphs == [["capture", "replay"] * (number in (4, 6))] * split.ranks

        def sizes(rank, name, peer=None, calls=calls):
            found = [arguments for each, arguments in calls[rank] if each == name]
            return [each[2].value if peer is None else each[1].value for each in found if peer in (None, each[3])]

        for rank in range(split.ranks):
            assert sizes(rank, "ncclAllReduce") == sizes(split.group(rank)[0], "ncclAllReduce")
            assert all(sizes(rank, "ncclSend", peer) == sizes(peer, "ncclRecv", rank) for peer in range(split.ranks))
            early = (call == ("launch", True) for before, call in pairwise(calls[rank]) if before[0] == "ncclGroupEnd")
            assert not any(early)
        assert bool(sizes(0, "ncclAllReduce")) == (split.tp > 1)
        assert bool(sizes(0, "ncclSend", split.tp)) == (split.pp > 1)


def test_a_program_that_only_one_rank_runs_drops_no_graph_of_another(monkeypatch, tmp_path):
    monkeypatch.setattr(cuda_program, "_GRAPHS_KEPT", 2)
    plan = _program.prepare(FAMILIES["hybrid"](), "sm90").ranks[0].plan()._replace(programs={TEXT: (), VISION: ()})
    program = cuda_program.Program(recorder := Recorder(), Image(plan, tmp_path, tmp_path, 0, {}), None)

    def queued(name, *sizes):
        recorder.calls.clear()
        for size in sizes:
            program.run({"tokens": size}, {}, name)
        return [call for call, _ in recorder.calls]

    assert queued(TEXT, 1, 1) == ["capture", "replay"]
    assert queued(VISION, 1, 2, 3) == []
    assert queued(TEXT, 1) == ["replay"]
    assert queued(TEXT, 2, 3, 1) == []
