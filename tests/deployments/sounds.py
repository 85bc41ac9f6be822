"""What a microphone may hear, as 16-bit PCM at 24 kHz."""

import numpy as np
import soxr

from omni.media.encode import pcm16

RATE = 24_000


def silence(ms):
    return bytes(48 * ms)


def pcm(audio):
    """With no silence at either end."""
    loud = np.flatnonzero(np.abs(audio.samples) > 0.02)
    return pcm16(soxr.resample(audio.samples[loud[0] : loud[-1]], audio.sample_rate, RATE))


def cough(ms, pitch, seed=0):
    """Noise and a rough, falling pitch through a vowel's formants. Unlike hiss, Silero often takes it for speech."""
    random = np.random.default_rng(seed)
    count = ms * RATE // 1000
    part = np.linspace(0, 1, count)
    cycles = np.cumsum(pitch * (1 - 0.3 * part) * random.normal(1, 0.1, count)) / RATE
    source = 10 * np.diff(np.floor(cycles), prepend=0) + random.normal(size=count) * np.exp(-3 * part)
    hertz = np.fft.rfftfreq(count, 1 / RATE)
    formants = sum(1 / (1 + ((hertz - centre) / 90) ** 2) for centre in (550, 1450, 2500))
    sound = np.fft.irfft(np.fft.rfft(source) * formants, count) * np.exp(-2 * part)
    return pcm16((0.6 * sound / np.abs(sound).max()).astype(np.float32))
