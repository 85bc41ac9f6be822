"""encoder -> codec. Each stage's module is imported only where that stage runs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from omni import Config, ConfigError, Graph, Port, Sampling, Stage, StageContext, StageSpec, quote
from omni.models import FrameSettings, hub, ring_tokens
from stages.mimi.checkpoint import RATE, Checkpoint, EncoderSampling

CODES = Port("int64", (-1, -1), stream=True)  # [frames, codebooks]
STEP_SECONDS = Port("float32", (1,), optional=True)
# As released. The sizes of its layers are read from their weights.
_FIXED = {
    "sampling_rate": RATE, "audio_channels": 1, "hidden_act": "gelu", "norm_eps": 1e-5, "num_residual_layers": 1,
    "num_semantic_quantizers": 1, "pad_mode": "constant", "trim_right_ratio": 1, "use_causal_conv": True,
    "use_conv_shortcut": False, "attention_bias": False,
}  # fmt: skip
_BYTES = 200_000_000  # of each half
_TOKEN_BYTES = 8 * 2 * 512 * 4  # of its keys and values


def build(config: Config) -> Graph:
    revision = config.stage("encoder").revision
    stated = hub.read_config(config.model, revision)
    _check(config.model, stated)
    theta = stated.get("rope_parameters", stated)["rope_theta"]
    sizes = {"heads": stated["num_attention_heads"], "window": stated["sliding_window"], "theta": theta}
    return Graph(specs(config, Checkpoint(config.model, revision, **sizes)), outputs=["codes", "audio"])


def _check(model: str, stated: Mapping[str, Any]) -> None:
    for key, value in (_FIXED | {"num_key_value_heads": stated["num_attention_heads"]}).items():
        if stated.get(key, value) != value:
            raise ConfigError(f"{model} has {key} {quote(stated[key])}, and only {value!r} is supported, as in Mimi")


def specs(config: Config, checkpoint: Checkpoint, sampling: type[Sampling] = EncoderSampling) -> list[StageSpec]:
    def spec(name: str, **fields: Any) -> StageSpec:
        rings = config.settings(name, FrameSettings).max_batch * ring_tokens(checkpoint.window, 2) * _TOKEN_BYTES
        return StageSpec(
            name=name,
            load=partial(_load, checkpoint, name == "encoder"),
            fetch=checkpoint.fetch,
            settings=FrameSettings,
            duplex=True,
            size=_BYTES,
            working=rings + 400_000_000,
            **fields,
        )

    made = {"codes": CODES, "step_seconds": STEP_SECONDS}
    return [
        spec("encoder", inputs={"audio": Port("audio", stream=True)}, outputs=made, sampling=sampling),
        spec("codec", inputs=made, outputs={"audio": Port("audio")}),
    ]


def _load(checkpoint: Checkpoint, encodes: bool, context: StageContext) -> Stage:
    from stages.mimi.stages import MimiCodec, MimiEncoder

    return MimiEncoder(context, checkpoint) if encodes else MimiCodec(context, checkpoint)
