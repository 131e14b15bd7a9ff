"""Look at an artifact's files, damage them, and run it as `python ARTIFACT`."""

import subprocess
import sys


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def python(*arguments, interpreter=sys.executable, **options):
    return subprocess.run([interpreter, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
