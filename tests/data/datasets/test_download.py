import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kit.data import load
from kit.data.datasets import catalogue
from kit.errors import KitError
from tests.data.files import assert_is_the_small_set, gzipped_idx

FILES = gzipped_idx()


class Mirror(BaseHTTPRequestHandler):
    """The first part of the path says how to behave."""

    def do_GET(self):
        _, manner, name = self.path.split("/")
        self.server.requests.append(name)
        if manner == "missing":
            return self.send_error(404)
        body = FILES[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"good": body, "altered": body[::-1]}.get(manner, body[:10]))
        if manner == "stalled":
            self.server.over.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def serve(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.requests, server.over = [], threading.Event()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def mnist_from(*manners):
        mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{manner}/" for manner in manners)
        files = [
            catalogue.Remote(n, mirrors, "sha256", hashlib.sha256(b).hexdigest()) for n, b in FILES.items()
        ]
        monkeypatch.setitem(catalogue.DATASETS, "mnist", replace(catalogue.MNIST, files=tuple(files)))
        monkeypatch.delenv("KIT_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return server.requests

    yield mnist_from
    server.over.set()
    server.shutdown()
    server.server_close()


def test_downloads_once_with_a_bar_and_then_only_what_is_missing(serve, tmp_path, capsys):
    requests = serve("good")
    assert_is_the_small_set(load("mnist"))
    assert "100%" in capsys.readouterr().err
    (tmp_path / "cache/kit/mnist" / requests[1]).unlink()
    assert_is_the_small_set(load("mnist"))
    assert requests == [*FILES, requests[1]]


def test_the_next_mirror_is_tried(serve):
    serve("missing", "altered", "good")
    assert_is_the_small_set(load("mnist"))


@pytest.mark.parametrize(
    ("manner", "cause"),
    [
        ("cut", "cut off after 10 of"),
        ("altered", "wrong checksum"),
        ("missing", "404"),
        ("stalled", "timed out"),
    ],
)
def test_a_failed_download_names_its_cause_and_leaves_nothing(serve, monkeypatch, tmp_path, manner, cause):
    serve(manner)
    if manner == "stalled":
        monkeypatch.setattr(catalogue, "SILENCE_SECONDS", 0.2)
    with pytest.raises(KitError, match=f"(?s)train-images.*{cause}.*On Kaggle"):
        load("mnist")
    assert not list((tmp_path / "cache/kit/mnist").iterdir())


def test_offline_sends_no_request(serve, monkeypatch):
    requests = serve("good")
    monkeypatch.setenv("KIT_OFFLINE", "1")
    with pytest.raises(KitError, match="KIT_OFFLINE"):
        load("mnist")
    assert not requests
