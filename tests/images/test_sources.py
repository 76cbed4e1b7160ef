"""An image is fetched or read only from where the operator allows. All hosts here are our own."""

import base64
import contextlib
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jaxllm.errors import JaxllmError, RequestError
from jaxllm.images import sources
from jaxllm.images.sources import MediaAccess
from jaxllm.options import EngineOptions


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        name, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "gone": 404}.get(name, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"pixels")
            while name in ("endless", "slow"):
                self.wfile.write(bytes(1 << 20 if name == "endless" else 1))
                time.sleep(0 if name == "endless" else 0.05)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.name = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with host() as allowed, host() as other:
        yield allowed, other


def test_data_urls_work_as_clients_write_them():
    data = b"\xfb\xff pixels"
    plain, safe = base64.b64encode(data).decode(), base64.urlsafe_b64encode(data).decode()
    contents = [
        plain,
        plain.rstrip("="),
        safe,
        f"{plain[:4]}\r\n{plain[4:]}",
        plain.replace("+", "%2B"),
    ]
    urls = [*(f"data:image/png;base64,{own}" for own in contents), "DATA:,%FB%FF%20pixels"]
    assert MediaAccess().read_all(urls) == [data] * 6
    with pytest.raises(RequestError, match="not valid base64"):
        MediaAccess().read_all(["data:;base64,a"])


def test_an_allowed_host_is_fetched_from_through_its_redirects(hosts):
    name = hosts[0].name
    urls = [f"http://{name}/a", f"http://{name}/to?/b", f"http://{name}/a"]
    assert MediaAccess((name,)).read_all(urls) == [b"pixels"] * 3
    assert MediaAccess(("127.0.0.1",)).read_all(urls[:1]) == [b"pixels"]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://{other}/a", "not among --allowed-media-domains"),
        ("http://{allowed}@{other}/a", "not among"),
        ("http://{other}/#@{allowed}", "not among"),
        ("http://{allowed}/to?http://{other}/a", "not among"),
        ("http://{allowed}/to?//{other}/a", "not among"),
        ("http://{allowed}/to?file://{file}", "must be data:, http"),
        ("ftp://{allowed}/a", "must be data:, http"),
        ("{file}", "must be data:, http"),
        ("http://[", "not a valid URL"),
        ("http://{allowed}/loop", "redirected more than 5 times"),
        ("http://{allowed}/gone", "status 404"),
        ("http://{allowed}/endless", "over 20 MiB"),
        ("https://{allowed}/a", "cannot be fetched"),
    ],
)
def test_no_other_host_is_reached(hosts, tmp_path, url, message):
    (file := tmp_path / "a.png").write_bytes(b"pixels")
    url = url.format(allowed=hosts[0].name, other=hosts[1].name, file=file)
    with pytest.raises(RequestError, match=message):
        MediaAccess((hosts[0].name,), tmp_path).read_all([url])
    assert not hosts[1].paths


def test_nothing_is_fetched_or_read_by_default(hosts, tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"pixels")
    options = EngineOptions(allowed_local_media_path="")
    access = MediaAccess(options.allowed_media_domains, options.media_folder)
    for url, flag in ((f"http://{hosts[1].name}/a", "domains"), (file.as_uri(), "path is set")):
        with pytest.raises(RequestError, match=flag):
            access.read_all([url])
    assert not hosts[1].paths
    assert access.read_all([file]) == [b"pixels"]


def test_a_download_that_never_ends_is_given_up(hosts, monkeypatch):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.3)
    with pytest.raises(RequestError, match="not fetched within"):
        MediaAccess((hosts[0].name,)).read_all([f"http://{hosts[0].name}/slow"])


def test_only_files_under_the_folder_are_read(tmp_path):
    (folder := tmp_path / "media").mkdir()
    (tmp_path / "media-private").mkdir()
    (secret := tmp_path / "media-private/a.png").write_bytes(b"secret")
    (folder / "a b.png").write_bytes(b"pixels")
    (folder / "link.png").symlink_to(secret)
    os.mkfifo(folder / "pipe")
    access, root = MediaAccess(folder=folder), folder.as_uri()
    assert access.read_all([(folder / "a b.png").as_uri()]) == [b"pixels"]
    outside = ["link.png", "../media-private/a.png", "%2e%2e/media-private/a.png", "../no", "a%00"]
    for url in [secret.as_uri(), *(f"{root}/{name}" for name in outside)]:
        with pytest.raises(RequestError, match="is outside"):
            access.read_all([url])
    for name in ("pipe", "absent", "n" * 999):
        with pytest.raises(RequestError, match=r"is not a file|cannot read"):
            access.read_all([f"{root}/{name}"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_media_domains": ["https://a.example"]}, "host names, with no scheme"),
        ({"allowed_media_domains": "*"}, "host names"),
        ({"allowed_local_media_path": "no/such/folder"}, "must be a folder"),
        ({"limit_mm_per_prompt": '{"images": 2}'}, "'images' is not supported"),
        ({"limit_mm_per_prompt": {"image": -1}}, "the least is 0"),
        ({"mm_processor_kwargs": "[1]"}, "a JSON object"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(JaxllmError, match=message):
        EngineOptions(**options)
