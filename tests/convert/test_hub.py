import functools
import hashlib
import http.server
import shutil
import threading

import pytest
from helpers import FIXTURES
from huggingface_hub import hf_hub_download
from toy_transformer import write_tokenizer, write_transformer

from jaxbil import CheckpointError, load_sae, load_transformer


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub on loopback, which serves `hub.root/owner/repo` to the real client."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            repo, _, name = self.path[1:].partition("/resolve/main/")
            path = server.root / repo / name
            body = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if path.is_file() else 404)
            if not path.is_file():
                self.send_header("X-Error-Code", "EntryNotFound" if (server.root / repo).is_dir() else "RepoNotFound")
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                server.fetched.append(f"{repo}/{name}")
                self.wfile.write(body)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.fetched = tmp_path / "hub", []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        client = functools.partial(hf_hub_download, endpoint=endpoint, token=False)
        server.go_offline = lambda: client.keywords.update(local_files_only=True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.hf_hub_download", client)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_published_model_and_its_tokenizer(hub, caplog):
    write_transformer(hub.root / "tdooms/ts-medium", tokenizer="ts-4096")
    (hub.root / "tdooms/ts-medium/optimizer.pt").write_text("large")
    write_tokenizer(hub.root / "tdooms/ts-tokenizer-4096")
    (hub.root / "tdooms/ts-tokenizer-4096/tokenizer_config.json").unlink()
    lm = load_transformer("tdooms/ts-medium")
    assert hub.fetched == ["tdooms/ts-medium/config.json", "tdooms/ts-medium/model.safetensors"]
    assert "scale_attn=False" in caplog.text
    assert lm.tokenizer(["a b", "a"], padding=True)["input_ids"] == [[1, 3, 4, 2], [1, 3, 2, 2]]
    assert hub.fetched[2:] == ["tdooms/ts-tokenizer-4096/tokenizer.json"]
    hub.go_offline()
    assert load_transformer("tdooms/ts-medium").tokenizer.pad_token == "[EOS]"
    with pytest.raises(CheckpointError, match="cannot be reached"):
        load_transformer("tdooms/fw-small")


@pytest.mark.parametrize(
    ("place", "choice", "folder"),
    [
        ("tdooms/fw-medium", {"layer": 7, "point": "mlp_out"}, "7-mlp-out-x8-k30"),
        (
            "tdooms/fw-medium-scope",
            {"layer": 12, "point": "mlp-out", "expansion": 16, "tag": "v4"},
            "12-mlp-out-x16-k30-v4",
        ),
        ("tdooms/fw-medium-scope/7-mlp-out-x8-k30", {}, "7-mlp-out-x8-k30"),
    ],
)
def test_only_the_chosen_sae_is_fetched(hub, place, choice, folder):
    for name in ("7-mlp-out-x8-k30", "12-mlp-out-x16-k30-v4"):
        shutil.copytree(FIXTURES / "saes/sparsify-topk", hub.root / "tdooms/fw-medium-scope" / name)
    assert load_sae(place, **choice).config.activation == "topk"
    assert hub.fetched == [f"tdooms/fw-medium-scope/{folder}/{file}" for file in ("cfg.json", "sae.safetensors")]


def test_a_file_in_a_repo_and_a_cached_sae_offline(hub):
    shutil.copytree(FIXTURES / "saes/gemma-scope", hub.root / "google/scope/layer_1")
    assert load_sae("google/scope/layer_1/params.npz").config.activation == "jumprelu"
    hub.go_offline()
    assert load_sae("google/scope/layer_1").config.activation == "jumprelu"


def test_wrong_names(hub, tmp_path, monkeypatch):
    (hub.root / "tdooms/fw-small-scope").mkdir(parents=True)
    with pytest.raises(CheckpointError, match="no repo tdooms/fw-smal "):
        load_transformer("tdooms/fw-smal")
    with pytest.raises(CheckpointError, match="9-mlp-out-x4-k30 has no cfg.json"):
        load_sae("tdooms/fw-small", layer=9, point="mlp-out")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="hub/typo does not exist"):
        load_transformer("hub/typo")
