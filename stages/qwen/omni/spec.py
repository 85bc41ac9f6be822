"""thinker -> talker -> codec, for either family. The stages' modules are imported only where they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from omni import (
    Config,
    ConfigError,
    Graph,
    Port,
    Sampling,
    Stage,
    StageContext,
    StageSpec,
    TextSampling,
    TokenSampling,
)
from omni.models import (
    THINKER_OUTPUTS,
    BatchSettings,
    CheckpointSettings,
    EngineSettings,
    ThinkerSettings,
    cache_bytes,
    max_cache_bytes,
    weight_bytes,
)
from stages.qwen import sizes
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.spec import Code2WavSettings

# Talker and codec are both busy for all of a reply. Were each to use every core, its threads would keep
# waiting for one that has been put aside, and the first audio would take nearly three times as long.
_CORES = 0.5
# On a GPU: estimates for placement, since the stages that have a cache measure it. The codec's is for Qwen2.5's.
_WORKING = {"thinker": 2_500_000_000, "talker": 500_000_000, "codec": 1_200_000_000}
_REPLY_ROWS = {"thinker": 2048, "talker": 4096}  # that a request with no limit of its own reserves
_TO_THINKER = {
    **dict.fromkeys(["messages", "clips", "images", "videos", "tools"], Port("list", optional=True)),
    "text": Port("text", optional=True),  # the reply, given: the way to have a text spoken
}
_TO_TALKER = {"plan": Port("dict"), "prompt": Port("dict"), "row": Port("tensor", (1, -1)), "chars": Port("list")}
_TO_TALKER["starts_sentence"] = Port("list", optional=True)  # comes with the row of such a token
TO_CODEC = {"codes": Port("int64", (-1, -1)), "text_ends": Port("list", optional=True)}


class ThinkerSampling(TextSampling):
    use_audio_in_video: bool = True


class _Float32CodecSettings(CheckpointSettings, BatchSettings):
    pass


class _CodecSettings(CheckpointSettings, Code2WavSettings):
    pass


@dataclass(frozen=True)
class Checkpoints:
    thinker: OmniCheckpoint
    talker: OmniCheckpoint
    codec: OmniCheckpoint


@dataclass(frozen=True)
class OmniFamily:
    model_type: str
    codec_part: str
    codec_sampling: type[Sampling]
    codec_dtype: str | None  # if it has only one
    load: Callable[[Checkpoints, StageContext], Stage]  # by `context.name`
    voices: Callable[[Checkpoints], Sequence[str]]

    def graph(
        self, config: Config, checkpoint: Callable[[str, str | None, str], OmniCheckpoint] = OmniCheckpoint
    ) -> Graph:
        def source(stage: str, part: str) -> OmniCheckpoint:
            return checkpoint(config.stage(stage).model or config.model, config.stage(stage).revision, part)

        def spec(name: str, own: OmniCheckpoint, dtype: str | None = None, **declared: Any) -> StageSpec:
            own.check(self.model_type)
            settings = config.settings(name, ThinkerSettings)
            size = weight_bytes(sizes.parameters(own.part, own.section), dtype or settings.dtype)
            working = sizes.code2wav_working(own.section, config) if own.part == "code2wav" else _WORKING[name]
            if name != "codec":
                declared["sizing"] = sizing = own.sizing()
                declared["cache"] = cache_bytes(own.decoder, settings.max_batch * _REPLY_ROWS[name], settings.dtype)
                declared["max_cache"] = max_cache_bytes(own.decoder, settings)
                size = sizing(name, config.stage(name)).total
            load = partial(self.load, checkpoints)
            cores = _CORES if speaks else 1
            return StageSpec(name=name, load=load, fetch=own.fetch, size=size, working=working, cores=cores, **declared)

        checkpoints = Checkpoints(
            source("thinker", "thinker"), source("talker", "talker"), source("codec", self.codec_part)
        )
        speaks = checkpoints.talker.speaks or config.stage("talker").model
        thinker = spec(
            "thinker",
            checkpoints.thinker,
            inputs=_TO_THINKER,
            outputs=THINKER_OUTPUTS | _TO_TALKER,
            sampling=ThinkerSampling,
            settings=ThinkerSettings,
        )
        if not speaks:
            return Graph([thinker], outputs=["text"])
        talker = spec(
            "talker",
            checkpoints.talker,
            inputs=_TO_TALKER,
            outputs=TO_CODEC,
            sampling=TokenSampling,
            settings=EngineSettings,
            checks_prompt=True,
        )
        codec = spec(
            "codec",
            checkpoints.codec,
            self.codec_dtype,
            inputs=TO_CODEC,
            outputs={"audio": Port("audio")},
            sampling=self.codec_sampling,
            settings=_Float32CodecSettings if self.codec_dtype else _CodecSettings,
        )
        made = checkpoints.thinker.section["text_config"]["hidden_size"]
        taken = checkpoints.talker.section.get("thinker_hidden_size") or checkpoints.talker.section["embedding_size"]
        if made != taken:
            raise ConfigError(f"the thinker is {made} wide and the talker takes {taken}; use models of one size")
        voices = tuple(self.voices(checkpoints))
        return Graph(
            [thinker, replace(talker, voices=voices), replace(codec, voices=voices)], outputs=["text", "audio"]
        )
