"""Reads the URLs that a request names, as far as --allowed-media-domains and --allowed-local-media-path let it."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, urljoin, urlsplit

from nybble.app.chat.images import MAX_IMAGE_BYTES, too_many_bytes
from nybble.engine.options import EngineOptions
from nybble.errors import RequestError

if TYPE_CHECKING:
    from aiohttp import ClientSession
    from yarl import URL

# These two are for all of a request's URLs together.
TIMEOUT_S = 20
MAX_TOTAL_BYTES = 128 * 2**20
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 2**14
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"User-Agent": "nybble", "Accept-Encoding": "identity"}
URL_SIGNS = "%/?:@!$&'()*+,;=[]"
SEND_IT = "Send the image as base64"


def read_urls(names: Mapping[str, str], options: EngineOptions, param: str) -> dict[str, bytes]:
    """`names` has what errors call each URL. None is read unless all are allowed."""
    if not names:
        return {}
    reader = UrlReader(options, param)
    allowed = [(reader.allowed(url, name), name) for url, name in names.items()]
    with ThreadPoolExecutor(1) as thread:  # the caller's may be running an event loop, as a notebook's does
        return dict(zip(names, thread.submit(asyncio.run, reader.read_all(allowed)).result(), strict=True))


def _as_written(text: str) -> URL:
    """yarl would undo escapes that are not needed, and the signature of a signed URL covers them."""
    from yarl import URL

    url, written = URL(text), urlsplit(text)
    path, query = (quote(part, safe=URL_SIGNS) for part in (written.path, written.query))
    return URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


class UrlReader:
    def __init__(self, options: EngineOptions, param: str) -> None:
        self._hosts, self._folder = options.allowed_media_domains or (), options.allowed_local_media_path
        self._param, self._num_bytes = param, 0

    def allowed(self, text: str, name: str) -> URL | Path:
        """What is checked is the very object that is opened, so no two parsers can disagree about its host."""
        try:
            if len(text) > MAX_URL_LENGTH:
                raise ValueError("it is too long")
            url = _as_written(text.strip())
            return self._allowed_path(url, name) if url.scheme == "file" else self._allowed_url(url, name)
        except ValueError as error:
            raise self._error(f"{name} has a URL that is not valid: {str(error)[:200]}.") from None

    async def read_all(self, places: list[tuple[URL | Path, str]]) -> list[bytes]:
        from aiohttp import ClientSession, DummyCookieJar

        async with ClientSession(headers=HEADERS, cookie_jar=DummyCookieJar(), auto_decompress=False) as session:
            tasks = [asyncio.create_task(self._read(session, place, name)) for place, name in places]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    def _allowed_url(self, url: URL, name: str) -> URL:
        if url.scheme not in ("http", "https") or not url.host:
            raise self._error(f"{name} has a URL that is not http://HOST/… or https://HOST/…. {SEND_IT}.")
        if "@" in url.raw_authority:
            raise self._error(f"{name} has a URL with a user name or a password. {SEND_IT}.")
        spellings = {url.host, url.raw_host, url.host_subcomponent, f"{url.host_subcomponent}:{url.port}"}
        if spellings.isdisjoint(self._hosts):
            raise self._error(
                f"{name} is at {url.host[:200]!r}, and nothing is fetched from a host unless --allowed-media-domains "
                f"names it. {SEND_IT}, or allow that host."
            )
        return url

    def _allowed_path(self, url: URL, name: str) -> Path:
        if self._folder and url.host in (None, "localhost"):
            path = Path(os.path.realpath(url.path))
            if path.is_relative_to(self._folder):
                return path
        raise self._error(f"{name} names a file that is not within --allowed-local-media-path. {SEND_IT}.")

    async def _read(self, session: ClientSession, place: URL | Path, name: str) -> bytes:
        from aiohttp import ClientError

        if isinstance(place, Path):
            return self._read_file(place, name)
        try:
            async with asyncio.timeout(TIMEOUT_S):
                return await self._fetch(session, place, name)
        except TimeoutError:
            raise self._error(f"{name} did not arrive from {place.host} within {TIMEOUT_S} s. {SEND_IT}.") from None
        except (ClientError, ValueError) as error:
            raise self._error(f"{name} cannot be fetched: {str(error)[:200]}. {SEND_IT}.") from None

    def _read_file(self, path: Path, name: str) -> bytes:
        try:
            if not path.is_file():  # to open a pipe would wait for ever
                raise self._error(f"{name} names a file that does not exist.")
            size = path.stat().st_size
            self._count(size, size, name)
            return path.read_bytes()
        except OSError as error:
            raise self._error(f"{name} cannot be read: {error.strerror}.") from None

    async def _fetch(self, session: ClientSession, url: URL, name: str) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in REDIRECTS and "Location" in response.headers:
                    target = _as_written(urljoin(str(url), response.headers["Location"]))
                    url = self._allowed_url(target, f"{name}, after a redirect,")
                    continue
                if response.status != 200:
                    raise self._error(f"{name} cannot be fetched: {url.host} answers with status {response.status}.")
                self._count(0, response.content_length or 0, name)
                data = bytearray()
                async for piece in response.content.iter_any():
                    data += piece
                    self._count(len(piece), len(data), name)
                return bytes(data)
        raise self._error(f"{name} cannot be fetched: its URL redirects more than {MAX_REDIRECTS} times.")

    def _count(self, num_new_bytes: int, file_bytes: int, name: str) -> None:
        self._num_bytes += num_new_bytes
        if file_bytes > MAX_IMAGE_BYTES:
            raise too_many_bytes(name, self._param)
        if self._num_bytes > MAX_TOTAL_BYTES:
            raise self._error(f"The images that a request names may take {MAX_TOTAL_BYTES >> 20} MiB together.")

    def _error(self, message: str) -> RequestError:
        return RequestError(message, self._param)
