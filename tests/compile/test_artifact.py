import json
import mmap
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load, load_file

from qcompile import _weights_file
from qcompile._targets.lowered import Packed
from qrun import RunError
from qrun._artifact import MANIFEST, REPORT, SELF_TEST, TOKENIZER, WEIGHT_ALIGNMENT, Artifact, plan_file
from support.bundles import flip_byte


def weights_of(artifact):
    (path,) = (artifact / "weights").iterdir()
    return path


def edit_manifest(artifact, edit):
    manifest = json.loads((artifact / MANIFEST).read_text())
    edit(manifest)
    (artifact / MANIFEST).write_text(json.dumps(manifest))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.binary(min_size=1, max_size=600), min_size=1, max_size=12), min_size=1, max_size=5))
def test_the_safetensors_library_reads_back_every_piece(tensors):
    packed = {
        f"tensor {index} é": Packed(sum(map(len, pieces)), [lambda p=p: np.frombuffer(p, np.uint8) for p in pieces])
        for index, pieces in enumerate(tensors)
    }
    content = b"".join(_weights_file.contents(packed))
    assert len(content) == _weights_file.file_size(packed)
    loaded = load(content)
    for name, pieces in zip(packed, tensors, strict=True):
        assert loaded[name].tobytes() == b"".join(pieces) + bytes(-packed[name].size % WEIGHT_ALIGNMENT)


def test_a_tensor_that_packs_to_the_wrong_size_stops_the_writer():
    with pytest.raises(AssertionError, match="head was packed into 8 bytes"):
        list(_weights_file.contents({"head": Packed(12, [lambda: np.zeros(2, np.float32)])}))


def test_an_image_is_aligned_and_points_at_the_tensors(pristine):
    image = Artifact(pristine).image("cpu")
    content, tensors = image.weights.read_bytes()[image.data_start :], load_file(image.weights)
    assert image.data_start % mmap.PAGESIZE == 0
    assert image.tensors.keys() == tensors.keys()
    for name, (start, stop) in image.tensors.items():
        assert start % WEIGHT_ALIGNMENT == 0
        assert content[start:stop] == tensors[name].tobytes()


def test_every_file_is_checked_for_presence_and_size(artifact):
    files = [path for path in artifact.rglob("*") if path.is_file() and path.name != MANIFEST]
    assert len(files) >= 7
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content[:-1])
        with pytest.raises(RunError, match=f"{path.name} has {len(content) - 1} bytes instead of {len(content)}"):
            Artifact(artifact)
        path.unlink()
        with pytest.raises(RunError, match=f"{path.name} is missing"):
            Artifact(artifact)
        path.write_bytes(content)


@pytest.mark.parametrize("name", [REPORT, SELF_TEST, TOKENIZER, plan_file("cpu"), "targets/cpu/kernels/*"])
def test_small_files_are_hashed_on_opening(artifact, name):
    flip_byte(next(artifact.glob(name)), -1)
    with pytest.raises(RunError, match="has changed since it was compiled"):
        Artifact(artifact)


def test_weights_are_hashed_only_by_verify(artifact):
    flip_byte(weights_of(artifact), -300)
    opened = Artifact(artifact)
    with pytest.raises(RunError, match="safetensors has changed"):
        opened.verify()


def test_a_damaged_weights_header_is_refused_or_harmless(artifact):
    path, sound, refused = weights_of(artifact), Artifact(artifact).image("cpu"), 0
    opened, text_end = Artifact(artifact), len(path.read_bytes()[: sound.data_start].rstrip())
    for offset in [*range(8), *np.random.default_rng(0).integers(8, text_end, 120)]:
        flip_byte(path, offset)
        refused += 1
        with suppress(RunError):
            assert opened.image("cpu") == sound
            refused -= 1
        flip_byte(path, offset)
    assert refused > 100


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format=3), "has artifact format 3.*Upgrade qrun"),
        (lambda manifest: manifest.update(format=1), "has artifact format 1.*Compile the model again"),
        (lambda manifest: manifest.pop("format"), "is another program's"),
        (lambda manifest: manifest.pop("targets"), "manifest.json is incomplete"),
        (lambda manifest: manifest.update(files=[]), "manifest.json is incomplete"),
        (lambda manifest: manifest["files"].pop(SELF_TEST), "manifest.json is incomplete"),
        (lambda manifest: manifest["files"].update({"../x": {"size": 1, "sha256": ""}}), "outside the folder"),
        (lambda manifest: manifest.update(context=9999), "manifest.json has changed"),
        (lambda manifest: manifest.pop("sha256"), "manifest.json has changed"),
        (lambda manifest: manifest["files"][SELF_TEST].update(size=1), "manifest.json has changed"),
    ],
)
def test_a_bad_manifest(artifact, edit, message):
    edit_manifest(artifact, edit)
    with pytest.raises(RunError, match=message):
        Artifact(artifact)


def test_things_that_are_not_artifacts(tiny, artifact, tmp_path):
    with pytest.raises(RunError, match="does not exist"):
        Artifact(tmp_path / "nothing")
    for checkpoint in (tiny.path, tiny.path / "model.safetensors"):
        with pytest.raises(RunError, match=r"is not an artifact.*qcompile MODEL"):
            Artifact(checkpoint)
    with pytest.raises(RunError, match=r"compiled for cpu.*--target sm90"):
        Artifact(artifact).image("sm90")
    (artifact / MANIFEST).write_bytes(b'{"format": \xff')
    with pytest.raises(RunError, match="not valid JSON"):
        Artifact(artifact)
