"""The lite pipeline on its real models, against transformers, Piper and Whisper's ears."""

import numpy as np
import pytest
from piper import PiperVoice, SynthesisConfig

import omni
from omni.config import load_config
from omni.models import hub
from omni.types.events import collect
from stages import cascade
from stages.piper import voices
from tests.omni.engine.checkpoints import reference
from tests.support import assert_same_reply, by_name, is_idle, of_kind, spoken, word_error_rate

STORY = (
    "The old lighthouse keeper climbed the stairs every evening. He cleaned the great glass lamp and watched "
    "the ships pass by. One winter night a storm broke the window, and the light went out. He carried a candle "
    "to the top and held it in his hands until morning. The sailors saw the small flame and turned away from the "
    "rocks. In spring they came back with bread, coffee and a new window. They stayed for a week and painted the "
    "tower red and white. After that he was never lonely again, because every captain stopped to say hello. "
    "When he grew too old for the stairs, his daughter took over the work."
)


def hear(lite, *audio):
    return lite.generate(spoken(*audio), modalities=["transcript"]).transcript


def test_a_spoken_question_gets_a_spoken_correct_answer(lite, question):
    reply = lite.generate(spoken(question))
    assert reply.transcript == "What is the capital of France?"
    assert "Paris" in reply.text
    assert "Paris" in hear(lite, reply.audio)


@pytest.mark.parametrize("voice", ["ljspeech", "john"])
def test_whisper_reads_the_reply_back(lite, voice):
    reply = lite.generate("Why is the sky blue?", max_tokens=48, voice=voice, seed=0)
    assert word_error_rate(reply.text, hear(lite, reply.audio)) < 0.15


@pytest.mark.parametrize(
    "prompt",
    ["Why is the sky blue?", pytest.param(f"Summarise this: {STORY} {STORY}", marks=pytest.mark.slow)],
    ids=["short", "long"],
)
def test_greedy_tokens_equal_transformers(lite, prompt):
    reply = lite.generate(prompt, max_tokens=40, modalities=["tokens"])
    assert reply.outputs["tokens"] == reference(hub.fetch_checkpoint(cascade.LITE.thinker), prompt, 40)


@pytest.mark.parametrize("voice", ["ljspeech", "john"])
def test_the_streamed_halves_equal_the_whole_piper_model(lite, voice):
    text = "The quick brown fox jumps over the lazy sleeping dog."
    events = list(lite.stream(inputs={"text": text}, voice=voice, sampling={"talker": {"temperature": 0}}))
    piper = PiperVoice.load(voices.configured(omni.Config())[voice].fetch()[0])
    (whole,) = piper.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False))
    np.testing.assert_allclose(collect(events).audio.samples, whole.audio_float_array, atol=1e-4, rtol=0)
    assert [len(event.samples) // 256 for event in of_kind(events, omni.AudioDelta)][:2] == [32, 64]


@pytest.mark.parametrize("frames", [1, 31, 32, 33, 44, 45, 46, 700])
def test_codec_windows_lose_nothing_at_their_borders(lite, frames):
    latents = np.random.default_rng(0).normal(size=(frames, 192)).astype(np.float32)
    whole = lite._runtime._hosts["codec", 0]._stage.voices["ljspeech"].samples(latents, 0, frames)
    assert len(whole) == 256 * frames
    np.testing.assert_allclose(lite.generate(inputs={"latents": latents}).audio.samples, whole, atol=1e-4, rtol=0)


def test_the_seed_decides_the_speech(lite):
    one, again, other = (lite.generate(inputs={"text": "Good morning."}, seed=seed) for seed in (1, 1, 2))
    assert_same_reply(one, again)
    assert np.abs(one.audio.samples[:9000] - other.audio.samples[:9000]).max() > 0.01


def test_replies_are_the_same_streamed_or_given_whole_and_alone_or_among_others(lite, question):
    requests = [
        omni.Request(**spoken(part), seed=seed, voice=voice, temperature=0.8, max_tokens=24)
        for seed, (part, voice) in enumerate(
            [("Name a fruit.", "john"), (question, "ljspeech"), ("Hello!", "ljspeech")]
        )
    ]
    for request, stream in [(request, lite.stream(request)) for request in requests]:
        reply = collect(list(stream))
        assert_same_reply(reply, lite.generate(request))
        at_once = lite.generate(inputs={"text": reply.text}, seed=request.seed, voice=request.voice)
        np.testing.assert_allclose(at_once.audio.samples, reply.audio.samples, atol=1e-4, rtol=0)
    assert is_idle(lite.stats())


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 30])
def test_a_reply_that_is_cut_off_is_spoken_to_its_last_token(lite, max_tokens):
    events = list(lite.stream("Why is the sky blue?", max_tokens=max_tokens))
    ends = [event.text_end for event in of_kind(events, omni.AudioDelta)]
    reply = collect(events)
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", max_tokens)
    assert ends == sorted(ends)
    assert ends[-1] == len(reply.text)


def test_a_stop_string_is_neither_sent_nor_spoken(lite):
    reply = lite.generate("What is the capital of France?", stop="is Par", seed=0)
    assert reply.text == "The capital of France "
    assert word_error_rate(reply.text, hear(lite, reply.audio)) == 0


def test_text_requests_use_the_thinker_alone(lite):
    before = by_name(lite.stats())
    assert lite.generate("Hello!", max_tokens=3, modalities=["text"]).audio is None
    assert [name for name, stage in by_name(lite.stats()).items() if stage != before[name]] == ["thinker"]


def test_text_with_nothing_to_say_or_a_great_many_phonemes(lite):
    assert lite.generate(inputs={"text": "**🙂** ..."}).audio is None
    latents = [event.value for event in lite.stream(inputs={"text": "777,777,777,777 " * 4}, modalities=["latents"])
               if isinstance(event, omni.TensorDelta)]  # fmt: skip
    assert len(latents) > 1
    assert max(map(len, latents)) < 3000


@pytest.mark.slow
def test_a_recording_longer_than_a_window_is_heard_whole(lite):
    audio = lite.generate(inputs={"text": STORY}, seed=0).audio
    assert audio.duration > 32
    assert word_error_rate(STORY, hear(lite, audio)) < 0.05


def test_silence_and_noise_are_not_turned_into_words(lite, question):
    noise = np.random.default_rng(0).normal(size=48_000)
    room = np.fft.irfft(np.fft.rfft(noise) / np.arange(1, 24_002) ** 0.5) * 0.05
    sounds = [np.zeros(16_000 * 70), np.zeros(1), noise * 0.01, room, np.sin(np.arange(48_000) / 51) * 0.1]
    clips = [omni.Audio(sound, 16_000) for sound in sounds]
    heard = of_kind(lite.stream(spoken(*clips, question), modalities=["transcript"]), omni.Transcript)
    assert [event.text for event in heard] == [""] * 5 + ["What is the capital of France?"]


def test_any_piper_voice_can_be_named_in_the_config():
    found = voices.configured(load_config("lite", {"voice": "de_DE-eva_k-x_low", "voices.cori": "en_GB-cori-high"}))
    assert found["de_DE-eva_k-x_low"].file == "de/de_DE/eva_k/x_low/de_DE-eva_k-x_low.onnx"
    assert found["en_GB-cori-high"].file == "en/en_GB/cori/high/en_GB-cori-high.onnx"


@pytest.mark.slow
def test_a_voice_with_a_deeper_vocoder_streams_exactly_too():
    text = "The quick brown fox jumps over the lazy dog."
    config = load_config("lite", {"voices.cori": "en_GB-cori-high"})
    speech = omni.Graph(list(cascade.lite(config).stages.values())[2:], voices=["en_GB-cori-high"])
    path = voices.configured(config)["en_GB-cori-high"].fetch()[0]
    with omni.Pipeline(speech, runtime="local") as pipeline:
        reply = pipeline.generate(inputs={"text": text}, sampling={"talker": {"temperature": 0}})
    (whole,) = PiperVoice.load(path).synthesize(
        text, SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    )
    np.testing.assert_allclose(reply.audio.samples, whole.audio_float_array, atol=1e-4, rtol=0)
