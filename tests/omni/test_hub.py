"""Fetching checkpoints through huggingface_hub's own client, from a hub that is a function."""

import hashlib
import json
import re

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

import omni
from omni.models import hub

BASE = {"config.json": '{"model_type": "llama"}', "tokenizer.json": "{}", "tokenizer_config.json": '{"a": 1}'}
BASE |= {"model.safetensors": "weights", "generation_config.json": '{"top_k": 3}', "chat_template.jinja": "template"}
ADAPTER = {hub.ADAPTER_CONFIG: '{"base_model_name_or_path": "some/base"}', hub.ADAPTER_WEIGHTS: "changes"}
OLD_INDEX = {"model.safetensors.index.json": '{"weight_map": {"x": "deleted.safetensors"}}'}


class Hub:
    def __init__(self):
        self.repositories = {"some/base": BASE}
        self.requests = 0
        self.up = True

    def __call__(self, request):
        self.requests += 1
        if not self.up:
            raise httpx2.ConnectError("down")
        repository, action, name = re.search(r"/(some/\w+)/(tree|resolve)/\w+/?(.*)", request.url.path).groups()
        files = self.repositories[repository]
        headers = {"X-Repo-Commit": hashlib.sha1(repr(files).encode()).hexdigest()}
        hashes = {name: hashlib.sha1(text.encode()).hexdigest() for name, text in files.items()}
        if action == "tree":
            entries = [{"type": "file", "path": each, "size": len(files[each]), "oid": hashes[each]} for each in files]
            return httpx2.Response(200, json=entries)
        if name not in files:
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        return httpx2.Response(200, headers=headers | {"ETag": hashes[name]}, text=files[name])

    def restart(self, up):
        """As a new process would find it."""
        hub.commits.clear()
        self.requests = 0
        self.up = up


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "commits", {})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    remote = Hub()
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(remote)))
    yield remote
    huggingface_hub.set_client_factory(default_client_factory)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "files",
    [BASE, ADAPTER, ADAPTER | {"config.json": BASE["config.json"]}, ADAPTER | BASE | {"model.safetensors": "own"}],
    ids=["checkpoint", "adapter", "adapter with its base's config", "adapter beside weights"],
)
def test_a_second_start_asks_the_hub_nothing(remote, files):
    remote.repositories["some/model"] = files
    for up in (True, False):
        remote.restart(up)
        assert hub.read_config("some/model") == {"model_type": "llama"}
        assert contents(hub.fetch_checkpoint("some/model")) == BASE | files
    assert remote.requests == 0


def test_a_model_that_was_asked_for_during_its_upload_is_found_later(remote):
    remote.repositories["some/model"] = {}
    with pytest.raises(omni.ConfigError):
        hub.read_config("some/model")
    remote.repositories["some/model"] = BASE
    assert hub.read_config("some/model") == {"model_type": "llama"}


def test_what_another_program_left_out_is_fetched_once_the_hub_is_in_reach(remote):
    cached = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    for name in cached:
        huggingface_hub.hf_hub_download("some/base", name)
    remote.restart(up=False)
    assert contents(hub.fetch_checkpoint("some/base")).keys() == set(cached)
    assert remote.requests == 1  # and no wait to try again
    remote.restart(up=True)
    assert contents(hub.fetch_checkpoint("some/base")) == BASE


def test_a_single_file_wins_over_an_old_index(remote):
    remote.repositories["some/model"] = BASE | OLD_INDEX
    folder = hub.fetch_checkpoint("some/model")
    assert hub.weight_files(folder) == [folder / "model.safetensors"]
    assert hub.fetch_checkpoint(str(folder)) == folder


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json"])
def test_a_damaged_file_is_named_and_the_advice_mends_it(remote, name):
    path = hub.fetch_checkpoint("some/base") / name
    blob = path.resolve()
    blob.write_text(BASE[name][:-1])
    with pytest.raises(omni.ConfigError, match=f"{path} is damaged .* delete it and {blob} and download"):
        hub.fetch_checkpoint("some/base")
    path.unlink()
    blob.unlink()
    assert hub.read_json(hub.fetch_checkpoint("some/base") / name) == json.loads(BASE[name])
