"""Model files from a folder or the Hugging Face hub. The cache is asked first, so a start needs no network."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omni.errors import ConfigError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# Those of them that change what a model does. Most have a default, so the lack of one would go unnoticed.
_SETTINGS = (
    ADAPTER_CONFIG, "added_tokens.json", "chat_template.jinja", "chat_template.json", "config.json",
    "generation_config.json", "merges.txt", "preprocessor_config.json", "processor_config.json",
    "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.json",
)  # fmt: skip

# What each (model, revision) first resolved to. It is handed to replicas and actors, whose caches may hold another.
Commits = dict[tuple[str, str | None], str]
commits: Commits = {}


def fetch_file(model: str, name: str, revision: str | None = None) -> Path:
    if _is_folder(model):
        if not (path := Path(model, name)).is_file():
            raise ConfigError(f"the folder {model} has no {name}")
        return path
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache

    with _explained(f"{model} ({name})"):
        commit = commits.get((model, revision), revision)
        cached = try_to_load_from_cache(model, name, revision=commit)
        if cached is _CACHED_NO_EXIST and _has_cached_files(model):  # else it may have been asked for mid-upload
            raise ConfigError(f"the model {model} has no {name}")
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
    if (single := fetch_file(model, "config.json", revision).with_name(_WEIGHTS)).is_file():
        from safetensors import SafetensorError, safe_open

        with suppress(SafetensorError), safe_open(single, "np") as file:
            return list(file.keys())
    with suppress(ConfigError):
        return list(read_json(fetch_file(model, _INDEX, revision)).get("weight_map", ()))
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
        if not config or _has_weights(model, revision, folder):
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


def _has_weights(model: str, revision: str | None, folder: Path) -> bool:
    """Also true for a repository whose files are not known yet."""
    if any(path.is_file() for path in weight_files(folder)):
        return True
    if _is_folder(model):
        return False
    listed = _listed(model, revision)
    return not listed or _WEIGHTS in listed or _INDEX in listed


def _listed(model: str, revision: str | None) -> set[str]:
    """A repository's files, as the cache has noted them at a `_download`. Empty before the first."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path for file in get_cached_repo_tree(model, revision=commits[model, revision])}
    except errors.CachedRepoTreeNotFoundError:
        return set()


def _has_cached_files(model: str) -> bool:
    from huggingface_hub import constants

    return any(Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}").glob("snapshots/*/*"))


def _is_in_reach(model: str, revision: str | None) -> bool:
    """One request, where a download would keep trying for half a minute."""
    from huggingface_hub import file_exists

    with suppress(ConfigError), _explained(model):
        return file_exists(model, "config.json", revision=commits[model, revision])
    return False


def _download(model: str, revision: str | None, patterns: list[str]) -> None:
    from huggingface_hub import snapshot_download

    with _explained(model):
        snapshot_download(model, revision=commits[model, revision], allow_patterns=patterns, ignore_patterns="*/*")


def _download_missing(model: str, revision: str | None, prefix: str, needed: Sequence[str]) -> None:
    """Another program may have cached only some of the files."""
    folder = fetch_file(model, "config.json", revision).parent
    listed = _listed(model, revision)
    wanted = {*needed, *listed.intersection(_SETTINGS)}
    lacking = not _is_complete(folder, prefix) or not all((folder / name).is_file() for name in wanted)
    if lacking or (not listed and _is_in_reach(model, revision)):
        _download(model, revision, _SMALL_FILES)
    if not _is_complete(folder, prefix) and _has_weights(model, revision, folder):
        single = _WEIGHTS in _listed(model, revision)
        _download(model, revision, [_WEIGHTS] if single else [path.name for path in weight_files(folder, prefix)])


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
    if not (_is_folder(model) or _base_of(model, revision)):
        _download_missing(model, revision, prefix, needed)  # which may show it to be an adapter after all
    if base := _base_of(model, revision):
        return _overlaid(fetch_checkpoint(*base, prefix, needed), fetch_adapter(model, revision))
    folder = fetch_file(model, "config.json", revision).parent
    if not _is_complete(folder, prefix):
        hint = "" if _is_folder(model) else "; if it has them on the hub, check the network and try again"
        raise ConfigError(f"the model {model} lacks safetensors weights or a tokenizer{hint}")
    if (folder / ADAPTER_CONFIG).is_file() or (folder / ADAPTER_WEIGHTS).is_file():
        fetch_adapter(model, revision)
    for name in needed:
        if not (folder / name).is_file():
            raise ConfigError(f"the model {model} lacks {name}; copy it from the checkpoint that it was made from")
    for name in _SETTINGS:
        if name.endswith(".json"):
            read_json(folder / name)  # transformers would not say which file is damaged
    return folder


def weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's shard. As in transformers, a single file wins over an index, which may be an earlier save's."""
    return {} if (folder / _WEIGHTS).is_file() else dict(read_json(folder / _INDEX).get("weight_map", {}))


def weight_files(folder: Path, prefix: str = "") -> list[Path]:
    shards = weight_map(folder) or {prefix: _WEIGHTS}
    return sorted({folder / file for name, file in shards.items() if name.startswith(prefix)})


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise damaged(path, f"not a JSON object: {error}") from None


def damaged(path: Path, reason: object) -> ConfigError:
    """The cache's files are links, and it would link a damaged one anew rather than download it."""
    doomed = f"it and {path.resolve()}" if path.is_symlink() else "it"
    return ConfigError(f"{path} is damaged ({reason}); delete {doomed} and download it again")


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
    except ConfigError:
        raise
    except (errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled) as error:
        raise ConfigError(
            f"the model {what} is not in the local cache, and the Hugging Face hub is out of reach or refused it; "
            "connect once to download it, or name a local folder"
        ) from error
    except Exception as error:  # the hub's client raises its own errors, the HTTP library's and OSError
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(f"cannot download the model {what}; check its name and your access: {reason}") from error
