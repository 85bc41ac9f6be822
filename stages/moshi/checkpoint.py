"""A checkpoint in Kyutai's layout: its sizes, and where its files are."""

import contextlib
import re
import tarfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from omni import ConfigError, quote
from omni.models import hub, ring_tokens, weight_bytes
from stages import mimi

CODEBOOKS = 8  # of each side
DELAYS = [0, 0, *[1] * 7, 0, *[1] * 7]  # in frames: of the text, its own codes, and the caller's
PREFILL_CHUNK = 32  # rows of a prompt in a step, beside the calls that are under way
_VOICES = "voices.tgz"
_DEFAULT_VOICE = "NATF2"
_MIMI = "tokenizer-e351c8d8-checkpoint125.safetensors"
_WITHOUT_CONFIG = re.compile(r"kyutai/moshi(ko|ka)-pytorch-bf16")
# What a config.json may say beside the sizes. Any other key must be off.
_FIXED: dict[str, list[Any]] = {
    "model_type": ["moshi", "personaplex"], "moshi_name": ["model.safetensors"], "n_q": [16], "dep_q": [8, 16],
    "delays": [DELAYS], "causal": [True], "gating": ["silu"], "norm": ["rms_norm_f32"],
    "positional_embedding": ["rope"], "existing_text_padding_id": [3], "existing_text_end_padding_id": [0],
    "depformer_multi_linear": [True], "depformer_gating": ["silu"], "depformer_pos_emb": ["none"],
    "depformer_weights_per_step": [True], "depformer_causal": [True],
}  # fmt: skip
_WITHOUT_EFFECT = {"version", "model_id", "lm_gen_config", "depformer_context", "depformer_max_period"}


@dataclass(frozen=True)
class Checkpoint:
    """The fields after the first two are config.json's, with the released models' values."""

    model: str
    revision: str | None
    model_type: str = "moshi"
    mimi_name: str = _MIMI
    tokenizer_name: str = "tokenizer_spm_32k_3.model"
    dim: int = 4096
    num_heads: int = 32
    num_layers: int = 32
    hidden_scale: float = 4.125
    context: int = 3000
    max_period: float = 10_000
    text_card: int = 32_000
    card: int = 2048
    depformer_dim: int = 1024
    depformer_dim_feedforward: int = 4224
    depformer_num_heads: int = 16
    depformer_num_layers: int = 6

    @classmethod
    def read(cls, model: str, revision: str | None) -> "Checkpoint":
        stated = _config(model, revision)
        followed = {field.name for field in fields(cls)} - {"model", "revision"}
        for key, value in stated.items():
            if value not in _FIXED[key] if key in _FIXED else value and key not in followed | _WITHOUT_EFFECT:
                problem = f"{model} has {key} {quote(value)} in its config.json, which is not supported"
                raise ConfigError(f"{problem}; use Moshi or PersonaPlex in Kyutai's layout")
        return cls(model, revision, **{key: stated[key] for key in followed if stated.get(key)})

    @property
    def has_prompt(self) -> bool:
        return self.model_type == "personaplex"

    @property
    def window(self) -> int:
        """PersonaPlex's own ring hides its oldest row once it is full."""
        return self.context - self.has_prompt

    @property
    def parameters(self) -> int:
        def layer(width: int, feedforward: float) -> float:
            return width * (4 * width + 2 * feedforward)

        depth = self.depformer_num_layers * layer(self.depformer_dim, self.depformer_dim_feedforward)
        depth += self.depformer_dim * (self.dim + 2 * self.card)
        tables = self.text_card * (2 * self.dim + self.depformer_dim) + 2 * CODEBOOKS * self.card * self.dim
        return int(self.num_layers * layer(self.dim, self.hidden_scale * self.dim) + CODEBOOKS * depth + tables)

    def ring_bytes(self, dtype: str | None) -> int:
        """Of one call's keys and values."""
        return weight_bytes(ring_tokens(self.window, PREFILL_CHUNK) * self.num_layers * 2 * self.dim, dtype)

    @property
    def mimi(self) -> mimi.Checkpoint:
        return mimi.Checkpoint(self.model, self.revision, self.mimi_name)

    def file(self, name: str) -> Path:
        return hub.fetch_file(self.model, name, self.revision)

    def fetch(self) -> Path:
        self.file(self.tokenizer_name)
        return self.file("model.safetensors").parent

    def voices(self) -> dict[str, bytes]:
        """PersonaPlex's, each a file that torch saved. The default comes first."""
        if not self.has_prompt:
            return {}
        try:
            with tarfile.open(self.file(_VOICES)) as archive:
                members = {Path(each.name).stem: each for each in archive if re.search(r"(^|/)\w+\.pt$", each.name)}
                names = sorted(members, key=lambda name: (name != _DEFAULT_VOICE, name))
                return {name: file.read() for name in names if (file := archive.extractfile(members[name]))}
        except (tarfile.TarError, EOFError) as error:
            raise hub.damaged(self.file(_VOICES), error) from None


def is_moshi(model: str) -> bool:
    """For those whose config.json names no `model_type`, or that have none."""
    if not Path(model).is_absolute():
        return bool(_WITHOUT_CONFIG.fullmatch(model))
    with contextlib.suppress(OSError):
        return Path(model, _MIMI).is_file() or "dep_q" in hub.read_json(Path(model, "config.json"))
    return False


def _config(model: str, revision: str | None) -> dict[str, Any]:
    if _WITHOUT_CONFIG.fullmatch(model):
        return {}
    return hub.read_json(Path(model, "config.json")) if Path(model).is_dir() else hub.read_config(model, revision)
