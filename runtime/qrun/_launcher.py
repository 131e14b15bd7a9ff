"""`python ARTIFACT`: run qrun from the artifact's wheel, whatever else is installed.

The artifact's __main__.py checks the wheel and executes this file, which therefore imports nothing of qrun's at first.
The wheel stays in memory, so a server outlives its folder.
"""

import hashlib
import marshal
import os
import shlex
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import MAGIC_NUMBER, find_spec
from types import CodeType, ModuleType

_CHECKSUM_BYTES = 32


class _Importer:
    """Python's own importer of zip files compiles each module twice, at every start."""

    def __init__(self, wheel: zipfile.ZipFile, folder: str) -> None:
        self._wheel, self._names = wheel, set(wheel.namelist())
        self.artifact = os.path.abspath(folder)  # for the processes of ranks, which must find the same wheel
        usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "qcompile")
        self._cache = os.path.join(os.environ.get("QCOMPILE_CACHE") or usual, "bytecode")

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "qrun":
            return None
        file = self._file(name)
        return ModuleSpec(name, self, origin=file, is_package=file.endswith("/__init__.py"))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self._code(self._file(module.__name__)), vars(module))

    def get_source(self, name: str) -> str:
        """For tracebacks."""
        return self._wheel.read(self._file(name)).decode()

    def get_resource_reader(self, package: str) -> "_Resources":
        return _Resources(zipfile.Path(self._wheel, package.replace(".", "/") + "/"))

    def _file(self, name: str) -> str:
        for ending in ("/__init__.py", ".py"):
            if (file := name.replace(".", "/") + ending) in self._names:
                return file
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)

    def _code(self, file: str) -> CodeType:
        """Through a cache keyed by content. One that is damaged, or cannot be written, only costs time."""
        source = self._wheel.read(file)
        key = hashlib.sha256(MAGIC_NUMBER + f"{sys.flags.optimize} {file}\n".encode() + source)
        entry = os.path.join(self._cache, key.hexdigest())
        with suppress(OSError), open(entry, "rb") as cached:
            checksum, body = cached.read(_CHECKSUM_BYTES), cached.read()
            if hashlib.sha256(body).digest() == checksum:
                code: CodeType = marshal.loads(body)
                return code
        code = compile(source, f"(wheel)/{file}", "exec", dont_inherit=True)
        if not sys.dont_write_bytecode:
            with suppress(OSError):
                os.makedirs(self._cache, exist_ok=True)
                with open(entry, "wb") as cached:
                    body = marshal.dumps(code)
                    cached.write(hashlib.sha256(body).digest() + body)
        return code


class _Resources:
    def __init__(self, folder: zipfile.Path) -> None:
        self._folder = folder

    def files(self) -> zipfile.Path:
        return self._folder


def launch(folder: str, wheel: zipfile.ZipFile, modules: Sequence[str]) -> str | None:
    """Run the command on `folder`, or say what is missing. `modules` are those that the runtime imports."""
    sys.path[:] = [entry for entry in sys.path if entry != folder]  # its subfolders are not packages
    sys.meta_path.insert(0, _Importer(wheel, folder))
    # Each is imported when first needed, which for a server may be days from now.
    if missing := [name for name in modules if not _is_installed(name)]:
        return _advice(folder, missing)
    try:
        from qrun._cli import main

        main([folder, *sys.argv[1:]], prog_name="qrun")
    except ModuleNotFoundError as error:
        if not error.name or error.name.partition(".")[0] == "qrun":
            raise
        return _advice(folder, [error.name])
    return None


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _advice(folder: str, missing: Sequence[str]) -> str:
    command = shlex.join([sys.executable, "-m", "pip", "install", "-r", os.path.join(folder, "requirements.txt")])
    return f"qrun: This Python lacks {', '.join(missing)}. Install the artifact's requirements:\n  {command}"
