import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("compiler", "kernels", "templates", "runtime")


def test_a_wheel_holds_every_source_and_template_and_both_commands(tmp_path):
    copy, litter = tmp_path / "copy", shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=litter)
    for file in ("pyproject.toml", "README.md"):
        if (ROOT / file).exists():
            shutil.copy(ROOT / file, copy)
    sources = {path.relative_to(copy / name).as_posix() for name in FOLDERS for path in (copy / name).rglob("*.*")}

    script = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=copy, check=True, capture_output=True)
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
        (commands,) = (wheel.read(name).decode() for name in wheel.namelist() if name.endswith("entry_points.txt"))
    assert "qcompile = qcompile._cli:main" in commands
    assert "qrun = qrun._cli:main" in commands
