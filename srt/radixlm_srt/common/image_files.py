"""Reads an image's file, within limits, as an upright picture in RGB. Pillow does the work."""

import io

from PIL import Image, ImageOps, UnidentifiedImageError

from .errors import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow reads many more, some by running other programs.
MAX_FILE_BYTES = 32 * 2**20
MAX_PIXELS = 2**26
WHITE = (255, 255, 255, 255)


def read_picture(file: bytes) -> Image.Image:
    """Decode a file, or its first frame. What is transparent becomes white."""
    check_file_size(len(file))
    too_large = f"The image has more than {MAX_PIXELS} pixels"
    try:
        picture = Image.open(io.BytesIO(file), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            raise RequestError(f"{too_large}: it is {picture.width} by {picture.height}")
        ImageOps.exif_transpose(picture, in_place=True)
        return in_rgb(picture)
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


def in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # `convert` alone would clip 16 bits, not scale them.
        picture = picture.convert("I").point(lambda value: value / 257).convert("L")
    if picture.has_transparency_data:
        background = Image.new("RGBA", picture.size, WHITE)
        picture = Image.alpha_composite(background, picture.convert("RGBA"))
    return picture.convert("RGB")


def as_file(picture: Image.Image) -> bytes:
    """A lossless file of a picture that is in memory. Equal pictures give equal files."""
    file = io.BytesIO()
    try:
        in_rgb(ImageOps.exif_transpose(picture)).save(file, "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise RequestError(f"The image cannot be read ({error})") from None
    return file.getvalue()
