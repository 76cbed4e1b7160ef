"""Decodes an image to RGB, as a person sees it. Its size is checked from its header first."""

import contextlib
import io
from collections.abc import Iterator

from PIL import Image, ImageOps, UnidentifiedImageError

from jaxllm.errors import RequestError, first_line
from jaxllm.images.sources import check_bytes

# Pillow has many more, of which some are rarely audited and one runs Ghostscript.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 64_000_000
MAX_SIDE = 1 << 15  # resizing takes memory in proportion to each side


def open_image(source: object) -> Image.Image:
    """Reads only the header."""
    if isinstance(source, bytes):
        check_bytes(len(source))
        with _explained():
            source = Image.open(io.BytesIO(source), formats=FORMATS)
    if not isinstance(source, Image.Image):
        kind = type(source).__name__
        raise RequestError(f"an image must be a URL, a Path, bytes or a PIL image, not a {kind}")
    width, height = source.size
    if not 0 < width * height <= MAX_PIXELS or max(source.size) > MAX_SIDE:
        raise RequestError(
            f"an image has {width:,} x {height:,} pixels; the limit is {MAX_PIXELS:,} in all, and "
            f"{MAX_SIDE:,} on a side"
        )
    return source


def decode(image: Image.Image) -> Image.Image:
    """Returns its first frame, upright, and on white where it is transparent."""
    with _explained():
        image.load()
        with contextlib.suppress(Exception):  # viewers show a picture whose EXIF data is broken
            image = ImageOps.exif_transpose(image)
        if image.mode == "CMYK":
            image = _from_print(image)
        elif image.mode[0] in "IF":
            image = _to_8_bits(image)
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _from_print(image: Image.Image) -> Image.Image:
    """Inks have the colours that the file's profile gives them, if it has a valid one."""
    from PIL import ImageCms

    with contextlib.suppress(KeyError, ImageCms.PyCMSError):
        profile, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn all but the darkest greys white."""
    white = 1 if image.mode == "F" else 65_535
    return image.convert("F").point(lambda grey: grey * (255 / white) + 0.5).convert("L")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        formats = ", ".join(FORMATS)
        raise RequestError(f"an image is broken, or its format is none of {formats}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"an image has over {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # a decoder may fail in any way
        raise RequestError(f"an image is broken: {first_line(error)}") from None
