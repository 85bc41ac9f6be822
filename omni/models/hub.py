"""Model files from a folder or the Hugging Face hub. The cache is asked first, so a start needs no network."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from omni.errors import ConfigError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]

# What each (model, revision) first resolved to. It is handed to replicas and actors, whose caches may hold another.
Commits = dict[tuple[str, str | None], str]
commits: Commits = {}


def fetch_file(model: str, name: str, revision: str | None = None) -> Path:
    if _is_folder(model):
        if not (path := Path(model, name)).is_file():
            raise ConfigError(f"the folder {model} has no {name}")
        return path
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _explained(f"{model} ({name})"):
        commit = commits.get((model, revision), revision)
        cached = try_to_load_from_cache(model, name, revision=commit)
        path = Path(cached if isinstance(cached, str) else hf_hub_download(model, name, revision=commit))
    commits[model, revision] = path.parents[name.count("/")].name  # the cache names a snapshot by its commit
    return path


def read_config(model: str, revision: str | None = None) -> dict[str, Any]:
    """For an adapter, its base's."""
    model, revision = _base_of(model, revision) or (model, revision)
    return read_json(fetch_file(model, "config.json", revision))


def tensor_names(model: str, revision: str | None = None) -> list[str] | None:
    """Without fetching any weights, so None for a checkpoint in one file that is still on the hub."""
    model, revision = _base_of(model, revision) or (model, revision)
    if (single := fetch_file(model, "config.json", revision).with_name("model.safetensors")).is_file():
        from safetensors import SafetensorError, safe_open

        with suppress(SafetensorError), safe_open(single, "np") as file:
            return list(file.keys())
    with suppress(ConfigError):
        return list(read_json(fetch_file(model, "model.safetensors.index.json", revision)).get("weight_map", ()))
    return None


def fetch_adapter(model: str, revision: str | None = None) -> Path:
    fetch_file(model, ADAPTER_CONFIG, revision)
    return fetch_file(model, ADAPTER_WEIGHTS, revision).parent


def name_of(folder: Path) -> str | None:
    """The hub id of a checkpoint in the cache."""
    repository = folder.parent.parent.name
    return repository.removeprefix("models--").replace("--", "/") if repository.startswith("models--") else None


def _base_of(model: str, revision: str | None) -> tuple[str, str | None] | None:
    """None unless `model` is an adapter alone."""
    try:
        folder = fetch_file(model, "config.json", revision).parent
        config = read_json(folder / ADAPTER_CONFIG)  # some trainers save the base's config beside an adapter
        if not (config and _is_folder(model)) or any(path.is_file() for path in weight_files(folder)):
            return None
    except ConfigError as error:
        try:
            config = read_json(fetch_file(model, ADAPTER_CONFIG, revision))
        except ConfigError:
            raise error from error.__cause__
    if not (base := config.get("base_model_name_or_path")):
        raise ConfigError(f"the adapter {model} names no base; set base_model_name_or_path in its {ADAPTER_CONFIG}")
    base = os.path.abspath(base) if os.path.isdir(base) else base
    try:
        fetch_file(base, "config.json", config.get("revision"))
    except ConfigError as error:
        raise ConfigError(f"the base of the adapter {model} is missing: {error}") from None
    return base, config.get("revision")


def cache_home() -> str:
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def _overlaid(base: Path, adapter: Path) -> Path:
    """A folder of links to the files of both, so that it reads like a checkpoint that was saved with its adapter."""
    files = {path.name: path for folder in (base, adapter) for path in sorted(folder.iterdir()) if path.is_file()}
    both = Path(cache_home(), "ray-omni", f"adapted-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}")
    both.mkdir(parents=True, exist_ok=True)
    for name, path in files.items():
        with suppress(FileExistsError):
            (both / name).symlink_to(path)
    return both


def fetch_checkpoint(model: str, revision: str | None = None, prefix: str = "", needed: Sequence[str] = ()) -> Path:
    """The folder with a checkpoint's configs, tokenizer, `needed` files, and the shards with weights under `prefix`."""
    if base := _base_of(model, revision):
        return _overlaid(fetch_checkpoint(*base, prefix, needed), fetch_adapter(model, revision))
    folder = fetch_file(model, "config.json", revision).parent
    if not _is_folder(model) and not (_is_complete(folder, prefix) and all((folder / n).is_file() for n in needed)):
        from huggingface_hub import snapshot_download

        with _explained(model):
            download = partial(snapshot_download, model, revision=commits[model, revision], ignore_patterns="*/*")
            folder = Path(str(download(allow_patterns=_SMALL_FILES)))
            download(allow_patterns=[path.name for path in weight_files(folder, prefix)])
    if not _is_complete(folder, prefix):
        hint = "" if _is_folder(model) else "; if it has them on the hub, check the network and try again"
        raise ConfigError(f"the model {model} lacks safetensors weights or a tokenizer{hint}")
    if (folder / ADAPTER_CONFIG).is_file() or (folder / ADAPTER_WEIGHTS).is_file():
        fetch_adapter(model, revision)
    for name in needed:
        if not (folder / name).is_file():
            raise ConfigError(f"the model {model} lacks {name}; copy it from the checkpoint that it was made from")
    return folder


def weight_files(folder: Path, prefix: str = "") -> list[Path]:
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map", {prefix: "model.safetensors"})
    return sorted({folder / file for name, file in shards.items() if name.startswith(prefix)})


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None


def _is_complete(folder: Path, prefix: str) -> bool:
    has_vocabulary = any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))
    needed = [folder / "tokenizer_config.json", *weight_files(folder, prefix)]
    return has_vocabulary and all(path.is_file() for path in needed)


def _is_folder(model: str) -> bool:
    if model.startswith(("/", ".", "~")) and not os.path.isdir(model):
        raise ConfigError(f"the model folder {model} does not exist")
    return os.path.isabs(model)  # the config has made every local model absolute


@contextmanager
def _explained(what: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise ConfigError(
            f"the model {what} is not in the local cache, and the Hugging Face hub is out of reach or refused it; "
            "connect once to download it, or name a local folder"
        ) from error
    except Exception as error:  # the hub's client raises its own errors, the HTTP library's and OSError
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(f"cannot download the model {what}; check its name and your access: {reason}") from error
