"""Change a saved checkpoint, and see what the reader makes of it."""

import hashlib
import json

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from qcompile._checkpoint import load
from qcompile._errors import CompileError
from qcompile._graph import matrices_of
from qcompile._matrix import Matrix
from qcompile._reference import evaluate
from support.checkpoints import relative_errors


def edit_json(path, *removed, **changed):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in removed} | changed))


def edit_quantization(folder, **changed):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changed)


def edit_tensors(folder, changes):
    """Each change is a new tensor, a function of the old one, or None to remove it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def matrices(graph):
    return {matrix.name: matrix for step in graph.operations for matrix in matrices_of(step)}


def values(matrix):
    return matrix.read(0, matrix.rows).weights()


def outcome(checkpoint):
    """All that an artifact is made from, in a form that can be compared."""

    def plain(value):
        if isinstance(value, Matrix):
            return value.name, value.kind, plain(values(value))
        return hashlib.sha256(value.tobytes()).hexdigest() if isinstance(value, np.ndarray) else value

    graph = checkpoint.graph
    steps = [(type(step), *map(plain, vars(step).values())) for step in graph.operations]
    return graph.architecture, graph.context, steps, json.loads(checkpoint.tokenizer), checkpoint.text


def read_everything(path, **options):
    checkpoint = load(path, **options)
    for matrix in matrices(checkpoint.graph).values():
        matrix.read(0, matrix.rows)
    return checkpoint


def assert_matches(case, path=None, **options):
    """The graph gives transformers' logits, to float32 rounding."""
    checkpoint = load(path or case.path, **options)
    assert np.max(relative_errors(evaluate(checkpoint.graph, case.tokens).logits, case.logits)) < 1e-4
    return checkpoint


def assert_refused(path, *words, **options):
    with pytest.raises(CompileError) as caught:
        read_everything(path, **options)
    message = str(caught.value)
    # A temporary folder is named after its test, so a word could be found there by accident.
    assert all(word in message.replace(str(path), "PATH") for word in words), message
    assert len(message) < 1000
