"""Files with a late start, gaps, several tracks or several parts."""

import io
import struct
import wave
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omni
from omni.media import decode
from omni.media.decode import decode_audio
from omni.media.encode import encode, pcm16
from tests.omni.media.files import audio_file, timed_file

pytestmark = pytest.mark.filterwarnings("error")
RATE = 48_000


def tone(pitch=440, seconds=1):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(RATE * seconds) / RATE)).astype(np.float32)


def heard(file, **options):
    return decode_audio(file, 16_000, 60, **options)


def edges(samples):
    """The times at which sound starts and stops."""
    loud = samples[: len(samples) // 800 * 800].reshape(-1, 800).std(1) > 0.1
    return (np.flatnonzero(np.diff(np.r_[False, loud, False])) / 20).tolist()


def pitch(samples):
    return np.abs(np.fft.rfft(samples, 16_000)).argmax()


@pytest.mark.parametrize(
    ("container", "codec", "film", "starts", "expected"),
    [
        ("matroska", "aac", 9, [2, 6], [2, 3, 6, 7]),
        ("mp4", "aac", 9, [2, 6], [2, 3, 6, 7]),
        ("mpeg", "mp2", 4, [0, 1], [0, 2]),
        ("webm", "libopus", 0, [0, 16], [0, 1, 16, 17]),
        ("ipod", "aac", 0, [0, 16], [0, 1, 16, 17]),
        ("webm", "libopus", 0, [5000], [0, 1]),  # cut from a live stream
        ("mpegts", "mp2", 18, [0, 16], [0, 1, 16, 17]),  # the picture goes on, so it is a pause
        ("mpegts", "mp2", 0, [0, 9000], [0, 2]),  # the clock was reset
    ],
)
def test_sound_lies_where_its_timestamps_say(container, codec, film, starts, expected):
    file = timed_file(container, codec, [[(start, tone()) for start in starts]], film)
    assert edges(heard(file)) == pytest.approx(expected, abs=0.2)


def test_a_gap_counts_towards_the_limit_before_it_is_filled(monkeypatch):
    monkeypatch.setattr(decode, "_silence", None)
    with pytest.raises(omni.InvalidRequest, match="max_audio_seconds"):
        heard(timed_file("webm", "libopus", [[(0, tone()), (10**6, tone())]]))


@pytest.mark.parametrize(
    ("container", "codec", "first", "second"),
    [
        ("mp3", "libmp3lame", (44_100, "mono"), (48_000, "mono")),
        ("mp3", "libmp3lame", (44_100, "mono"), (44_100, "stereo")),
        ("mpegts", "ac3", (48_000, "stereo"), (48_000, "mono")),
        ("adts", "aac", (32_000, "mono"), (48_000, "mono")),
        ("ogg", "vorbis", (44_100, "stereo"), (48_000, "stereo")),
        ("wav", "pcm_s16le", (16_000, "mono"), (44_100, "stereo")),
    ],
)
def test_rate_and_channels_may_change_midway(container, codec, first, second):
    one = audio_file(tone(440, 2), RATE, container, codec, *first)
    samples = heard(one + audio_file(tone(660, 2), RATE, container, codec, *second))
    assert len(samples) / 16_000 == pytest.approx(4, abs=0.15)
    assert (pitch(samples[8000:]), pitch(samples[40_000:])) == (440, 660)


@pytest.mark.parametrize(("first", "default", "number"), [(300, 1, 2), (300, None, 1), (0, 0, 2)])
def test_the_default_track_is_heard_unless_it_is_silent(first, default, number):
    file = timed_file("matroska", "aac", [[(0, tone(first))], [(0, tone(600))]], default=default)
    warnings = []
    assert pitch(heard(file, warn=warnings.append)) == 300 * number
    assert [f"only track {number} was heard" in each for each in warnings] == [True]


SAMPLES = (np.random.default_rng(0).integers(-9999, 9999, 2000) / 32768).astype(np.float32)


@given(st.sets(st.integers(1, 1999), max_size=4), st.sampled_from(["whole", "streamed", "bare"]))
def test_a_wav_in_pieces_is_the_whole(cuts, kind):
    """The later pieces have a true header, one with no length, or none."""
    pieces = [encode(SAMPLES[a:b], 16_000, "wav") for a, b in pairwise([0, *sorted(cuts), 2000])]
    if kind == "streamed":
        pieces = [b"RIFF" + b"\xff" * 4 + each[8:40] + b"\xff" * 4 + each[44:] for each in pieces]
    if kind == "bare":
        pieces = [pieces[0], *(each[44:] for each in pieces[1:]), *[pcm16(SAMPLES)]]
    np.testing.assert_array_equal(heard(b"".join(pieces)), np.tile(SAMPLES, 1 + (kind == "bare")))


@pytest.mark.parametrize("tail", [b"LIST" + struct.pack("<I", 100) + b"x" * 100, b"TAG" + b"x" * 125], ids=len)
@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_tags_after_a_wavs_samples_are_no_sound(tail, padding):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 1, 16_000, 0, "NONE", ""))
        writer.writeframes(b"\x80" * 999)
    np.testing.assert_array_equal(heard(file.getvalue()[: 44 + 999] + padding + tail), np.zeros(999))


def test_the_number_of_joined_files_is_limited(monkeypatch):
    monkeypatch.setattr(decode, "MAX_JOINED", 3)
    with pytest.raises(omni.InvalidRequest, match="over 3 files"):
        heard(encode(SAMPLES, 16_000, "wav") * 4)
