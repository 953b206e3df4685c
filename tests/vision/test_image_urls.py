"""URLs and paths in a request, against a server and a folder of the tests' own."""

import asyncio
import os
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

import pytest

from nybble import RequestError
from nybble.app.chat import image_urls
from nybble.engine.options import EngineOptions
from nybble.errors import OptionError
from tests.vision.test_image_files import PIXELS, read, saved

PNG = saved(PIXELS)
ALLOWED = {"allowed_media_domains": ["127.0.0.1"]}


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/moved": 302, "/loop": 307, "/missing": 404}.get(path, 200))
        self.send_header("Location", unquote(target) or "/loop")
        if path == "/huge":
            self.send_header("Content-Length", str(10**12))
        self.end_headers()
        with suppress(OSError):  # the client hangs up
            self.wfile.write(PNG)
            while path == "/endless":
                self.wfile.write(bytes(2**16))
            if path in ("/stalled", "/huge"):
                self.rfile.read(1)

    def log_message(self, *_):
        pass


@contextmanager
def picture_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def host():
    with picture_server() as server:
        yield server


def test_by_default_nothing_is_fetched_or_opened(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for given, message in ((host.url, "--allowed-media-domains"), (path.as_uri(), "--allowed-local"), (str(path), "")):
        with pytest.raises(RequestError, match=message or "no path is opened"):
            read(given)
    assert not host.seen


def test_an_allowed_host_is_fetched_from(host):
    async def within_a_loop():
        return read(f"{host.url}/moved?/a.png", **ALLOWED)

    assert asyncio.run(within_a_loop()).data == PNG and host.seen == ["/moved?/a.png", "/a.png"]
    assert read(host.url.upper(), allowed_media_domains=f"127.0.0.1:{host.server_port}").data == PNG


def test_a_signed_url_is_asked_for_as_it_was_written(host):
    signed = "/a%3Ab%7e.png?key=a%2Fb%3Ac&signature=%2b%3D~"
    for path in (signed, f"/moved?{quote(signed)}", "/é b.png#part"):
        assert read(host.url + path, **ALLOWED).data == PNG
    assert host.seen == [signed, f"/moved?{quote(signed)}", signed, "/%C3%A9%20b.png"]


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("http://localhost:{port}/", "127.0.0.1"),
        ("http://127.0.0.1:{port}/", "127.0.0 27.0.0.1 127.0.0.11 127.0.0.1:1"),
        ("http://localhost@127.0.0.1:{port}/", "localhost"),
        ("http://localhost:80@127.0.0.1:{port}/", "localhost"),
        ("http://127.0.0.1:{port}\\@localhost:{port}/", "localhost"),
        ("http://127.0.0.1:{port}#@localhost/", "localhost"),
        ("http://user:secret@127.0.0.1:{port}/", "127.0.0.1"),
        ("ftp://127.0.0.1:{port}/", "127.0.0.1"),
        ("http://127.0.0.1:port/", "127.0.0.1"),
    ],
)
def test_no_other_host_is_asked(host, url, allowed):
    with pytest.raises(RequestError, match=r"--allowed-media-domains|has a URL"):
        read(url.format(port=host.server_port), allowed_media_domains=allowed)
    assert not host.seen


def test_a_redirect_leads_only_to_an_allowed_host(host, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for target in (f"http://localhost:{host.server_port}/a.png", f"//localhost:{host.server_port}/a", path.as_uri()):
        with pytest.raises(RequestError, match="after a redirect"):
            read(f"{host.url}/moved?{target}", **ALLOWED, allowed_local_media_path=tmp_path)
    assert len(host.seen) == 3


@pytest.mark.parametrize(
    ("path", "message"),
    [("missing", "status 404"), ("loop", "more than 5 times"), ("huge", "64 MiB"), ("endless", "64 MiB")],
)
def test_a_fetch_that_fails_says_why(host, path, message):
    with pytest.raises(RequestError, match=message):
        read(f"{host.url}/{path}", **ALLOWED)


def test_time_and_bytes_are_limited_for_the_whole_request(host, monkeypatch):
    monkeypatch.setattr(image_urls, "MAX_TOTAL_BYTES", 2 * len(PNG))
    with pytest.raises(RequestError, match="together"):
        image_urls.read_urls({f"{host.url}/{name}": name for name in "abc"}, EngineOptions(**ALLOWED), "messages")
    monkeypatch.setattr(image_urls, "TIMEOUT_S", 0.05)
    with pytest.raises(RequestError, match="did not arrive"):
        read(f"{host.url}/stalled", **ALLOWED)


def test_no_path_leads_out_of_the_allowed_folder(tmp_path):
    folder, beside = tmp_path / "media", tmp_path / "media-private"
    for parent in (folder, beside):
        parent.mkdir()
        (parent / "a b.png").write_bytes(PNG)
    (folder / "link").symlink_to(beside)
    os.mkfifo(folder / "pipe")
    assert read((folder / "a b.png").as_uri(), allowed_local_media_path=folder).data == PNG
    outside = ["-private/a b.png", "-private/none", "/link/a b.png", "/../media-private/a b.png", "/%2e%2e%2fnone"]
    for ending in [*outside, "/pipe", "/none", "/%00"]:
        with pytest.raises(RequestError, match="not within" if ending in outside else "not exist|not valid"):
            read(folder.as_uri() + ending, allowed_local_media_path=folder)


def test_the_options_as_people_write_them(tmp_path):
    for given in (["b.org", "A.org"], "a.org,b.org", "a.org b.org", '["a.org", "b.org"]', ['["a.org","b.org"]']):
        assert EngineOptions(allowed_media_domains=given).allowed_media_domains == ("a.org", "b.org")
    assert EngineOptions(allowed_media_domains="[]", allowed_local_media_path="") == EngineOptions()
    for given in ("https://a.org", "*", "*.a.org"):
        with pytest.raises(OptionError, match="no scheme or pattern"):
            EngineOptions(allowed_media_domains=given)
    with pytest.raises(OptionError, match="must be a folder"):
        EngineOptions(allowed_local_media_path=tmp_path / "none")
