import dataclasses
import hashlib
import http.server
import socket
import threading
from unittest import mock

import pytest
from helpers import write_images

from jaxbil import DataError, load_dataset
from jaxbil.classifiers.datasets.catalog import IDX_FILES, SOURCES


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves /good/, /html/, /cut/, /gone/ and /busy/ on loopback. `use` makes some of them MNIST's mirrors."""
    served = tmp_path / "served"
    write_images(served)
    monkeypatch.setattr("pooch.core.time", mock.Mock())  # no pause between attempts

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            _, mode, name = self.path.split("/")
            running.requests.append(self.path)
            body = b"<html>Please log in</html>" if mode == "html" else (served / name).read_bytes()
            is_busy = mode == "busy" and running.requests.count(self.path) < 3
            self.send_response(404 if mode == "gone" else 503 if is_busy else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:20] if mode == "cut" else body)

        def log_message(self, *_):
            pass

    def use(*modes, port=None):
        mirrors = tuple(f"http://127.0.0.1:{port or running.server_port}/{mode}/" for mode in modes)
        md5s = tuple(hashlib.md5((served / name).read_bytes()).hexdigest() for name in IDX_FILES)
        monkeypatch.setitem(SOURCES, "mnist", dataclasses.replace(SOURCES["mnist"], mirrors=mirrors, md5s=md5s))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.use, running.folder = [], use, tmp_path / "data-dir" / "mnist"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_downloads_once_and_only_what_is_missing(server):
    server.use("good")
    first = load_dataset("mnist")
    assert sorted(path.name for path in server.folder.iterdir()) == sorted(IDX_FILES)
    (server.folder / IDX_FILES[1]).unlink()
    assert load_dataset("mnist").fingerprint == first.fingerprint
    assert server.requests[4:] == [f"/good/{IDX_FILES[1]}"]


@pytest.mark.parametrize(("mode", "cause"), [("html", "wrong checksum"), ("cut", "broke"), ("gone", "404")])
def test_a_bad_answer_leaves_nothing_and_the_next_mirror_serves(server, mode, cause):
    server.use(mode)
    with pytest.raises(DataError, match=cause):
        load_dataset("mnist")
    assert list(server.folder.iterdir()) == []
    server.use(mode, "good")
    assert len(load_dataset("mnist").train.y) == 96


def test_a_busy_server_is_asked_again_but_not_one_that_lacks_the_file(server):
    server.use("gone", "busy")
    assert len(load_dataset("mnist").train.y) == 96
    modes = [request.split("/")[1] for request in server.requests if request.endswith(IDX_FILES[0])]
    assert modes == ["gone", "busy", "busy", "busy"]


def test_a_cut_transfer_is_tried_three_times(server):
    server.use("cut")
    with pytest.raises(DataError, match="broke"):
        load_dataset("mnist")
    assert len(server.requests) == 3


def test_a_mirror_that_has_failed_is_tried_last_for_the_other_files(server):
    server.use("cut", "good")
    load_dataset("mnist")
    assert [request.split("/")[1] for request in server.requests] == ["cut"] * 3 + ["good"] * 4


def test_without_a_network_the_error_says_which_files_go_where(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server.use("good", port=closed.getsockname()[1])
        with pytest.raises(DataError, match="no connection") as caught:
            load_dataset("mnist")
    assert all(word in str(caught.value) for word in (*IDX_FILES, str(server.folder), "JAXBIL_DATA_DIR"))
