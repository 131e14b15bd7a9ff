"""From a file to the tower's patches, against transformers' processors."""

import base64
import io
import random
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies
from PIL import Image, ImageOps
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from qrun._options import BadValue
from qrun._vision.images import LARGEST_FILE, MOST_IMAGES, ImagePart, ImageReader
from qrun._vision.patches import patches
from qrun._vision.sizes import token_grid
from support.images import GEMMA, QWEN, data_url, noise, reference_processor, saved

EXACT = replace(QWEN, patch=4, least_pixels=64)  # leaves a side that is a multiple of 8 as it is
PHOTO = noise(16, 24)


def picture(source, vision=EXACT, most_tokens=4096, is_url=False):
    reader = ImageReader(vision, most_tokens)
    (counted,) = reader.count([ImagePart(source, "it", is_url)])
    decoded = reader.decode(counted)
    assert counted.tokens == decoded.rows * decoded.columns
    return decoded


def seen(source, **options):
    decoded = picture(source, **options)
    return np.frombuffer(decoded.pixels, np.uint8).reshape(decoded.rows * 8, decoded.columns * 8, 3)


def png_header(width, height):
    """A PNG that claims this size, and has next to no data."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(b"\0"), b"IEND"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@settings(max_examples=300, deadline=None, database=None)
@given(
    short=strategies.integers(1, 8000) | strategies.integers(1, 70),
    aspect=strategies.floats(1, 200) | strategies.floats(1, 2),
    most_tokens=strategies.sampled_from([1, 2, 7, 64, 256, 1024, 4096, 65536]),
    least_tokens=strategies.sampled_from([1, 4, 64]),
)
def test_sizes_are_the_references_wherever_those_fit(short, aspect, most_tokens, least_tokens):
    vision, long = replace(QWEN, least_pixels=least_tokens * 1024), int(short * aspect)
    most = min(vision.most_pixels, most_tokens * 1024)
    for height, width in ((short, long), (long, short)):
        rows, columns = token_grid(height, width, vision, most_tokens)
        want = [side // 32 for side in smart_resize(height, width, 32, min(vision.least_pixels, most), most)]
        assert 1 <= rows * columns <= most_tokens
        assert [rows, columns] == want or (want[0] * want[1] > most_tokens and rows <= want[0] and columns <= want[1])
        assert sorted(token_grid(width, height, vision, most_tokens)) == sorted((rows, columns))


@pytest.mark.parametrize(
    ("size", "most_tokens"), [((100, 171), 4096), ((9, 13), 4096), ((333, 200), 12), ((3, 500), 99)]
)
def test_qwens_patches_equal_its_processors(size, most_tokens):
    image = noise(*size)
    want = reference_processor(QWEN, most_tokens)(image, return_tensors="np")
    pixels, places = patches(picture(saved(image), QWEN, most_tokens), QWEN)
    np.testing.assert_array_equal(pixels, want["pixel_values"], strict=True)
    _, rows, columns = want["image_grid_thw"][0]
    blocks = [(row, column) for row in range(0, rows, 2) for column in range(0, columns, 2)]
    assert places.tolist() == [[r + i, c + j, rows, columns] for r, c in blocks for i in (0, 1) for j in (0, 1)]


@pytest.mark.parametrize("size", [(100, 171), (9, 13), (56, 56)])
def test_gemmas_patches_are_its_processors_pixels_at_their_places(size):
    image = noise(*size)
    (want,) = reference_processor(GEMMA)(image, return_tensors="np")["pixel_values"]
    pixels, places = patches(picture(image, GEMMA), GEMMA)
    cut = [want[:, 7 * row : 7 * row + 7, 7 * column : 7 * column + 7].ravel() for row, column, *_ in places]
    np.testing.assert_array_equal(pixels, np.stack(cut), strict=True)
    assert [tuple(place) for place in places[:, :2] // 4] == [each for each in np.ndindex(2, 2) for _ in range(16)]


def test_the_shared_checkpoints_pixels(shared):
    case = shared / "checkpoints/architectures/ct-mixed-qwen35-moe"
    vision = replace(EXACT, mean=[0.5] * 3, deviation=[0.5] * 3, most_pixels=4096)
    pixels, _ = patches(picture(case / "image.png", vision), vision)
    np.testing.assert_allclose(pixels, np.load(case / "expected.npz")["image_pixels"], rtol=0, atol=2e-7)


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "WEBP", "JPEG", "GIF", "AVIF"])
def test_each_ordinary_format_is_read(format):
    file = saved(PHOTO, format, lossless=True)
    want = PHOTO if format in ("PNG", "BMP", "TIFF", "WEBP") else Image.open(io.BytesIO(file)).convert("RGB")
    np.testing.assert_array_equal(seen(file), want)


@pytest.mark.parametrize("format", ["JPEG", "MPO", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        more = {"save_all": True, "append_images": [noise(8, 8)]} if format == "MPO" else {}
        file = saved(PHOTO, format, exif=exif, **more)
        want = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        assert want.size == ((16, 24) if orientation > 4 else (24, 16))
        np.testing.assert_array_equal(seen(file), want)
        np.testing.assert_array_equal(seen(Image.open(io.BytesIO(file))), want)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_broken_exif_is_passed_over():
    for exif in (b"Exif\0\0junk", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"):
        np.testing.assert_array_equal(seen(saved(PHOTO, exif=exif)), PHOTO)


def test_every_mode_becomes_rgb():
    grey = np.array(noise(16, 24, channels=1))
    grey[0, 0] = 255
    deep = grey.astype(np.uint16) * 257
    files = [saved(Image.fromarray(each)) for each in (grey, deep)]
    for each in (deep.astype(">u2"), deep.astype(np.int32), grey.astype(np.float32), grey.astype(np.float32) / 255):
        files.append(saved(Image.fromarray(each), "TIFF"))
    for file in files:
        np.testing.assert_array_equal(seen(file), np.dstack([grey] * 3))
    np.testing.assert_array_equal(seen(saved(Image.fromarray(grey > 99))), np.dstack([(grey > 99) * 255] * 3))
    palette = PHOTO.quantize(5)
    np.testing.assert_array_equal(seen(saved(palette)), np.reshape(palette.getpalette(), (-1, 3))[np.array(palette)])
    red = saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")
    np.testing.assert_allclose(seen(red), np.full((8, 8, 3), (255, 0, 0)), atol=2)


def test_what_is_transparent_is_shown_on_white():
    for channels in (4, 2):
        image = noise(16, 24, channels=channels)
        colour, alpha = np.array(image)[..., :-1], np.array(image)[..., -1:] / 255
        want = np.broadcast_to(colour * alpha + 255 * (1 - alpha), (16, 24, 3))
        np.testing.assert_allclose(seen(saved(image)), want, atol=1)
    for mode, format, key in (("P", "GIF", 0), ("P", "PNG", 0), ("RGB", "PNG", (0, 0, 0)), ("L", "PNG", 0)):
        assert (seen(saved(Image.new(mode, (8, 8)), format, transparency=key)) == 255).all()


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    np.testing.assert_array_equal(seen(saved(red, format, save_all=True, append_images=[blue], lossless=True)), red)


def test_the_digest_is_of_what_the_model_sees(tmp_path):
    PHOTO.save(tmp_path / "photo.bmp")
    text = base64.b64encode(file := saved(PHOTO)).decode()
    loose = "\r\n".join(text[i : i + 76] for i in range(0, len(text), 76)).rstrip("=").replace("+", "-")
    same = [PHOTO, file, bytearray(file), tmp_path / "photo.bmp", str(tmp_path / "photo.bmp"), f"DATA:;base64,{loose}"]
    assert len({picture(each).digest for each in same}) == 1
    others = [PHOTO, noise(16, 24, seed=1), Image.new("RGB", (16, 24)), Image.new("RGB", (24, 16))]
    assert len({picture(each).digest for each in others}) == 4


def test_a_long_data_url_is_read_whole():
    image = noise(640, 640)
    np.testing.assert_array_equal(seen(data_url(image).replace(",", ",\n"), most_tokens=6400, is_url=True), image)


REFUSED = {
    "empty": (b"", "damaged, or is not an image"),
    "text": (b"<svg/>", "PNG, JPEG"),
    "PostScript": (saved(PHOTO, "EPS"), "not an image in one of"),
    "another format": (saved(PHOTO, "PPM"), "not an image in one of"),
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC image.*JPEG"),
    "half a PNG": (saved(PHOTO)[:600], "damaged or truncated"),
    "half a JPEG": (saved(noise(64, 64), "JPEG")[:1500], "damaged or truncated"),
    "a changed byte": (saved(PHOTO)[:99] + b"?" + saved(PHOTO)[100:], "damaged or truncated"),
    "many pixels": (png_header(9000, 8000), "too large.*9000 x 8000"),
    "far more": (png_header(60000, 60000), "too large"),
    "thin": (png_header(1, 201), "1 x 201.*200 times"),
    "no pixels": (Image.new("RGB", (0, 0)), "0 x 0"),
    "not base64": ("data:image/png;base64,a$b", "not valid base64"),
    "not ASCII": ("data:image/png;base64,é\ud800", "not valid base64"),
    "no file": ("/no/such.png", "Cannot read the image '/no/such.png'"),
    "a number": (7, "must be a path"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_image_is_refused_with_the_cause(case):
    source, words = REFUSED[case]
    with pytest.raises(BadValue, match=words) as refusal:
        picture(source)
    assert refusal.value.name == "it"


def test_too_many_bytes_or_images_are_refused():
    for source in (bytes(LARGEST_FILE + 1), "data:;base64," + "A" * 2 * LARGEST_FILE):
        with pytest.raises(BadValue, match=r"too large.*32 MiB"):
            picture(source)
    with pytest.raises(BadValue, match="too many images: 101"):
        ImageReader(EXACT, 9).count([ImagePart(PHOTO, "it", False)] * (MOST_IMAGES + 1))


def test_a_url_or_a_client_names_no_file(tmp_path):
    PHOTO.save(path := tmp_path / "photo.png")
    for source in (str(path), path.as_uri()):
        for is_url, opens_files in ((True, True), (False, False)):
            with pytest.raises(BadValue, match="must be a data URL"):
                ImageReader(EXACT, 9, opens_files).count([ImagePart(source, "it", is_url)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_damage_anywhere_gives_an_image_or_a_refusal(format):
    file, chance, refused = saved(PHOTO, format), random.Random(format), 0
    for _ in range(40):
        place = chance.randrange(min(len(file), chance.choice([200, 9999])))
        for damaged in (
            file[:place],
            file[:place] + bytes([file[place] ^ 1 << chance.randrange(8)]) + file[place + 1 :],
        ):
            try:
                picture(damaged, most_tokens=16)
            except BadValue:
                refused += 1
    assert refused >= 30


def test_runs_of_image_tokens_are_matched_to_images():
    reader, wide, small = ImageReader(replace(EXACT, token=9), 64), PHOTO, noise(8, 16)

    def starts(ids, *images):
        return [each.start for each in reader.match(ids, [ImagePart(each, "it", False) for each in images], "ids")]

    assert starts([1, *[9] * 6, 2, 9, 9], wide, small) == [1, 8]
    assert starts([9] * 8, small, wide) == [0, 2]
    for ids, runs in (([1], []), ([9] * 7, [7]), ([9, 9, 1, *[9] * 6], [2, 6]), ([*[9] * 6, 1, 9, 9, 1, 9], [6, 2, 1])):
        with pytest.raises(BadValue) as refusal:
            starts(ids, wide, small)
        assert f"take [6, 2] tokens, but the runs of the image token 9 in ids have {runs}" in str(refusal.value)
