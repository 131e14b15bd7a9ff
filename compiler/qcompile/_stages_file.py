"""An artifact keeps its stages, without their matrices' values, so that it can be tuned with no checkpoint."""

import hashlib
import io
import json
import zipfile
from typing import Any, get_args

import numpy as np

from qcompile import _graph, _stages
from qcompile._matrix import Matrix
from qcompile._stages import Listing, Opening, Stage
from qcompile_kernels.activation import ClampedSwiglu
from qcompile_kernels.encoding import Block, Encoding
from qcompile_kernels.gains import Gains

_PARTS = (Opening, _stages.Edge, _stages.Scaling, _stages.Bank, _graph.Routing, _graph.Latent, _graph.DeltaRule)
_CLASSES = {each.__name__: each for each in (*get_args(Stage), *_PARTS, Matrix, Encoding, ClampedSwiglu, Gains)}
_STAGES = "stages.json"


def stages_file(target: str, suffix: str = "") -> str:
    return f"targets/{target}/stages{suffix}.zip"


def to_bytes(stages: Listing) -> bytes:
    members: dict[str, bytes] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            np.save(content := io.BytesIO(), value)
            name = f"{hashlib.sha256(content.getvalue()).hexdigest()[:16]}.npy"
            members[name] = content.getvalue()
            return {"array": name}
        if isinstance(value, np.generic):
            return value.item()
        if type(value) not in _CLASSES.values():
            return [encode(each) for each in value] if isinstance(value, list | tuple) else value
        fields = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
        unread = ("read", "order", "parent") if isinstance(value, Matrix) else ()
        return {"class": type(value).__name__} | {name: encode(v) for name, v in fields.items() if name not in unread}

    members[_STAGES] = json.dumps(encode(stages), separators=(",", ":")).encode()
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        for name, content in members.items():
            file.writestr(zipfile.ZipInfo(name), content)  # a bare ZipInfo has a fixed date
    return archive.getvalue()


def from_bytes(content: bytes) -> Listing:
    """Raises LookupError or TypeError if another version's stages have other fields."""
    with zipfile.ZipFile(io.BytesIO(content)) as file:

        def decode(fields: dict[str, Any]) -> Any:
            if "array" in fields:
                return np.load(io.BytesIO(file.read(fields["array"])))
            kind = _CLASSES[fields.pop("class")]
            fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
            return kind(**fields, read=_unreadable) if kind is Matrix else kind(**fields)

        stages: Listing = json.loads(file.read(_STAGES), object_hook=decode)
        return stages


def _unreadable(start: int, stop: int) -> Block:
    raise AssertionError("an artifact's stages have no weights")
