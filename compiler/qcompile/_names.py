"""Shorten lists of tensors by writing their layers and experts as ranges: model.layers.{0-47}.mlp.gate."""

import re
from collections.abc import Iterable

INDEX = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")


def folded(rows: Iterable[list[str]]) -> list[list[str]]:
    """Each row starts with a name. Those that differ only in their expert, and then only in their layer, become one."""
    return _merged(_merged(rows, 1), 0)


def _merged(rows: Iterable[list[str]], which: int) -> list[list[str]]:
    """Along the first or second number in their names."""
    groups: dict[tuple[str, ...], list[int]] = {}
    for name, *cells in rows:
        found = list(INDEX.finditer(name))[which : which + 1]
        general = f"{name[: found[0].start()]}\0{name[found[0].end() :]}" if found else name
        groups.setdefault((general, *cells), []).extend(int(number[0]) for number in found)
    return [[name.replace("\0", _runs(numbers)), *cells] for (name, *cells), numbers in groups.items()]


def _runs(numbers: list[int]) -> str:
    present = set(numbers)
    firsts, lasts = (sorted(n for n in present if n + step not in present) for step in (-1, 1))
    listed = ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
    return listed if len(present) == 1 else f"{{{listed}}}"
