"""Pictures come out as a person sees them, and bad ones are refused before they cost much."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFile

from jaxllm.errors import OverloadError, RequestError
from jaxllm.images import decoding
from jaxllm.images.reader import ImageReader
from jaxllm.images.sources import MediaAccess
from jaxllm.models.vision import gemma4, mistral3, qwen3_vl
from jaxllm.text.encoding import TooManyTokensError
from tests.vision import file_of, picture

RED, WHITE = [200, 30, 10], [255, 255, 255]
IDS = {"image_token_id": 1, "placeholder_id": 1}
PROCESSOR = mistral3.Processor(patch_size=2, merge_size=2, **IDS)


def seen(data):
    return np.asarray(decoding.decode(decoding.open_image(data)))


def reader(most_images=4):
    return ImageReader(PROCESSOR, MediaAccess(), most_images)


def claiming(width, height):
    """A PNG file of one pixel, whose header gives another size."""
    data = bytearray(file_of(picture(1, 1)))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [(2, np.fliplr), (3, lambda x: np.rot90(x, 2)), (6, lambda x: np.rot90(x, -1)), (8, np.rot90)],
)
def test_a_photo_is_turned_upright(format, orientation, upright):
    image, exif = picture(6, 9), Image.Exif()
    exif[0x0112] = orientation
    stored = seen(file_of(image, format, lossless=True))
    np.testing.assert_array_equal(
        seen(file_of(image, format, exif=exif, lossless=True)), upright(stored)
    )


def palette(**options):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([*RED, 0, 0, 0])
    return file_of(image, **options)


def two(mode, first, second, format="PNG", **options):
    image = Image.new(mode, (2, 1), first)
    image.putpixel((1, 0), second)
    return file_of(image, format, **options)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (two("RGBA", (*RED, 255), (0, 0, 0, 0)), [RED, WHITE]),
        (two("LA", (0, 128), (0, 0)), [[127] * 3, WHITE]),
        (two("RGB", tuple(RED), (0, 0, 0), transparency=(0, 0, 0)), [RED, WHITE]),
        (palette(), [RED, [0, 0, 0]]),
        (palette(transparency=1), [RED, WHITE]),
        (palette(format="GIF", transparency=1), [RED, WHITE]),
        (two("L", 77, 255), [[77] * 3, WHITE]),
        (two("1", 0, 1), [[0] * 3, WHITE]),
        (two("I;16", 77 * 257, 65_535), [[77] * 3, WHITE]),
        (two("CMYK", (0, 255, 255, 0), (0, 0, 0, 0), "TIFF"), [[255, 0, 0], WHITE]),
        (two("CMYK", (255, 0, 0, 0), (255, 0, 0, 0), "JPEG"), [[0, 255, 255]] * 2),
        (two("CMYK", 0, 0, "JPEG", icc_profile=b"not a profile"), [WHITE, WHITE]),
        (two("RGB", 0, 0, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xff"), [[0] * 3] * 2),
    ],
    ids=range(13),
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_mode_has_its_colours(data, expected):
    assert seen(data).tolist() == [expected]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "its format is none of PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "its format is none of"),
        (file_of(picture(99, 99))[:-200], "is broken: .*truncated"),
        (file_of(picture(99, 99), "JPEG")[:-200], "is broken: .*truncated"),
        (bytes(21 << 20), "over 20 MiB"),
        (5, "not a int"),
    ],
    ids=range(6),
)
def test_a_broken_image_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        reader().read([source], b"", 10_000)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([(9000, 8000)], "9,000 x 8,000 pixels"),
        ([(40_000, 1)], "32,768 on a side"),
        ([(60_000, 60_000)], "over 64,000,000 pixels"),
        ([(8000, 8000)] * 5, "256,000,000 pixels in all"),
        ([(1, 1)] * 6, "6 images; --limit-mm-per-prompt allows 5"),
        ([(900, 900)], "50626"),
    ],
)
def test_limits_are_checked_before_any_decoding(sizes, message, monkeypatch):
    sources = [claiming(1, 1), *(claiming(*size) for size in sizes)][-max(len(sizes), 2) :]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises((RequestError, TooManyTokensError), match=message):
        reader(5).read(sources, b"", 10_000)


def test_an_image_is_decoded_once_for_each_salt_and_what_is_held_is_bounded():
    own, data = reader(), file_of(picture(40, 40))
    first, again, other = (own.read([data], salt, 999)[0].tiles[0] for salt in (b"a", b"a", b"b"))
    assert first is again
    assert first.key != other.key
    own.most_held_bytes = first.patches.nbytes
    with pytest.raises(OverloadError, match="too many images"):
        own.read([data], b"c", 999)


def test_pictures_with_the_same_bytes_in_another_shape_have_other_keys():
    shapes = [Image.new("RGB", size) for size in ((8, 4), (4, 8))]
    assert len({image.tiles[0].key for image in reader().read(shapes, b"", 99)}) == 2


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([1, 3000, 10**5, 10**7]))
def test_no_tile_outgrows_the_towers_largest_program(height, width, area):
    sizes = {"patch_size": 16, "merge_size": 2, **IDS}
    processors = [mistral3.Processor(**sizes), gemma4.Processor(start_id=2, end_id=3, **sizes)]
    if max(height, width) <= 200 * min(height, width):
        processors.append(qwen3_vl.Processor(min_pixels=65_536, max_pixels=area, **sizes))
    for processor in processors:
        (tile,) = processor.plan(height, width).tiles
        assert 0 < processor.num_tokens(tile) <= processor.token_range[1]
