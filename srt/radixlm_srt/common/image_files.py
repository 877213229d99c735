"""Reads an image's file, within limits, as an upright picture in RGB. Pillow does the work."""

import io
from contextlib import suppress

from PIL import Image, ImageOps, UnidentifiedImageError

from .errors import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow reads many more, some by running other programs.
MAX_FILE_BYTES = 32 * 2**20
MAX_PIXELS = 2**26
UNBOUNDED_MODES = ("I", "F")  # what Pillow makes of an array of wide integers, or of floats
WHITE = (255, 255, 255, 255)


def read_picture(file: bytes) -> Image.Image:
    """Decode a file, or its first frame. What is transparent becomes white."""
    check_file_size(len(file))
    too_large = f"The image has more than {MAX_PIXELS} pixels"
    try:
        picture = Image.open(io.BytesIO(file), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise RequestError(f"{too_large}: it is {picture.width} by {picture.height}")
        picture.load()
        return _upright_in_rgb(picture)
    except RequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise RequestError(too_large) from None
    except UnidentifiedImageError:
        raise RequestError("The image is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise RequestError(f"The image's file is damaged ({error})") from None


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RequestError(f"The image's file is over {MAX_FILE_BYTES // 2**20} MiB")


def _upright_in_rgb(picture: Image.Image) -> Image.Image:
    """It may change ``picture``, which must be loaded."""
    # Pillow turns the picture first, and then rewrites the EXIF, which fails at any odd field.
    with suppress(Exception):
        ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # `convert` alone would clip 16 bits, not scale them.
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, WHITE)
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    return picture.convert("RGB")


def as_file(picture: Image.Image) -> bytes:
    """A lossless file of a picture that is in memory. Equal pictures give equal files."""
    if picture.mode in UNBOUNDED_MODES:
        message = f"The image's mode {picture.mode} has no set white. Give it 8 or 16 bits"
        raise RequestError(message)
    file = io.BytesIO()
    try:
        _upright_in_rgb(picture.copy()).save(file, "PNG", compress_level=1)
    except Exception as error:  # Pillow only asserts that the picture's file is still open.
        cause = str(error) or "its file was closed before it was loaded"
        raise RequestError(f"The image cannot be read ({cause})") from None
    return file.getvalue()
