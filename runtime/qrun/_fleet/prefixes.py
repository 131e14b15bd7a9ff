"""Choose a replica: the one that has seen most of a prompt's start, unless it is much busier than another."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

# Of every API, in the order in which templates write them.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")
_SHORTEST_STEP = 64  # characters, which is about one page of the cache
_IMAGE_LENGTH = 4096  # an image counts as this many characters, which is about its tokens' worth
MOST_MARKS = 50_000  # remembered for each replica
LEAD = 2  # requests by which a replica may always be ahead of the idlest, and still take one more


def marks(body: bytes) -> list[bytes]:
    """Hashes of ever longer starts of a request's prompt. The steps grow, so a megabyte has under 100."""
    try:
        fields = json.loads(body, object_hook=_without_images if b"base64" in body else None)
        parts = [fields[name] for name in _PROMPT_FIELDS if name in fields] if isinstance(fields, dict) else []
        text = json.dumps(parts, separators=(",", ":")).encode()
    except (ValueError, RecursionError):  # the replica will say what is wrong with it
        return []
    found, digest, done = [], hashlib.blake2b(digest_size=8), 0
    while (end := done + max(_SHORTEST_STEP, done // 8)) <= len(text):
        digest.update(text[done:end])
        found.append(digest.digest())
        done = end
    return found


def _without_images(part: dict[str, Any]) -> dict[str, Any]:
    """The cache reuses an image whole or not at all, whereas the files of one camera all start alike."""
    for key in ("url", "image_url", "data"):
        value = part.get(key)
        if isinstance(value, str) and (value.startswith("data:") or part.get("type") == "base64"):
            part[key] = hashlib.sha256(value.encode(errors="replace")).hexdigest().ljust(_IMAGE_LENGTH)
    return part


class Affinity:
    """Knows what was sent to each replica, which stands in for what its cache holds."""

    def __init__(self) -> None:
        self._seen: dict[str, OrderedDict[bytes, None]] = {}

    def choose(self, prompt: Sequence[bytes], loads: Mapping[str, int]) -> str:
        """`loads` has the open requests of each replica that may be chosen."""
        least = min(loads.values())
        able = [name for name, load in loads.items() if load <= least + max(LEAD, least // 4)]
        # The hash spreads new prompts over idle replicas, and in the same way in every gateway.
        start = prompt[0] if prompt else b""
        return max(able, key=lambda name: (self._shared(name, prompt), -loads[name], _rank(name, start)))

    def note(self, name: str, prompt: Sequence[bytes]) -> None:
        seen = self._seen.setdefault(name, OrderedDict())
        for mark in reversed(prompt):  # so that a prompt is forgotten from its end, as in the cache
            seen[mark] = None
            seen.move_to_end(mark)
        while len(seen) > MOST_MARKS:
            seen.popitem(last=False)

    def keep_only(self, names: Sequence[str]) -> None:
        self._seen = {name: self._seen[name] for name in names if name in self._seen}

    def _shared(self, name: str, prompt: Sequence[bytes]) -> int:
        seen = self._seen.get(name, ())
        return next((count for count, mark in enumerate(prompt) if mark not in seen), len(prompt))


def _rank(name: str, start: bytes) -> bytes:
    return hashlib.blake2b(start + name.encode(), digest_size=8).digest()
