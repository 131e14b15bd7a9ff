"""How the pipeline tells a caller where it is."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]


class Progress:
    """Times the steps, notes what they reused, and shows nothing. The command overrides `show`."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.kernels_cached: list[bool] = []  # for each source that was needed, whether the cache had it
        self.weights_reused: dict[str, bool] = {}  # by file, whether the older artifact had it

    @contextmanager
    def step(self, name: str, total: int | None = None) -> Iterator[Advance]:
        """Steps may overlap, and may advance from any thread."""
        start = time.perf_counter()
        with self.show(name, total) as advance:
            yield advance
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    @contextmanager
    def show(self, name: str, total: int | None) -> Iterator[Advance]:
        yield lambda amount: None


def size_text(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB")
    return f"{size / unit:.1f} {name}"
