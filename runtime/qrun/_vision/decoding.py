"""An image file's size and pixels. Only this module imports Pillow, and it is imported when an image comes."""

import hashlib
import io
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, UnidentifiedImageError, features

from qrun._options import BadValue
from qrun._vision.settings import Picture, VisionSettings
from qrun._vision.sizes import token_grid

MOST_PIXELS = 1 << 26  # a phone's 64 megapixels fit
MOST_ASPECT = 200  # as in Qwen's processor

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", *["AVIF"] * bool(features.check("avif")))
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis", b"mif1", b"msf1")
_RESAMPLING = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def count_tokens(source: object, name: str, settings: VisionSettings, most_tokens: int) -> int:
    """From the header alone. `source` is a file's bytes or a PIL image."""
    with _faults(source, name):
        image = _open(source, name)
        rows, columns = token_grid(image.height, image.width, settings, most_tokens)
        if image is not source:
            image.verify()  # a PNG's checksums, which decoding does not read
    return rows * columns


def decode(source: object, name: str, settings: VisionSettings, most_tokens: int) -> Picture:
    """The first frame, upright and at the size of its tokens. The picture's start is left at 0."""
    with _faults(source, name):
        image = _open(source, name)
        size = sorted(image.size)
        image.load()
        if sorted(image.size) != size:
            raise ValueError("its size is not what its header says")
        turn = _turn(image)
        image = _as_rgb(image)
        if turn is not None:
            image = image.transpose(turn)
        rows, columns = token_grid(image.height, image.width, settings, most_tokens)
        unit = settings.patch * settings.merge
        pixels = image.resize((columns * unit, rows * unit), _RESAMPLING[settings.resample]).tobytes()
    digest = hashlib.sha256(f"{rows} {columns} ".encode())
    digest.update(pixels)
    return Picture(0, rows, columns, pixels, digest.digest())


def _open(source: object, name: str) -> Image.Image:
    image = Image.open(io.BytesIO(source), formats=_FORMATS) if isinstance(source, bytes) else source
    if not isinstance(image, Image.Image):
        raise BadValue(f"{name} must be a path, a file's bytes or a PIL image, not {reprlib.repr(source)}.", name)
    width, height = image.size
    if width * height > MOST_PIXELS:
        raise _too_large(name, f"{width} x {height}")
    if not width * height or max(width, height) > MOST_ASPECT * min(width, height):
        raise BadValue(
            f"{name} is an image of {width} x {height} pixels, but one side may be at most {MOST_ASPECT} times the "
            "other. Crop it, or send it in parts.",
            name,
        )
    return image


def _too_large(name: str, pixels: str) -> BadValue:
    return BadValue(f"{name} is too large: the image has {pixels} pixels, and {MOST_PIXELS:,} fit. Shrink it.", name)


@contextmanager
def _faults(source: object, name: str) -> Iterator[None]:
    try:
        yield
    except BadValue:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large(name, f"over {Image.MAX_IMAGE_PIXELS:,}") from None
    except UnidentifiedImageError:
        if isinstance(source, bytes) and source[4:8] == b"ftyp" and source[8:12] in _HEIC_BRANDS:
            raise BadValue(f"{name} is a HEIC image, which cannot be read. Convert it to JPEG.", name) from None
        raise BadValue(f"{name} is damaged, or is not an image in one of {', '.join(_FORMATS)}.", name) from None
    except MemoryError:
        raise BadValue(f"{name} is too large: memory ran out while the image was decoded. Shrink it.", name) from None
    except Exception as error:  # each of Pillow's readers fails in its own ways
        raise BadValue(f"{name} is a damaged or truncated image ({error!s:.200}). Save it again.", name) from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # viewers show a photo whose EXIF is broken
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return _as_grey(image).convert("RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _as_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves a 16-bit image white."""
    if image.mode.startswith("I;16"):
        return image.convert("I").point(lambda value: value / 256).convert("L")
    image = image.convert("F")  # these modes have no fixed range
    brightest = image.getextrema()[1]
    assert isinstance(brightest, float)
    scale = 255 / max(brightest, 1) if brightest <= 1 or brightest > 255 else 1
    return image.point(lambda value: value * scale + 0.5).convert("L")
