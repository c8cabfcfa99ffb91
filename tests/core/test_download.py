import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from scatterzoo.core.download import fetch_file
from scatterzoo.core.errors import UserError

CONTENT = b"0123456789" * 20_000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if self.path == "/hang-up":
            return
        self.send_response(404 if self.path == "/gone" else 200)
        if self.path != "/cut-silently":
            self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()
        bodies = {"/good": CONTENT, "/changed": CONTENT[::-1]}
        self.wfile.write(bodies.get(self.path, CONTENT[:1000]))

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(server, tmp_path):
    def fetch(route="/good", **options):
        defaults = {
            "url": f"http://127.0.0.1:{server.server_port}{route}",
            "sha256": hashlib.sha256(CONTENT).hexdigest(),
            "data_dir": tmp_path / "data",
            "cache_dir": tmp_path / "cache",
        }
        return fetch_file("set/file.bin", **{**defaults, **options})

    return fetch


def test_callers_at_the_same_time_share_one_download(fetch, server, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(lambda _: fetch().read_bytes(), range(4)))
    assert contents == [CONTENT] * 4
    assert fetch() == tmp_path / "data/set/file.bin"
    assert server.requests == ["/good"]


def test_a_file_put_there_by_hand_is_used(fetch, server, tmp_path):
    (tmp_path / "data/set").mkdir(parents=True)
    (tmp_path / "data/set/file.bin").write_bytes(b"mine")
    assert fetch().read_bytes() == b"mine"
    assert server.requests == []


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        ("/cut", "cut off"),
        ("/cut-silently", "wrong checksum"),
        ("/changed", "wrong checksum"),
        ("/gone", "404"),
        ("/hang-up", "no connection"),
    ],
)
def test_a_bad_download_is_never_used(fetch, tmp_path, route, reason):
    with pytest.raises(UserError, match=reason) as caught:
        fetch(route)
    assert route in str(caught.value)
    assert f"save it as {tmp_path / 'data/set/file.bin'}" in str(caught.value)
    assert [path for path in (tmp_path / "data/set").iterdir() if path.suffix != ".lock"] == []
    assert fetch().read_bytes() == CONTENT


def test_the_cache_is_used_when_the_data_folder_cannot_be_written(fetch, server, tmp_path):
    (tmp_path / "data").write_text("a file in the way stops even root")
    path = fetch()
    assert path == fetch() == tmp_path / "cache/set/file.bin"
    assert len(server.requests) == 1

    path.write_bytes(CONTENT[:10])
    assert fetch().read_bytes() == CONTENT
    with pytest.raises(UserError, match="is writable"):
        fetch(cache_dir=tmp_path / "data")


def test_another_kind_of_checksum(fetch):
    assert fetch(sha256="md5:" + hashlib.md5(CONTENT).hexdigest()).read_bytes() == CONTENT
