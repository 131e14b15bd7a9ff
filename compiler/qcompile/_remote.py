"""A stand-in for a hub repository's files, for --dry-run. Small files are fetched whole, and weights by ranges."""

import http.client
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from qcompile._containers.tensor import REMOTE
from qcompile._errors import CompileError

SMALL = (".json", ".jinja", ".txt", ".model")
SECONDS = 60
ATTEMPTS = 3


class Mirror:
    """Its temporary folder lasts until `stack` closes. The user's cache is read, but not added to."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qcompile-")))
        stack.enter_context(self._hiding_root())

    @contextmanager
    def _hiding_root(self) -> Iterator[None]:
        """Errors name a file by its repository and commit."""
        try:
            yield
        except CompileError as error:
            raise CompileError(str(error).replace(f"{self.root}/", "")) from None

    def add(self, repository: str, commit: str, name: str) -> Path:
        path = self.root / repository / commit / name
        if path.exists():
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(cached := hub.try_to_load_from_cache(repository, name, revision=commit), str):
            path.symlink_to(cached)
        elif name.endswith(SMALL):
            path.symlink_to(hub.hf_hub_download(repository, name, revision=commit, cache_dir=self.root / ".cache"))
        else:
            url = hub.hf_hub_url(repository, name, revision=commit)
            facts = hub.get_hf_file_metadata(url)
            with path.open("wb") as hollow:  # it takes no room, and gives the readers a name and a size
                hollow.truncate(facts.size or 0)
            # The token is for the hub, not for the storage that it may point to.
            headers = build_hf_headers() if urlsplit(facts.location).netloc == urlsplit(url).netloc else {}
            REMOTE[path] = cache(lambda start, size: _fetch(facts.location, headers, start, size, name))
            self._stack.callback(REMOTE.pop, path)
        return path


def _fetch(url: str, headers: dict[str, str], start: int, size: int, name: str) -> bytes:
    request = urllib.request.Request(url, headers={"Range": f"bytes={start}-{start + size - 1}"})
    for key, value in headers.items():
        request.add_unredirected_header(key, value)
    for _ in range(ATTEMPTS):
        try:
            with urllib.request.urlopen(request, timeout=SECONDS) as response:
                if response.status != http.client.PARTIAL_CONTENT:
                    cause = "the server sends only whole files"
                    break
                if len(data := response.read(size)) == size:
                    return bytes(data)
                cause = "the reply was cut short"
        except (OSError, http.client.HTTPException) as error:
            cause = str(error)[:200]
    raise CompileError(
        f"Cannot read the header of {name} from the hub: {cause}. Try again, or download the model first."
    )
