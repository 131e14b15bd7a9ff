"""`python ARTIFACT`, its wheel and its requirements."""

import base64
import csv
import hashlib
import json
import os
import shlex
import shutil
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import qrun
from qcompile import _bundle, _wheel
from qrun._artifact import MAIN, MANIFEST
from support import serving
from support.bundles import flip_byte, python, snapshot
from support.marks import slow

ROOT = Path(__file__).parents[2]
CHAT = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 8, "temperature": 0}
PROMPT = ("--prompt", "hello", "--max-tokens", 8, "--temperature", 0)


def pins(targets):
    lines = _bundle.files("model", targets)["requirements.txt"].splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def environment(folder, distributions=()):
    """A Python that has only these of our own environment's packages."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for found in (each for name in distributions for each in metadata.distributions(name=name)):
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(found.locate_file(top))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("bare"), {pin.name for pin in pins(["cpu"])})


@pytest.fixture(autouse=True)
def nothing_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPATH", "")


def test_every_mode_gives_what_qrun_gives_with_the_requirements_alone(pristine, bare, tmp_path):
    absent = "import importlib.util as u; assert not any(map(u.find_spec, ['qrun', 'qcompile', 'torch', 'cuda']))"
    assert python("-c", absent, interpreter=bare).returncode == 0
    artifact = shutil.copytree(pristine, tmp_path / "an artifact é")
    for flags in (PROMPT, ("--info", "--json"), ("--version",), ("--chat", "--max-tokens", 4, "--temperature", 0)):
        got = python(artifact.name, *flags, interpreter=bare, cwd=tmp_path, input="hi\n")
        assert (got.returncode, got.stdout) == (0, serving.qrun(artifact, *flags, input="hi\n").stdout), got.stderr
        assert got.stdout.strip()
    assert "Self-test: passed" in python(".", "--check", interpreter=bare, cwd=artifact).stdout
    assert python(artifact, "--no-such-flag", interpreter=bare).returncode == 2
    assert "qcompile MODEL" in python(artifact, "--dtype", "bf16", interpreter=bare).stderr


def test_the_server_needs_nothing_of_its_folder_once_started(artifact, bare):
    with qrun.load(artifact) as engine:
        want = engine.generate(CHAT["messages"], max_tokens=8, temperature=0)
    with serving.Server(artifact, command=[bare]) as server:
        assert len(server.processes()) == 2
        shutil.rmtree(artifact)
        assert server.ask("/v1/chat/completions", CHAT)[1]["choices"][0]["message"]["content"] == want
        chosen = server.ask("/v1/chat/completions", CHAT | {"structured_outputs": {"choice": ["yes"]}})[1]
        assert chosen["choices"][0]["message"]["content"] == "yes"
        page = server.send("/").getresponse().read()
        assert page == (Path(qrun.__file__).parent / "_server/page.html").read_bytes()
        assert server.send("/metrics").getresponse().status == 200
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_another_qrun_is_never_used(artifact, tmp_path):
    (tmp_path / "qrun").mkdir()
    (tmp_path / "qrun/__init__.py").write_text("raise SystemExit('the wrong qrun')")
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "cwd": tmp_path}
    assert "the wrong qrun" in serving.qrun(artifact, "--check", **options).stderr
    assert "Self-test: passed" in python(artifact, "--check", **options).stdout


def test_it_runs_read_only_and_offline(pristine, bare, tmp_path):
    namespace = ["-rmn", "sh", "-c", 'mount --bind -o ro "$1" "$1" && ! touch "$1/x" 2>&- && shift && exec "$@"', "sh"]
    if not shutil.which("unshare") or python(*namespace, tmp_path, "true", interpreter="unshare").returncode:
        pytest.skip("needs to make mount and network namespaces")
    artifact = shutil.copytree(pristine, tmp_path / "artifact")
    settings = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": os.environ["PATH"]}
    done = python(*namespace, tmp_path, bare, artifact, "--check", interpreter="unshare", env=settings)
    assert "Self-test: passed" in done.stdout, done.stderr


def test_bytecode_is_cached_and_damage_to_it_is_harmless(artifact, tmp_path, monkeypatch):
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path))
    want, cached = python(artifact, "--info").stdout, snapshot(tmp_path)
    dates = {entry: entry.stat().st_mtime_ns for entry in (tmp_path / "bytecode").iterdir()}
    assert python(artifact, "--info").stdout == want and len(dates) > 5
    assert all(entry.stat().st_mtime_ns == date for entry, date in dates.items())
    for entry in dates:
        flip_byte(entry, -40)
    assert python(artifact, "--info").stdout == want and snapshot(tmp_path).keys() == cached.keys()


@pytest.mark.parametrize("absent", ["llguidance", "yarl"])
def test_a_missing_requirement_is_named_with_the_command(artifact, tmp_path, absent):
    interpreter = environment(tmp_path / "env", {pin.name for pin in pins(["cpu"])} - {absent})
    done = python(artifact, "--port", 0, interpreter=interpreter)
    message, command = done.stderr.splitlines()
    assert done.returncode == 1 and f"lacks {absent}." in message
    assert shlex.split(command) == [str(interpreter), "-m", "pip", "install", "-r", str(artifact / "requirements.txt")]


def test_every_damaged_file_is_refused_by_name(artifact, bare):
    names = [MANIFEST, *json.loads((artifact / MANIFEST).read_text())["files"]]
    assert {MAIN, _bundle.WHEEL, "Dockerfile", "README.md", "requirements.txt"} < set(names)
    for name in names:
        content = (artifact / name).read_bytes()
        marks = {MANIFEST: b"512", MAIN: b"flags"}  # damage that leaves valid JSON, and valid Python
        flip_byte(artifact / name, content.index(marks[name]) if name in marks else -1)
        runs = [python(artifact, "--check", interpreter=bare)]
        if name in (MANIFEST, MAIN, _bundle.WHEEL) or name.startswith("weights"):
            runs.append(serving.qrun(artifact, "--check"))
        for done in runs:
            assert (done.returncode, done.stdout) == (1, "") and f"is damaged: {name} " in done.stderr, done.stderr
            assert len(done.stderr.splitlines()) == 1
        (artifact / name).write_bytes(content)


def test_a_launcher_that_is_cut_short_or_lost_its_files_never_succeeds(artifact, bare):
    whole = (artifact / MAIN).read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    for end in (2, *ends[::4], len(whole) - 1):
        (artifact / MAIN).write_bytes(whole[:end])
        done = python(artifact, "--check", interpreter=bare)
        assert done.returncode == 1 and MAIN in done.stderr
    (artifact / MAIN).write_bytes(whole)
    for name in (_bundle.WHEEL, MANIFEST):
        (artifact / name).unlink()
        assert f"is damaged: {name} " in python(artifact, "--check", interpreter=bare).stderr


def test_a_newer_format_is_refused_by_the_launcher_too(artifact, bare):
    (artifact / MANIFEST).write_text(json.dumps(json.loads((artifact / MANIFEST).read_text()) | {"format": 99}))
    done = python(artifact, "--check", interpreter=bare)
    assert done.returncode == 1 and "has artifact format 99" in done.stderr


def test_the_wheel_is_the_runtime_alone_and_pip_installs_it(pristine, tmp_path):
    package = Path(qrun.__file__).parent
    sources = {path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts}
    with zipfile.ZipFile(pristine / _bundle.WHEEL) as wheel:
        members = {name: wheel.read(name) for name in wheel.namelist()}
    assert {package.parent / name for name in members if ".dist-info/" not in name} == sources
    (record,) = (name for name in members if name.endswith("RECORD"))
    listed = {name: facts for name, *facts in csv.reader(members.pop(record).decode().splitlines()) if name != record}
    for name, content in members.items():
        digest, size = listed.pop(name)
        assert base64.urlsafe_b64decode(digest.removeprefix("sha256=") + "=") == hashlib.sha256(content).digest()
        assert int(size) == len(content)
    assert not listed

    interpreter = environment(tmp_path, {pin.name for pin in pins(["cpu"])})
    install = ("install", "--no-index", "--no-compile", pristine / _bundle.WHEEL)
    assert (done := python("-m", "pip", "--python", interpreter, *install)).returncode == 0, done.stderr
    assert "Self-test: passed" in python(pristine, "--check", interpreter=tmp_path / "bin/qrun").stdout


def test_the_pins_the_wheel_and_the_project_agree():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert project["requires-python"] == ">={}.{}".format(*_wheel.OLDEST_PYTHON)
    for needed in map(Requirement, (_wheel.REQUIREMENTS | _wheel.GPU_REQUIREMENTS).values()):
        assert declared[needed.name] == needed.specifier
        versions = [spec.version for pin in pins(["sm121"]) if pin.name == needed.name for spec in pin.specifier]
        assert versions and all(version in needed.specifier for version in versions)
    for pin in pins(["sm121"]):
        assert [spec.operator for spec in pin.specifier] == ["=="] and "machine" not in str(pin.marker)
    only_for_gpus = sorted(map(str, set(pins(["cpu", "sm70"])) - set(pins(["cpu"]))))
    assert only_for_gpus[0].startswith("cuda-bindings==12.9.") and all("cuda" in pin for pin in only_for_gpus)


def test_a_models_name_reaches_only_the_readme():
    plain, odd = _bundle.files("model", ["cpu"]), _bundle.files('x"\nRUN {{ 1 }} `y`', ["cpu"])
    assert [name for name in plain if plain[name] != odd[name]] == ["README.md"]
    assert odd["README.md"].startswith("# x-RUN-1-y\n")


def installed_bytes(folder):
    return sum(path.lstat().st_blocks * 512 for path in folder.rglob("*"))


@pytest.fixture
def pip(tmp_path):
    def run(*arguments):
        return python("-m", "pip", *arguments)

    (tmp_path / "requirements.txt").write_text(_bundle.files("model", ["sm121"])["requirements.txt"])
    if run("download", "--retries", 0, "--no-deps", "--dest", tmp_path / "probe", "click").returncode:
        pytest.skip("needs a package index")
    return run


@slow
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("version", ["3.11", "3.14"])
def test_the_pins_are_complete_and_have_wheels(pip, tmp_path, machine, version):
    wanted = [pin for pin in pins(["sm121"]) if not pin.marker or pin.marker.evaluate({"python_full_version": version})]
    tags = [f"manylinux2014_{machine}", *(f"manylinux_2_{glibc}_{machine}" for glibc in range(17, 32))]
    flags = ["--only-binary", ":all:", "--python-version", version, *(f"--platform={tag}" for tag in tags)]
    done = pip("download", *flags, "--dest", tmp_path / "wheels", *(f"{pin.name}{pin.specifier}" for pin in wanted))
    assert done.returncode == 0, done.stderr
    fetched = {canonicalize_name(wheel.name.split("-")[0]) for wheel in (tmp_path / "wheels").iterdir()}
    assert fetched == {pin.name for pin in wanted}


@slow
def test_a_fresh_install_of_the_pins_serves_and_is_small(pip, artifact, tmp_path):
    interpreter = environment(tmp_path / "env")
    done = pip("--python", interpreter, "install", "-r", tmp_path / "requirements.txt", artifact / _bundle.WHEEL)
    assert done.returncode == 0, done.stderr
    assert 50e6 < installed_bytes(tmp_path / "env") < 250e6
    with serving.Server(artifact, command=[interpreter]) as server:
        assert server.ask("/v1/chat/completions", CHAT)[1]["usage"]["completion_tokens"] > 0
