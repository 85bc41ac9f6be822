"""encoder -> talker -> codec. Each stage's module is imported only where that stage runs."""

from functools import partial

from omni import Config, ConfigError, Graph, Port, Stage, StageContext, StageSpec, quote
from omni.models import (
    EngineSettings,
    ThinkerSettings,
    cache_bytes,
    decoder_parameters,
    max_cache_bytes,
    weight_bytes,
)
from stages.qwen.spec import TO_CODEC, Code2WavSampling, Code2WavSettings, code2wav_working
from stages.qwen.tts.checkpoint import KEPT_VOICES, MODEL_TYPE, TTSCheckpoint
from stages.qwen.tts.settings import sampling_of

_TO_CODEC = TO_CODEC | {"reference_codes": Port("int64", (-1, -1), optional=True)}
_CODEC_PARAMETERS = 114_000_000
_ENCODER_PARAMETERS = 68_000_000  # alike in all checkpoints
_REPLY_TOKENS = 1024  # that a sentence or two reserve


def build(config: Config) -> Graph:
    return Graph(specs(config), outputs=["audio"])


def specs(config: Config, streams: bool = False) -> list[StageSpec]:
    """A chain. With `streams`, text goes into speech that is under way unless a request says otherwise."""
    settings = config.settings("talker", ThinkerSettings)
    checkpoint = TTSCheckpoint(settings.model or config.model, settings.revision)
    if (
        checkpoint.raw.get("model_type") != MODEL_TYPE
        or checkpoint.raw.get("tokenizer_type") != "qwen3_tts_tokenizer_12hz"
    ):
        raise ConfigError(f"{checkpoint.model} is not a 12Hz Qwen3-TTS checkpoint; name one that is")
    if checkpoint.kind not in ("base", "custom_voice", "voice_design"):
        raise ConfigError(f"{checkpoint.model} has the tts_model_type {quote(checkpoint.kind)}, which is not supported")
    if problem := checkpoint.language_problem(str(config.stage("talker").sampling.get("language", "auto"))):
        raise ConfigError(problem)
    section = checkpoint.talker
    clones = checkpoint.kind == "base"
    predictor = section["code_predictor_config"]
    tables = section["text_hidden_size"] * (
        section["text_vocab_size"] + section["text_hidden_size"] + section["hidden_size"]
    )
    tables += (
        2 * section["hidden_size"] * (section["vocab_size"] + section["num_code_groups"] * predictor["vocab_size"])
    )
    voice = {"voiceprint": Port("dict"), "reference_text": Port("text", optional=True)} if clones else {}
    encoder = StageSpec(
        name="encoder",
        load=partial(_load, checkpoint, streams),
        fetch=checkpoint.fetch_codec,
        inputs={"voice_reference": Port("dict")},
        outputs={"voiceprint": Port("dict")},
        size=weight_bytes(_ENCODER_PARAMETERS, "float32"),
        working=10**9,
    )
    talker = StageSpec(
        name="talker",
        load=encoder.load,
        fetch=checkpoint.fetch,
        inputs={"text": Port("text", stream=True)} | voice,
        outputs=_TO_CODEC,
        sampling=sampling_of(checkpoint),
        settings=EngineSettings,
        checks_prompt=True,
        hints={"voice_reference": "the Base checkpoints do, such as Qwen/Qwen3-TTS-12Hz-0.6B-Base"},
        voices=tuple(section.get("spk_id") or ()) if checkpoint.kind == "custom_voice" else (),
        cores=0.5,  # it and the codec are both busy for all of a reply
        size=weight_bytes(decoder_parameters(section) + decoder_parameters(predictor) + tables, settings.dtype),
        working=500_000_000,
        cache=cache_bytes(section, settings.max_batch * _REPLY_TOKENS, settings.dtype),
        max_cache=max_cache_bytes(section, settings),
    )
    codec = StageSpec(
        name="codec",
        load=encoder.load,
        fetch=checkpoint.fetch_codec,
        inputs=_TO_CODEC,
        outputs={"audio": Port("audio")},
        sampling=Code2WavSampling,
        settings=Code2WavSettings,
        cores=0.5,
        size=weight_bytes(_CODEC_PARAMETERS, config.stage("codec").dtype),
        working=code2wav_working(checkpoint.codec["decoder_config"], config, KEPT_VOICES if clones else 0),
    )
    return [encoder, talker, codec] if clones else [talker, codec]


def _load(checkpoint: TTSCheckpoint, streams: bool, context: StageContext) -> Stage:
    if context.name == "encoder":
        from stages.qwen.tts.encoder import VoiceEncoder

        return VoiceEncoder(context, checkpoint)
    if context.name == "talker":
        from stages.qwen.tts.talker import TTSTalker

        return TTSTalker(context, checkpoint, streams)
    from stages.qwen.tts.codec import TTSCodec

    return TTSCodec(context, checkpoint)
