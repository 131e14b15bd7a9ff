"""What every target's plan collects while its stages are lowered."""

from qcompile._targets.lowered import Weights
from qrun._plan import Argument, Buffer, CacheGroup, Launch, Router

NULL = Argument("null")


class Draft:
    def __init__(self, page_tokens: int) -> None:
        self.weights = Weights()
        self.buffers: dict[str, Buffer] = {}
        self.launches: list[Launch] = []
        self.caches = {"kv": CacheGroup(page_tokens, (), "")}
        self.state_bytes: list[int] = []
        self.routers: list[Router] = []
        self.vocabulary = 0

    def cache(self, page_bytes: int, dtype: str, window: int = 0) -> Argument:
        """Add a layer to the group that it belongs in."""
        name = "window" if window else "kv"
        group = self.caches.get(name, CacheGroup(self.caches["kv"].page_tokens, (), "", window))
        assert group.window == window
        dtypes = "+".join(sorted({dtype, *group.dtype.split("+")} - {""}))
        self.caches[name] = group._replace(page_bytes=(*group.page_bytes, page_bytes), dtype=dtypes)
        return Argument("cache", name, len(group.page_bytes))


def step_input(name: str) -> Argument:
    return Argument("input", name)
