"""Fetch from the Hugging Face Hub only the files that a build reads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
from huggingface_hub import errors

from qcompile import _locate
from qcompile._architectures import processor
from qcompile._containers import onnx, safetensors
from qcompile._containers.tensor import shard_names
from qcompile._errors import CompileError
from qcompile._remote import Mirror
from qcompile._text import folder as text
from qcompile._text import tokenizer

LISTING_SECONDS = 15
LOG_IN = "set HF_TOKEN or run `hf auth login`"

Download = Callable[[list[str]], Path]  # fetches these files, and gives the folder that they are in


class Fetched(NamedTuple):
    path: Path  # in the local cache: a folder, or a GGUF file
    commit: str
    notes: list[str]
    listing: list[str]
    more: Callable[[str], Path]  # fetches another file of the listing


class Unavailable(Exception):
    """The id led nowhere, so it may have been meant as a local path."""


def fetch_model(
    repository: str, quant: str | None, revision: str | None, vet: Callable[[Path], None], borrowing: ExitStack | None
) -> Fetched:
    return _fetch(repository, revision, lambda where, names, get: _select(where, quant, names, get, vet), borrowing)


def fetch_tokenizer(repository: str, borrowing: ExitStack | None) -> Fetched:
    def select(where: str, names: list[str], download: Download) -> Path:
        if not tokenizer.files(names):
            raise CompileError(f"{where} has no tokenizer files. Give the original model's id as --tokenizer.")
        return download(tokenizer.files(names) + text.files(names))

    return _fetch(repository, None, select, borrowing)


def _fetch(
    repository: str,
    revision: str | None,
    select: Callable[[str, list[str], Download], Path],
    borrowing: ExitStack | None,
) -> Fetched:
    try:
        info = hub.HfApi().model_info(repository, revision=revision, timeout=LISTING_SECONDS)
    except Exception as error:  # the HTTP library, and so the type of a network error, differs by version
        if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError | errors.GatedRepoError):
            raise _explain(error, repository, revision) from None
        if not (snapshot := _cached(repository, revision)):
            raise _explain(error, repository, revision) from None
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        try:
            path = select(f"The cached copy of {repository}", names, lambda wanted: snapshot)
        except CompileError as lacking:
            raise Unavailable(f"{_explain(error, repository, revision)} {lacking}") from None
        note = f"Hugging Face could not be reached, so the cached copy of {repository} was used."
        return Fetched(path, snapshot.name, [note], names, snapshot.joinpath)

    mirror = Mirror(borrowing) if borrowing else None

    def download_one(name: str) -> Path:
        if mirror:
            path = mirror.add(repository, info.sha or revision or "main", name)
        else:  # by the revision's name, not its commit: that is what lets the cache answer offline later
            path = Path(hub.hf_hub_download(repository, name, revision=revision))
        return path.parents[name.count("/")]

    def download(wanted: list[str]) -> Path:
        if absent := sorted(set(wanted) - set(names)):
            raise CompileError(f"{repository} lacks the shard {absent[0]}. Use another copy of the model.")
        try:
            with ThreadPoolExecutor(4) as pool:
                snapshots = set(pool.map(download_one, wanted))
        except Exception as error:
            raise CompileError(str(_explain(error, repository, revision))) from None
        commits.update(snapshot.name for snapshot in snapshots)
        if len(commits) > 1:
            raise CompileError(f"{repository} changed during the download. Try again, or give a commit as --revision.")
        return snapshots.pop()

    commits: set[str] = set()
    listed = [file.rfilename for file in info.siblings or []]
    names = [name for name in listed if not {"", ".."} & set(name.split("/"))]
    path = select(repository, names, download)
    return Fetched(path, min(commits), [], names, lambda name: download([name]) / name)


def _select(
    repository: str,
    quant: str | None,
    names: list[str],
    download: Download,
    vet: Callable[[Path], None],
) -> Path:
    if onnx.exports(names) and not _locate.ggufs(names) and (quant or not _locate.has_safetensors(names)):
        return _select_onnx(repository, quant, names, download, vet)
    if quant or (_locate.ggufs(names) and not _locate.has_safetensors(names)):
        remedy = "Name one by its type, as in org/name:Q4_0." if _locate.ggufs(names) else f"Leave out :{quant}."
        first = _locate.choose_gguf(names, quant, repository, remedy)
        return download(shard_names(first)) / first
    if not _locate.has_safetensors(names):
        raise _locate.no_model(names, repository)
    top = [name for name in names if "/" not in name]
    indexed = safetensors.INDEX in top and safetensors.SINGLE not in top
    small = [name for name in top if name in (safetensors.CONFIG, *safetensors.SIDE_FILES)]
    small += tokenizer.files(names) + text.files(names) + processor.files(names)
    snapshot = download(small + [safetensors.INDEX] * (safetensors.INDEX in top))
    vet(snapshot / safetensors.CONFIG)
    index = safetensors.read_index(snapshot / safetensors.INDEX) if indexed else {}
    extras = set(safetensors.extras(snapshot, top).values())
    return download([*safetensors.weight_files(top, index, repository)[0], *extras])


def _select_onnx(
    repository: str, word: str | None, names: list[str], download: Download, vet: Callable[[Path], None]
) -> Path:
    prefix = onnx.choose(names, word, repository, "Name one by a word of its path, as in org/name:cuda.")
    own = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    folder = download([prefix + name for name in (onnx.CONFIG, *tokenizer.files(own), *text.files(own))]) / prefix
    vet(folder / onnx.CONFIG)
    download([prefix + onnx.graph_file(folder)])
    if data := onnx.data_files(folder):
        download([prefix + name for name in data])
    return folder


def _cached(repository: str, revision: str | None) -> Path | None:
    try:
        return Path(hub.snapshot_download(repository, revision=revision, local_files_only=True))
    except (OSError, ValueError):
        return None


def _explain(error: Exception, repository: str, revision: str | None) -> Exception:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{repository}"
        if not hub.get_token():
            return CompileError(
                f"{repository} is gated, and no token is set. Accept its terms at {page}, then {LOG_IN}."
            )
        return CompileError(
            f"{repository} is gated, and your token does not open it. Accept its terms at {page} with the same "
            "account, and check that the token (HF_TOKEN, or the saved login) is valid and may read gated models."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CompileError(f"{repository} has no revision {revision!r}. Give a branch, tag or commit that it has.")
    named = f"{repository} at revision {revision!r}" if revision else repository
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return Unavailable(f"Hugging Face offers no model {named}. Check the spelling; for a private one, {LOG_IN}.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return Unavailable(f"{named} is not in the Hugging Face cache, and HF_HUB_OFFLINE is set. Unset it.")
    return Unavailable(
        f"Cannot fetch {repository} from Hugging Face ({_first_line(error)}). "
        "Check the network and the free disk space, or pass a local copy."
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
