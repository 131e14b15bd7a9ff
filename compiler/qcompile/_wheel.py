"""The runtime as a wheel, made from the files of the `qrun` package wherever they lie."""

import base64
import hashlib
import io
import stat
import zipfile
from pathlib import Path

import qrun
from qrun._fleet.command import REQUIREMENT as RAY_REQUIREMENT
from qrun._version import VERSION

OLDEST_PYTHON = (3, 11)
# By the name that each is imported under. The tests hold these to pyproject.toml, and to the bundle's pins.
REQUIREMENTS = {
    "aiohttp": "aiohttp>=3.9",
    "click": "click>=8.1",
    "jinja2": "jinja2>=3.1.6",
    "llguidance": "llguidance>=1.9",
    "numpy": "numpy>=2",
    "PIL": "pillow>=11.3",
    "prometheus_client": "prometheus-client>=0.20",
    "tokenizers": "tokenizers>=0.21,<0.24",
}
GPU_REQUIREMENTS = {"cuda.bindings": "cuda-bindings>=12.9"}
_SUFFIXES = (".py", ".html", ".typed")
_INFO = f"qrun-{VERSION}.dist-info"


def to_bytes() -> bytes:
    """Not compressed, because builds of zlib differ in their output."""
    members = _package() | {f"{_INFO}/{name}": text.encode() for name, text in _description().items()}
    rows = [f"{name},sha256={_digest(content)},{len(content)}" for name, content in members.items()]
    members[f"{_INFO}/RECORD"] = _lines(*rows, f"{_INFO}/RECORD,,").encode()
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        for name, content in members.items():
            member = zipfile.ZipInfo(name)  # a bare ZipInfo has a fixed date
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            file.writestr(member, content)
    return archive.getvalue()


def _package() -> dict[str, bytes]:
    root = Path(qrun.__file__).parent
    found = {f"qrun/{path.relative_to(root).as_posix()}": path for path in root.rglob("*") if path.suffix in _SUFFIXES}
    return {name: found[name].read_bytes() for name in sorted(found) if "/." not in name}


def _description() -> dict[str, str]:
    return {
        "METADATA": _lines(
            "Metadata-Version: 2.1",
            "Name: qrun",
            f"Version: {VERSION}",
            "Summary: The runtime for the artifacts that qcompile writes",
            f"Requires-Python: >={'.'.join(map(str, OLDEST_PYTHON))}",
            *(f"Requires-Dist: {each}" for each in REQUIREMENTS.values()),
            "Provides-Extra: cuda",
            *(f'Requires-Dist: {each}; extra == "cuda"' for each in GPU_REQUIREMENTS.values()),
            "Provides-Extra: ray",
            f'Requires-Dist: {RAY_REQUIREMENT}; extra == "ray"',
        ),
        "WHEEL": _lines("Wheel-Version: 1.0", "Generator: qcompile", "Root-Is-Purelib: true", "Tag: py3-none-any"),
        "entry_points.txt": _lines("[console_scripts]", "qrun = qrun._cli:main"),
    }


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def _lines(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)
