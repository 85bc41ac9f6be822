"""A server's config as that of each of its models, and what Serve's `user_config` may change in it."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import SecretStr

import omni
from omni.config import load_config, merged, with_overrides
from omni.errors import quote

# No stage has read these, so they can change while the stages run.
RECONFIGURABLE = (
    "system_prompt",
    "controller",
    "controllers",
    "server.api_keys",
    "limits.max_requests",
    "limits.max_sockets",
    "limits.max_input_mb",
    "limits.max_unread_mb",
    "limits.request_timeout",
    "limits.idle_timeout",
    "limits.recovery_timeout",
)


def with_models_read(config: omni.Config) -> omni.Config:
    """Each of `server.models` as a config's keys, so that no replica needs its file."""
    models = {}
    for name, entry in config.server.models.items():
        model = load_config(entry) if isinstance(entry, str) else load_config(overrides=entry)
        if "server" in model.model_fields_set:
            raise omni.ConfigError(f"the model {quote(name)} has a section `server`; move that to the first model")
        if name == config.served_name:
            raise omni.ConfigError(f"two models are named {quote(name)}; rename the one in server.models")
        models[name] = model.model_dump(exclude_unset=True) | {"served_model_name": name}
    return _with_server(config, models=models) if models else config


def model_configs(config: omni.Config) -> list[omni.Config]:
    """The first is `config` itself. The others have its `server`, and its `limits` where they set none."""
    shared = config.model_dump(include={"server", "limits"}, exclude_unset=True)
    others = with_models_read(config).server.models.values()
    return [config, *(merged(shared, omni.Config.model_validate(keys)) for keys in others)]


def with_key(config: omni.Config) -> omni.Config:
    """The config, with the key from the environment if it has none."""
    server = config.server
    key = server.api_key or SecretStr(os.environ.get(server.api_key_env or "OMNI_API_KEY", "")) or None
    if not key and ((server.require_key and not server.api_keys) or server.api_key_env):
        # The variable's name is not shown, since the key itself may have been given in its place.
        problem = "server.require_key is set, and there is no key. Set OMNI_API_KEY"
        if server.api_key_env:
            problem = "the environment variable that server.api_key_env names holds no key. Set it"
        raise omni.ConfigError(
            f"{problem} where the application is built. For `serve deploy` that is the cluster, not your shell: "
            "set it before `ray start` on every node"
        )
    return _with_server(config, api_key=key)


def _with_server(config: omni.Config, **fields: Any) -> omni.Config:
    return config.model_copy(update={"server": config.server.model_copy(update=fields)})


def reconfigured(config: omni.Config, user_config: Any) -> omni.Config:
    """`config` is the application's own, so a setting that leaves `user_config` returns to what that has."""
    if not isinstance(user_config, Mapping):
        raise omni.ConfigError("user_config must be a mapping, such as {system_prompt: Be brief.}")
    data = config.model_dump(exclude_unset=True)
    if "api_keys" in with_overrides(config.model_dump(include={"model"}), user_config).server.model_fields_set:
        data.get("server", {}).pop("api_keys", None)  # they are replaced, or no caller could be removed
    new = with_overrides(data, user_config)
    if new.server.models.keys() != config.server.models.keys():
        raise omni.ConfigError("user_config cannot add a model; add it in args, which starts the stages anew")
    for before, after in zip(model_configs(config), model_configs(new), strict=True):
        for key in _changed_keys(before.model_dump(), after.model_dump()):
            if not f"{key}.".startswith(tuple(f"{allowed}." for allowed in (*RECONFIGURABLE, "server.models"))):
                advice = f"set it in args, which starts the stages anew. It can change {', '.join(RECONFIGURABLE)}"
                raise omni.ConfigError(f"user_config cannot change {key}; {advice}")
    if config.server.has_keys and not new.server.has_keys:
        raise omni.ConfigError("user_config would leave the server with no key, and open to all; keep one caller")
    if new.server.has_keys and not config.server.has_keys:
        raise omni.ConfigError("without its user_config the server would be open to all; give it a key in args too")
    return new


def _changed_keys(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    for key in sorted(before.keys() | after.keys()):
        if isinstance(before.get(key), dict) and isinstance(after.get(key), dict):
            yield from (f"{key}.{inner}" for inner in _changed_keys(before[key], after[key]))
        elif before.get(key) != after.get(key):
            yield key
