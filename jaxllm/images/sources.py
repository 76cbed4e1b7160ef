"""Gets an image's bytes. Nothing is fetched or read unless the operator has allowed its place."""

import asyncio
import base64
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from yarl import URL

from jaxllm.errors import RequestError, brief, first_line

MAX_BYTES = 20 << 20  # of one image's file
MAX_TOTAL_BYTES = 64 << 20  # of those that one request has fetched or read
FETCH_SECONDS = 10  # for all of a request's downloads
MAX_REDIRECTS = 5
REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(frozen=True)
class MediaAccess:
    domains: tuple[str, ...] = ()  # each a host, or a host and a port
    folder: Path | None = None

    def read_all(self, sources: Sequence[Any]) -> list[Any]:
        """Replaces each URL or path by its file's bytes. Other sources stay as they are.

        A string may be a client's, and is held to the rules. Only Python code can give a Path.
        """
        allowance = _Allowance()
        places = map(self.locate, sources)
        files = [_read_file(own, allowance) if isinstance(own, Path) else own for own in places]
        if remote := [file for file in files if isinstance(file, URL)]:
            with ThreadPoolExecutor(1) as thread:  # this one may have a running loop
                fetched = thread.submit(asyncio.run, self._fetch_all(remote, allowance)).result()
            files = [fetched[file] if isinstance(file, URL) else file for file in files]
        return files

    def locate(self, source: Any) -> Any:
        """Returns a data URL's bytes, or the checked URL or Path of an image that is elsewhere."""
        if isinstance(source, os.PathLike):
            return Path(source)
        if not isinstance(source, str):
            return source
        if source[:5].lower() == "data:":
            return _decode_data_url(source)
        url = _parse(source)
        return self._allowed_path(url) if url.scheme == "file" else self._allowed_url(url)

    def _allowed_path(self, url: URL) -> Path:
        """The error is the same whether or not the file exists."""
        if self.folder is None:
            raise RequestError("local files are not read unless --allowed-local-media-path is set")
        path = Path(os.path.realpath(url.path)) if "\0" not in url.path else Path()
        if url.host not in (None, "localhost") or not path.is_relative_to(self.folder.resolve()):
            raise RequestError(f"{brief(str(url))} is outside --allowed-local-media-path")
        return path

    def _allowed_url(self, url: URL) -> URL:
        """The very object that is checked is what the client library connects by."""
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise RequestError(
                f"an image's URL must be data:, http(s): or file:, not {brief(str(url))}"
            )
        if not {url.raw_host, url.host, f"{url.raw_host}:{url.port}"} & {*self.domains}:
            raise RequestError(
                f"images are not fetched from {brief(url.raw_host)}, which is not among "
                "--allowed-media-domains; send the image as a data URL"
            )
        return url

    async def _fetch_all(self, urls: list[URL], allowance: "_Allowance") -> dict[URL, bytes]:
        import aiohttp  # which is slow to import

        # A compressed reply could grow without bound, and an image's file is compressed already.
        headers = {"Accept-Encoding": "identity", "User-Agent": "jaxllm"}
        session = aiohttp.ClientSession(
            headers=headers, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
        )
        try:
            async with session, asyncio.timeout(FETCH_SECONDS):
                distinct = list(dict.fromkeys(urls))
                files = await asyncio.gather(
                    *(self._fetch(session, u, allowance) for u in distinct)
                )
                return dict(zip(distinct, files, strict=True))
        except TimeoutError:
            raise RequestError(f"the images were not fetched within {FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, UnicodeError) as error:
            raise RequestError(f"an image cannot be fetched: {first_line(error)}") from None

    async def _fetch(self, session: Any, url: URL, allowance: "_Allowance") -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in REDIRECTS and "Location" in response.headers:
                    url = self._allowed_url(url.join(_parse(response.headers["Location"])))
                    continue
                if response.status != 200:
                    raise RequestError(f"{brief(str(url))} answered with status {response.status}")
                check_bytes(response.content_length or 0)
                data = bytearray()
                async for part in response.content.iter_any():
                    data += part
                    check_bytes(len(data))
                    allowance.take(len(part))
                return bytes(data)
        raise RequestError(f"an image's URL is redirected more than {MAX_REDIRECTS} times")


class _Allowance:
    """The bytes that a request may still have fetched or read."""

    def __init__(self) -> None:
        self._left = MAX_TOTAL_BYTES

    def take(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise RequestError(f"the images' files have over {MAX_TOTAL_BYTES >> 20} MiB in all")


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise RequestError(f"an image's file has over {MAX_BYTES >> 20} MiB")


def _parse(text: str) -> URL:
    try:
        return URL(text)
    except ValueError:
        raise RequestError(f"{brief(text)} is not a valid URL") from None


def _decode_data_url(url: str) -> bytes:
    """The media type is ignored, since clients often state a wrong one."""
    header, _, content = url.partition(",")
    try:
        data = unquote_to_bytes(content)
        if header.lower().endswith(";base64"):  # it may lack its padding, or be URL-safe
            data = base64.b64decode(data + b"==", altchars=b"-_")
    except ValueError:
        raise RequestError("an image's data URL is not valid base64") from None
    return data


def _read_file(path: Path, allowance: _Allowance) -> bytes:
    try:
        if not path.is_file():  # a pipe would never end
            raise RequestError(f"{brief(str(path))} is not a file")
        check_bytes(size := path.stat().st_size)
        allowance.take(size)
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read {brief(str(path))}: {error.strerror}") from None
