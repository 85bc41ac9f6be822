"""The one validated configuration behind the flags, pipeline YAML files and Serve's `args`."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    IPvAnyAddress,
    SecretStr,
    Tag,
    ValidationError,
    field_validator,
)

from omni.errors import ConfigError, explain, quote

FORMAT_VERSION = 1
DEFAULT_MODEL = "lite"  # a preset, found like any other family
MAX_WIDTH = 64  # of beams, or of replies to one request
MAX_RANKS = 16
MAX_CONNECTIONS = 4096  # requests, and sockets
MAX_REF_TEXT = 2000  # characters
MAX_FILE_BYTES = 1 << 20
_PIPELINE_FILES = (".yaml", ".yml")
_CLIPS = (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".webm")


def _from_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Name = Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(_from_path)]
Seconds = Annotated[float, Field(gt=0, le=86_400)]


class Strict(BaseModel):
    """Refuses unknown fields, and never changes."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class _Section(Strict):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # YAML reads a revision such as 1234567 as a number


class Settings(_Section):
    """What the config may set for a stage, beside its placement. A stage declares a subclass in its spec."""


S = TypeVar("S", bound=Settings)
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS)]


class CheckpointSettings(Settings):
    model: Name | None = None
    revision: Name | None = None


class KernelSettings(Settings):
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    kernels: Literal["auto", "torch", "numba", "triton"] = "auto"


class Placement(_Section):
    """What every stage takes."""

    replicas: int = Field(1, ge=1, le=64)
    num_gpus: float | None = Field(None, ge=0, le=1)  # None leaves it to placement
    accelerator_type: Name | None = None
    resources: dict[Name, Annotated[float, Field(gt=0)]] = {}
    threads: int | None = Field(None, ge=1, le=256)
    step_timeout: Seconds = 300
    sampling: dict[str, Any] = {}


class StageConfig(Placement, CheckpointSettings, KernelSettings):
    """A stage's section of the config. Keys beyond its placement must be among the Settings that it declares.

    The common ones have types here, since they are needed before the stage's spec exists.
    """

    model_config = ConfigDict(extra="allow")

    tensor_parallel: Ranks = 1

    def read(self, kind: type[S], name: str) -> S:
        """The keys that `kind` has. `name` is the stage's."""
        try:
            return kind.model_validate(self.model_dump(include=set(kind.model_fields), exclude_unset=True))
        except ValidationError as error:
            raise ConfigError(f"bad configuration: {explain(error, f'stages.{name}.')[0]}") from None


class ControllerConfig(BaseModel):
    """Its other keys are the controller's options."""

    model_config = ConfigDict(extra="allow", frozen=True)

    use: Name  # a shipped controller's name, or module:attribute


class VoiceClip(_Section):
    """A voice to clone."""

    ref_audio: Name
    ref_text: str | None = Field(None, max_length=MAX_REF_TEXT)
    x_vector_only_mode: bool = False


_Voice = Annotated[
    Annotated[Name, Tag("name")] | Annotated[VoiceClip, Tag("clip")],
    Discriminator(lambda value: "clip" if isinstance(value, dict | VoiceClip) else "name"),
]


_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
_CallerName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]  # it names a folder, on any file system


class CallerConfig(_Section):
    key_env: Name | None = None
    key_sha256: list[_Digest] = Field([], max_length=16)  # several, while one key replaces another
    max_requests: int | None = Field(None, ge=0, le=MAX_CONNECTIONS)
    max_sockets: int | None = Field(None, ge=0, le=MAX_CONNECTIONS)

    @field_validator("key_sha256", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class WebRTCConfig(_Section):
    address: IPvAnyAddress | None = None  # of its UDP ports; by default the one that a call's request came to
    public_address: IPvAnyAddress | None = None  # that browsers are told in its place, behind a one-to-one NAT


class ServerConfig(_Section):
    api_key: Annotated[SecretStr, Field(min_length=1, max_length=1024)] | None = None
    dialect: Literal["openai", "vllm-omni"] = "openai"
    origins: list[Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/\s]+)$")]] = []
    media_hosts: list[Annotated[str, Field(pattern=r"^([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?$")]] = []
    media_folder: Name | None = None
    video_audio: Literal["chunked", "whole"] = "chunked"
    trim_first_chunk: bool = False
    pipelines: int = Field(1, ge=1, le=1024)
    max_pipelines: int = Field(1, ge=1, le=1024)
    require_key: bool | None = None  # by default, whenever the server listens beyond loopback
    voices_folder: Name | None = None
    api_key_env: Name | None = None  # in place of OMNI_API_KEY
    api_keys: dict[_CallerName, CallerConfig] = Field({}, max_length=10_000)
    models: dict[Name, Name | dict[str, Any]] = Field({}, max_length=32)  # further ones: a MODEL, or a config's keys
    webrtc: bool | WebRTCConfig = False

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.api_keys)


class Limits(_Section):
    max_requests: int = Field(128, ge=1, le=MAX_CONNECTIONS)
    max_sockets: int = Field(128, ge=1, le=MAX_CONNECTIONS)
    max_input_mb: float = Field(128, gt=0, le=2048)
    max_unread_mb: float = Field(256, gt=0, le=1 << 16)
    max_audio_seconds: Seconds = 3600
    max_video_seconds: Seconds = 1200
    max_pixels: int = Field(64_000_000, ge=1, le=1 << 27)
    request_timeout: Seconds = 900
    idle_timeout: Seconds = 60
    placement_timeout: Seconds = 10
    start_timeout: Seconds = 1800
    recovery_timeout: Seconds = 300
    max_restarts: int = Field(5, ge=0, le=1000)


class Config(_Section):
    version: Literal[1] = 1
    model: Name = DEFAULT_MODEL
    served_model_name: Name | None = None
    system_prompt: str | None = None
    voice: Name | None = None
    voices: dict[Name, _Voice] = {}  # a name for requests -> one of the family's voices, or a clip
    controllers: dict[Name, ControllerConfig] = {}
    server: ServerConfig = ServerConfig()
    limits: Limits = Limits()
    stages: dict[str, StageConfig] = {}
    controller: Name | None = None  # one of `controllers`, for every reply

    def stage(self, name: str) -> StageConfig:
        return self.stages.get(name, StageConfig())

    def settings(self, name: str, kind: type[S]) -> S:
        return self.stage(name).read(kind, name)

    @property
    def served_name(self) -> str:
        return self.served_model_name or (Path(self.model).name if os.path.isabs(self.model) else self.model)


def load_config(model: str | os.PathLike[str] = DEFAULT_MODEL, overrides: Mapping[str, Any] | None = None) -> Config:
    """Build the config for MODEL. An override's key is `KEY`, `STAGE.KEY` or any longer dotted path."""
    overrides = dict(overrides or {})
    model = os.fspath(overrides.pop("model") if isinstance(overrides.get("model"), str | os.PathLike) else model)
    data: dict[str, Any] = {"model": model}
    if model.lower().endswith(_PIPELINE_FILES):
        data = _read_file(Path(model).expanduser())
        _anchor_paths(data, Path(model).expanduser().parent)
        data.setdefault("served_model_name", model)
    return with_overrides(data, overrides)


def with_overrides(data: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    """It changes `data`."""
    for key, value in overrides.items():
        path = key.split(".")
        if path[0] not in Config.model_fields and (len(path) > 1 or isinstance(value, dict)):
            path.insert(0, "stages")
        for part in reversed(path):
            value = {part: value}
        _merge(data, value)
    _anchor_paths(data, Path.cwd())
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise ConfigError(f"bad configuration: {explain(error)[0]}") from None


def merged(under: Mapping[str, Any], config: Config) -> Config:
    """What `config` sets, and for the rest what `under` does."""
    data: dict[str, Any] = {}
    for layer in (under, config.model_dump(exclude_unset=True)):
        _merge(data, layer)
    return Config.model_validate(data)


def parse_override(text: str) -> tuple[str, Any]:
    """Split `--set KEY=VALUE`. Lists and mappings are YAML; the field's own type reads any other value."""
    key, equals, value = text.partition("=")
    key = key.strip()
    if not (key and equals):
        raise ConfigError(f"--set takes STAGE.KEY=VALUE, such as thinker.max_batch=8, not {quote(text)}")
    if key == "system_prompt" or not (value.startswith(("[", "{")) or value == "null"):
        return key, value
    try:
        return key, yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise ConfigError(f"the value of --set {key} is not valid YAML: {error}") from None


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop a setting without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{quote(key.value)} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over 1 MB, too large for a pipeline file")
        data = yaml.load(path.read_bytes(), _UniqueKeyLoader)  # given bytes, PyYAML detects BOMs and UTF-16
    except OSError as error:
        raise ConfigError(f"cannot read the pipeline file {path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML in UTF-8 or UTF-16: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{path} must hold a mapping, such as `model: {DEFAULT_MODEL}`")
    if "applications" in data:
        raise ConfigError(f"{path} is a Ray Serve file; start it with `serve deploy {path}`")
    if str(data.pop("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise ConfigError(f"{path} is not in format version {FORMAT_VERSION}; upgrade ray-omni to read it")
    return _without_blanks(data)


def _without_blanks(data: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """A key left with no value, as when its lines are commented out, keeps its default."""
    return {
        key: _without_blanks(value, depth + 1) if isinstance(value, dict) and depth < 2 else value
        for key, value in data.items()
        if value is not None
    }


def _merge(target: dict[str, Any], update: Mapping[str, Any]) -> None:
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            target[key] = dict(target[key])  # a YAML anchor may share it with another stage
            _merge(target[key], value)
        else:
            target[key] = copy.deepcopy(value)


def _anchor_paths(data: dict[str, Any], base: Path) -> None:
    """Make local models and voices absolute, since actors do not share the caller's working folder."""

    def section(parent: Any, key: str) -> dict[str, Any]:
        """Empty if the data has another shape there, which validation will report."""
        found = parent.get(key) if isinstance(parent, dict) else None
        return found if isinstance(found, dict) else {}

    def anchor(holder: dict[str, Any], keys: Iterable[str], may_be_name: bool) -> None:
        for key in keys:
            value = holder.get(key)
            if value and isinstance(value, str | os.PathLike):
                path = os.path.abspath(base / os.path.expanduser(value))
                if not may_be_name or _is_local_model(os.fspath(value), path):
                    holder[key] = path

    anchor(data, ["model", "voice"], may_be_name=True)
    anchor(section(data, "server"), ["media_folder", "voices_folder"], may_be_name=False)
    models = section(section(data, "server"), "models")
    for name, model in models.items():
        if isinstance(model, dict):
            _anchor_paths(model, base)
        else:
            anchor(models, [name], may_be_name=not str(model).lower().endswith(_PIPELINE_FILES))
    voices = section(data, "voices")
    for name, voice in voices.items():
        if isinstance(voice, str | os.PathLike) and os.fspath(voice).lower().endswith(_CLIPS):
            voices[name] = {"ref_audio": voice}
        anchor(section(voices, name), ["ref_audio"], may_be_name=False)
    anchor(voices, list(voices), may_be_name=True)
    for name in section(data, "stages"):
        stage = section(data["stages"], name)
        anchor(stage, ["model"], may_be_name=True)
        anchor(section(stage, "adapters"), list(section(stage, "adapters")), may_be_name=True)


def _is_local_model(given: str, path: str) -> bool:
    """A folder that merely shares a family's or a voice's name is not meant."""
    has_config = any(os.path.isfile(os.path.join(path, name)) for name in ("config.json", "adapter_config.json"))
    return os.path.exists(path) and (has_config or path.endswith(".onnx") or os.sep in given)
