"""The Dockerfile and the examples, as far as they can be checked with no container engine."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from qcompile import _cli
from qrun._artifact import Artifact
from support import serving

EXAMPLES = Path(__file__).parents[2] / "examples"


def instructions(artifact):
    lines = (artifact / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.split(" ", 1) for line in lines if line and not line.startswith("#")]


def test_the_dockerfile_copies_the_whole_artifact_and_the_weights_apart(pristine, tmp_path):
    layers = []
    for kind, rest in instructions(pristine):
        if kind == "COPY":
            *sources, place = (word for word in rest.split() if not word.startswith("--"))
            (tmp_path / place[1:]).mkdir(parents=True, exist_ok=True)
            for source in map(pristine.joinpath, sources):
                if source.is_dir():
                    shutil.copytree(source, tmp_path / place[1:], dirs_exist_ok=True)
                else:
                    shutil.copy(source, tmp_path / place[1:])
            layers.append(sources)
        elif kind == "RUN":
            assert (tmp_path / rest.split()[-1][1:]).is_file()
    Artifact(tmp_path / "artifact").verify()
    assert layers[0] == ["weights"]
    assert int(dict(instructions(pristine))["USER"].partition(":")[0]) > 0


def test_the_health_check_follows_the_server_with_the_manifests_flags(pristine):
    deployment, service = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
    script = json.loads(dict(instructions(pristine))["HEALTHCHECK"].partition("CMD")[2])[-1]
    flags = [{"0.0.0.0": "127.0.0.1", "8000": "0"}.get(word, word) for word in container["args"]]
    with serving.Server(pristine, *flags, "--api-key", "key") as server:

        def status(script):
            return subprocess.run([sys.executable, "-c", script.replace("8000", str(server.port))]).returncode

        assert (status(script), status(script.replace("/health", "/v1/models"))) == (0, 1)
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.send(container[probe]["httpGet"]["path"]).getresponse().status == 200


def test_the_workflow_uses_flags_that_exist():
    (command,) = re.findall(r"qcompile (\"\$MODEL.*) >", (EXAMPLES / "github-workflow.yml").read_text())
    assert _cli.main.make_context("qcompile", shlex.split(command)).params["as_json"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflow_passes_actionlint():
    done = subprocess.run(["actionlint", EXAMPLES / "github-workflow.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
