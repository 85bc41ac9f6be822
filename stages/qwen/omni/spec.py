"""thinker -> talker -> codec, for either family. The stages' modules are imported only where they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
from stages.qwen.omni import sizes
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.spec import TO_CODEC, Code2WavSettings, code2wav_working

# Talker and codec are both busy for all of a reply. Were each to use every core, its threads would keep
# waiting for one that has been put aside, and the first audio would take nearly three times as long.
_CORES = 0.5
_TO_THINKER = {
    **dict.fromkeys(["messages", "clips", "images", "videos", "tools"], Port("list", optional=True)),
    "text": Port("text", optional=True),  # the reply, given: the way to have a text spoken
}
_TO_TALKER = {
    "lengths": Port("dict"),
    "prompt": Port("dict"),
    "token_embeds": Port("tensor", (1, -1)),
    "text_end": Port("list"),
    "starts_sentence": Port("list", optional=True),  # comes with the embeddings of such a token
}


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
    load: Callable[[Checkpoints, StageContext], Stage]  # by `context.name`
    voices: Callable[[Checkpoints], Sequence[str]]
    codec_dtype: str | None = None  # if it has only one

    def graph(self, config: Config, kind: type[OmniCheckpoint] = OmniCheckpoint) -> Graph:
        def checkpoint(stage: str, part: str) -> OmniCheckpoint:
            return kind(config.stage(stage).model or config.model, config.stage(stage).revision, part)

        checkpoints = Checkpoints(
            checkpoint("thinker", "thinker"), checkpoint("talker", "talker"), checkpoint("codec", self.codec_part)
        )
        speaks = checkpoints.talker.speaks or config.stage("talker").model
        spec = partial(StageSpec, load=partial(self.load, checkpoints), cores=_CORES if speaks else 1)
        # Each `working` is an estimate for placement on a GPU; the stages that have a cache then measure it.
        thinker = spec(
            name="thinker",
            inputs=_TO_THINKER,
            outputs=THINKER_OUTPUTS | _TO_TALKER,
            sampling=ThinkerSampling,
            settings=ThinkerSettings,
            working=2_500_000_000,
        )
        thinker = self._with_decoder(thinker, checkpoints.thinker, config, reply_tokens=2048)
        if not speaks:
            return Graph([thinker], outputs=["text"])
        talker = spec(
            name="talker",
            inputs=_TO_TALKER,
            outputs=TO_CODEC,
            sampling=TokenSampling,
            settings=EngineSettings,
            checks_prompt=True,
            working=500_000_000,
        )
        talker = self._with_decoder(talker, checkpoints.talker, config, reply_tokens=4096)
        checkpoints.codec.check(self.model_type)
        thinker_width = checkpoints.thinker.section["text_config"]["hidden_size"]
        width = checkpoints.talker.section.get("thinker_hidden_size") or checkpoints.talker.section["embedding_size"]
        if thinker_width != width:
            raise ConfigError(
                f"the thinker is {thinker_width} wide and the talker takes {width}; use models of one size"
            )
        section = checkpoints.codec.section
        dtype = self.codec_dtype or config.settings("codec", _CodecSettings).dtype
        codec = spec(
            name="codec",
            fetch=checkpoints.codec.fetch,
            inputs=TO_CODEC,
            outputs={"audio": Port("audio")},
            sampling=self.codec_sampling,
            settings=_Float32CodecSettings if self.codec_dtype else _CodecSettings,
            voices=tuple(self.voices(checkpoints)),
            size=weight_bytes(sizes.parameters(self.codec_part, section), dtype),
            working=code2wav_working(section, config) if self.codec_part == "code2wav" else 1_200_000_000,
        )
        return Graph([thinker, replace(talker, voices=codec.voices), codec], outputs=["text", "audio"])

    def _with_decoder(
        self, spec: StageSpec, checkpoint: OmniCheckpoint, config: Config, reply_tokens: int
    ) -> StageSpec:
        """Adds its files and its memory. A request with no limit of its own reserves `reply_tokens`."""
        checkpoint.check(self.model_type)
        settings = config.settings(spec.name, ThinkerSettings)
        sizing = checkpoint.sizing()
        return replace(
            spec,
            fetch=checkpoint.fetch,
            sizing=sizing,
            size=sizing(spec.name, config.stage(spec.name)).total,
            cache=cache_bytes(checkpoint.decoder, settings.max_batch * reply_tokens, settings.dtype),
            max_cache=max_cache_bytes(checkpoint.decoder, settings),
        )
