from unittest import mock

import pytest


@pytest.fixture(scope="package")
def case(tmp_path_factory):
    from support import checkpoints

    return checkpoints.safetensors(tmp_path_factory.mktemp("serve") / "tiny")


@pytest.fixture(scope="package")
def artifact(case, tmp_path_factory):
    import qcompile

    path = tmp_path_factory.mktemp("serve") / "artifact"
    qcompile.compile(case.path, target="cpu", output=path)
    return path


@pytest.fixture(scope="package")
def engine(artifact):
    import qrun

    with qrun.load(artifact, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="package")
def without_template(case, tmp_path_factory):
    import json
    import shutil

    import qcompile

    model = shutil.copytree(case.path, tmp_path_factory.mktemp("serve") / "base")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    del settings["chat_template"]
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    (model / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.7, "top_k": 1}))
    qcompile.compile(model, target="cpu", output=model.with_name("artifact"))
    return model.with_name("artifact")


@pytest.fixture(scope="package")
def server(artifact):
    from support.serving import Server

    with Server(artifact, "--threads", 1, "--max-num-batched-tokens", 32) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="package")
def seeing(tmp_path_factory):
    """A tiny Qwen3.5 with a tower, and its artifact."""
    import qcompile
    from qcompile._targets import usual_card
    from qcompile_kernels.cpu.library import MACHINES
    from support import towers

    case = towers.qwen35(tmp_path_factory.mktemp("serve") / "seeing")
    machine, best = usual_card("cpu").capability.split("-")
    own = {machine: tuple(each for each in MACHINES[machine] if each.name == best)}
    with mock.patch.dict(MACHINES, own, clear=True):  # as one_instruction_set does, for a single test
        qcompile.compile(case.path, target="cpu", output=case.path.with_name("artifact"))
    return case, case.path.with_name("artifact")


@pytest.fixture(scope="package")
def scripted(tmp_path_factory):
    from support.scripted import ScriptedServer

    with ScriptedServer(tmp_path_factory.mktemp("scripted")) as running:
        yield running
        assert "Traceback" not in running.log
