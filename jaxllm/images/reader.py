"""Turns a request's images into tiles. All limits are checked before any image is decoded."""

import contextlib
import hashlib
import math
import threading
import weakref
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cachetools
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from yarl import URL

from jaxllm.errors import OverloadError, RequestError
from jaxllm.images import decoding
from jaxllm.images.processor import ImagePlan, ImageProcessor
from jaxllm.images.sources import MediaAccess
from jaxllm.text.encoding import TooManyTokensError

MAX_TOTAL_PIXELS = 256_000_000  # of one request's images
CACHED_BYTES = 256 << 20  # of patches, so that a chat's next turn need not decode its images again


@dataclass(frozen=True, eq=False)
class Tile:
    key: bytes  # names its pixels, for the caches
    patches: NDArray[np.uint8]
    grid: tuple[int, int]  # its rows and columns of tokens

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class ProcessedImage(NamedTuple):
    plan: ImagePlan
    tiles: list[Tile]

    @property
    def num_bytes(self) -> int:
        return sum(tile.patches.nbytes for tile in self.tiles)


class ImageReader:
    """Thread-safe. Pillow releases the GIL while it decodes and resizes."""

    # A small file can become many MB of patches, so a server bounds what its requests hold.
    most_held_bytes = math.inf

    def __init__(self, processor: ImageProcessor, access: MediaAccess, most_images: float) -> None:
        self.processor, self._access, self._most_images = processor, access, most_images
        self._cache: MutableMapping[bytes, ProcessedImage] = cachetools.LRUCache(
            CACHED_BYTES, lambda image: image.num_bytes
        )
        self._held = weakref.WeakSet[Tile]()
        self._lock = threading.Lock()

    def read(self, sources: Sequence[Any], salt: bytes, most_tokens: float) -> list[ProcessedImage]:
        """Only requests with the same `salt` share anything that is cached."""
        if len(sources) > self._most_images:
            raise RequestError(
                f"the prompt has {len(sources):,} images; --limit-mm-per-prompt allows "
                f"{self._most_images:,}"
            )
        files = self._access.read_all(sources)
        images = list(map(decoding.open_image, files))
        if sum(image.width * image.height for image in images) > MAX_TOTAL_PIXELS:
            raise RequestError(f"the images have over {MAX_TOTAL_PIXELS:,} pixels in all")
        # A rotation, which only decoding may reveal, changes no count.
        tiles = [t for image in images for t in self.processor.plan(*image.size[::-1]).tiles]
        if (count := sum(map(self.processor.num_tokens, tiles))) > most_tokens:
            raise TooManyTokensError(count)
        # Each is dropped once it has been processed, since it keeps its pixels.
        return [self._process(file, images.pop(0), salt) for file in files]

    def readable(self, sources: Sequence[Any], salt: bytes) -> list[bool]:
        """Which of them `read` could take together. Where limits are passed, the latest are kept.

        Nothing is fetched or read from disk, so an image in an allowed place counts as readable.
        """
        verdicts, pixels = [False] * len(sources), 0
        for index in range(len(sources))[::-1][: int(min(self._most_images, len(sources)))]:
            with contextlib.suppress(RequestError):
                if not isinstance(file := self._access.locate(sources[index]), URL | Path):
                    image = decoding.open_image(file)
                    if (pixels := pixels + image.width * image.height) > MAX_TOTAL_PIXELS:
                        break
                    self._process(file, image, salt)
                verdicts[index] = True
        return verdicts

    def _process(self, file: Any, image: Image.Image, salt: bytes) -> ProcessedImage:
        decoded = None if isinstance(file, bytes) else decoding.decode(image)
        digest = hashlib.sha256(b"%d %b %a" % (len(salt), salt, decoded and decoded.size))
        digest.update(decoded.tobytes() if decoded else file)
        key, processor = digest.digest(), self.processor
        with self._lock:
            if key in self._cache:
                return self._cache[key]
            if self.most_held_bytes < math.inf and self._held_bytes() > self.most_held_bytes:
                raise OverloadError("the server is full: too many images are waiting; try again")
        decoded = decoded or decoding.decode(image)
        tiles = [
            Tile(key + b"%d" % index, processor.patches(tile), processor.grid(tile.size[::-1]))
            for index, tile in enumerate(processor.cut(decoded))
        ]
        processed = ProcessedImage(processor.plan(decoded.height, decoded.width), tiles)
        with self._lock:
            self._held.update(tiles)
            if processed.num_bytes <= CACHED_BYTES:
                self._cache[key] = processed
        return processed

    def _held_bytes(self) -> int:
        return sum(tile.patches.nbytes for tile in self._held)
