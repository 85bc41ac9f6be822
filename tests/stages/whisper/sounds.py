"""Sounds that are not speech, and speech made hard to hear. All are at 16 kHz."""

import functools

import numpy as np
import soxr
import transformers
from piper import PiperVoice, SynthesisConfig

import omni
from omni.models import hub
from stages import cascade
from stages.piper import voices

RATE = 16_000


@functools.cache
def _piper(voice, language):
    piper = PiperVoice.load(voices.configured(omni.Config())[voice].fetch()[0])
    piper.config.espeak_voice = language or piper.config.espeak_voice
    return piper


@functools.cache
def say(text, voice="ljspeech", language=None, slowness=1.0):
    """By Piper itself, with no noise. Another language gets its own phonemes, and an English accent."""
    piper = _piper(voice, language)
    settings = SynthesisConfig(noise_scale=0, noise_w_scale=0, length_scale=slowness)
    samples = np.concatenate([chunk.audio_float_array for chunk in piper.synthesize(text, settings)])
    return soxr.resample(samples / 2, piper.config.sample_rate, RATE)


def silence(seconds):
    return np.zeros(int(seconds * RATE), np.float32)


def trimmed(samples):
    loud = np.flatnonzero(np.abs(samples) > np.abs(samples).max() / 30)
    return samples[loud[0] : loud[-1]]


def joined(*parts):
    return omni.Audio(np.concatenate(parts).astype(np.float32), RATE)


def _tone(pitch, overtones):
    phase = 2 * np.pi * np.cumsum(pitch) / RATE
    return sum(weight * np.sin(number * phase) for number, weight in enumerate(overtones, 1))


def _scaled(samples):
    return (0.4 * samples / np.abs(samples).max()).astype(np.float32)


def music(seconds, seed=0):
    """Plucked chords over a drum."""
    random = np.random.default_rng(seed)
    beats = []
    time = np.arange(int(RATE * random.uniform(0.2, 0.4))) / RATE
    for beat in range(int(seconds * RATE) // len(time) + 1):
        notes = 110 * 2 ** (random.choice([0, 3, 5, 7, 10, 12, 15, 19, 24], 3) / 12)
        chord = sum(_tone(np.full(len(time), note), [1, 0.5, 0.3, 0.2]) for note in notes) * np.exp(-5 * time)
        beats.append(chord + beat % 2 * random.normal(size=len(time)) * np.exp(-40 * time))
    return _scaled(np.concatenate(beats)[: int(seconds * RATE)])


def _calls(seconds, seed, length, pitch, overtones, roughness):
    random = np.random.default_rng(seed)
    parts = []
    while sum(map(len, parts)) < seconds * RATE:
        along = np.linspace(0, 1, int(RATE * length * random.uniform(0.7, 1.4)))
        glide = pitch * random.uniform(0.8, 1.3) * (1 + 0.5 * np.sin(np.pi * along * random.uniform(0.6, 1.6)))
        call = _tone(glide, overtones) + roughness * random.normal(size=len(along))
        parts += [call * np.sin(np.pi * along) ** 0.5, silence(random.uniform(0.1, 0.9))]
    return _scaled(distant(np.nan_to_num(np.concatenate(parts))[: int(seconds * RATE)], 30))


def whale(seconds, seed=0):
    return _calls(seconds, seed, 1.8, 220, [1, 0.6, 0.4, 0.1], 0.02)


def barking(seconds, seed=0):
    return _calls(seconds, seed, 0.16, 330, [0.6, 1, 0.8, 0.5, 0.3], 0.5)


def under(samples, other, decibels):
    """With `other` that much below it."""
    other = np.resize(other, len(samples))
    return (samples + other * samples.std() / other.std() * 10 ** (-decibels / 20)).astype(np.float32)


def hiss(seconds, seed=0):
    return _scaled(np.random.default_rng(seed).normal(size=int(seconds * RATE)))


def distant(samples, decibels=10):
    """In a hall whose echo is louder than the direct sound, with hiss that much below."""
    echo = hiss(0.8) * np.exp(-np.arange(int(0.8 * RATE)) / RATE * 9)
    echo[0], size = np.linalg.norm(echo) / 2, len(samples) + len(echo)
    heard = np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(echo, size))[: len(samples)]
    return under(_scaled(heard) / 10, hiss(5, 1), decibels)


def sung(text, voice="ljspeech"):
    """Drawn out, and put on a melody by a vocoder: each frame's envelope shapes a tone with vibrato."""
    speech = say(text, voice, slowness=1.9)
    time = np.arange(len(speech)) / RATE
    steps = np.array([0, 2, 4, 7, 4, 5, 2])[(time * 2).astype(int) % 7] + 0.3 * np.sin(2 * np.pi * 5.5 * time)
    tone = _tone(196 * 2 ** (steps / 12), [1] * 24) + 2 * hiss(1)[np.arange(len(time)) % RATE]
    out = 0 * speech
    for at in range(0, len(speech) - 512, 128):
        words, note = (np.fft.rfft(each[at : at + 512] * np.hanning(512)) for each in (speech, tone))
        shape, flat = (np.convolve(np.abs(each), np.hanning(17), "same") for each in (words, note))
        out[at : at + 512] += np.fft.irfft(note * shape / flat) * np.hanning(512)
    return _scaled(out)


@functools.cache
def _reference():
    folder = hub.fetch_checkpoint(cascade.LITE.listener)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    return model.float(), transformers.WhisperProcessor.from_pretrained(folder)


def transformers_text(samples, **settings):
    model, processor = _reference()
    made = model.generate(**processor(samples, sampling_rate=RATE, return_tensors="pt"), **settings)
    return processor.decode(made[0], skip_special_tokens=True).strip()


def transformers_words(samples):
    """Each word of an English window, and its start, as transformers' pipeline gives them."""
    model, processor = _reference()
    inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    made = model.generate(**inputs, language="en", return_token_timestamps=True, return_dict_in_generate=True)
    output = {"tokens": made["sequences"], "token_timestamps": made["token_timestamps"]}
    options = {"return_timestamps": "word", "return_language": False, "time_precision": 0.02}
    chunks = processor.tokenizer._decode_asr([output], **options)[1]["chunks"]
    return [(chunk["text"].strip(), chunk["timestamp"][0]) for chunk in chunks]
