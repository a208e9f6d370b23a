"""Starting offline, from a cache that huggingface_hub filled from a hub of the test's own."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest

from mlaserve.models import files
from mlaserve.models.errors import ConfigError
from mlaserve.models.files import locate
from mlaserve.server.config import make_config
from mlaserve.server.engine.preflight import fetch_weights, read_model
from support.engines import LocalEngine
from support.plain_drafters import pair
from support.server import serve
from support.stock import stock

NAME = "someone/model"
ENCODER = "encoding/encoding_dsv32.py"
NEW, OLD = "a" * 40, "b" * 40
COMMITS = {"main": NEW, "nightly": NEW, "v1": OLD, NEW: NEW, OLD: OLD}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        parts = self.path.split("?")[0].split("/")
        commit = next((COMMITS[part] for part in parts if part in COMMITS), NEW)
        held = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        held["commit.json"] = json.dumps({"commit": commit}).encode()
        held |= dict.fromkeys([ENCODER, "encoding/tests/input.json", "inference/model.py", "model.py"], b"# unused")
        if "resolve" in parts:
            body = held["/".join(parts[parts.index("resolve") + 2 :])]
        elif "tree" in parts:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _hash(data)} for name, data in held.items()
            ]
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in held]}).encode()
        self.server.requests.append(self.path)
        self.send_response(200)
        for header, value in {"Content-Length": len(body), "ETag": _hash(body), "X-Repo-Commit": commit}.items():
            self.send_header(header, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.folder = stock("deepseek_v3")[0]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        yield server
        server.shutdown()


@pytest.fixture
def go_offline(hub, monkeypatch):
    def switch():
        hub.requests.clear()
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    yield switch
    assert not hub.requests


@pytest.mark.parametrize("listed", [True, False], ids=["with its list of files", "as older releases cached it"])
@pytest.mark.parametrize(
    ("fetched", "asked"), [(None, None), ("nightly", "nightly"), ("v1", "v1"), (OLD, OLD), ("v1", OLD), (None, NEW)]
)
def test_a_cached_branch_tag_or_commit_is_found_offline(fetched, asked, listed, go_offline, tmp_path):
    locate(NAME, fetched, str(tmp_path), weights=True)
    for listing in [] if listed else tmp_path.glob("*/trees/*"):
        listing.unlink()
    go_offline()
    for weights in (False, True):
        folder = locate(NAME, asked, str(tmp_path), weights=weights)
        assert files.read_json(folder / "commit.json") == {"commit": COMMITS[asked or "main"]}
        assert (folder / "model.safetensors").exists()


def test_a_prompt_encoder_is_the_only_code_and_the_only_file_of_a_subfolder_that_is_fetched(hub, tmp_path):
    folder = locate(NAME, None, str(tmp_path))
    assert {*folder.glob("*.py"), *filter(Path.is_file, folder.glob("*/**/*"))} == {folder / ENCODER}


@pytest.mark.parametrize("asked", ["v1", OLD])
def test_another_revision_is_never_served_in_its_place(asked, go_offline, tmp_path):
    locate(NAME, None, str(tmp_path))
    go_offline()
    with pytest.raises(ConfigError, match=f"HF_HUB_OFFLINE is set, and {tmp_path} does not hold {NAME} at .*{asked}"):
        locate(NAME, asked, str(tmp_path))


def test_a_cache_that_another_program_filled_in_part_is_used_with_a_warning(go_offline, tmp_path, monkeypatch):
    huggingface_hub.snapshot_download(NAME, revision=OLD, cache_dir=tmp_path, ignore_patterns="commit.json")
    go_offline()
    monkeypatch.setattr(files, "logger", logger := mock.Mock())
    assert (locate(NAME, OLD, str(tmp_path), weights=True) / "config.json").exists()
    if any(tmp_path.glob("*/trees/*")):  # without that list, nobody can know what is missing
        assert "commit.json" in logger.warning.call_args.args[1]


def test_a_server_starts_offline_at_a_commit(hub, go_offline, tmp_path):
    locate(NAME, OLD, str(tmp_path), weights=True)
    go_offline()
    flags = "--revision", OLD, "--download-dir", tmp_path, "--device", "cpu", "--skip-tokenizer-init"
    with serve(NAME, *flags, env={"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": hub.url}) as server:
        assert server.complete([5, 6], max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2


def test_a_draft_checkpoint_is_fetched_once_and_found_by_the_ranks(hub, tmp_path):
    both = pair("speculators")
    hub.folder = both.draft_folder
    flags = both.flags() | {"speculative_model": "a/draft", "speculative_revision": "v1", "download_dir": str(tmp_path)}
    config = make_config(model=str(both.folder), **flags)
    folder, model = read_model(config)
    assert not list(tmp_path.rglob("*.safetensors"))  # which `plan` and `compile` do without
    fetch_weights(config, folder, model)
    hub.requests.clear()
    headers = LocalEngine(folder, self_check=False, **flags).runner.model.headers
    assert headers["draft.fc.weight"].path.parent.name == OLD and not hub.requests
