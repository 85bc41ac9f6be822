import base64
import io
import wave

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

import omni
from omni.media.decode import decode_audio
from omni.media.encode import FILE_FORMATS, Resampler, encode, pcm16
from tests.omni.media.files import audio_file

pytestmark = pytest.mark.filterwarnings("error")  # what PyAV deprecates, its next release removes


def tone(rate, seconds=1):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)).astype(np.float32)


def test_every_pcm16_value_comes_back():
    values = np.arange(-32768, 32768).astype("<i2")
    samples = (values / 32768).astype(np.float32)
    assert pcm16(samples) == values.tobytes()
    np.testing.assert_array_equal(decode_audio(encode(samples, 16_000, "wav"), 16_000, 9), samples)
    assert np.frombuffer(pcm16(np.array([1, 9, -9], np.float32)), "<i2").tolist() == [32767, 32767, -32768]


@pytest.mark.parametrize("format", FILE_FORMATS)
def test_a_tone_keeps_its_pitch_and_level_in_every_format(format):
    text = base64.encodebytes(encode(tone(22_050), 22_050, format)).decode().replace("=", "")  # wrapped, unpadded
    middle = decode_audio({"base64": text}, 16_000, 9)[4000:12_000]
    assert np.abs(np.fft.rfft(middle)).argmax() == 220
    assert middle.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


def test_stereo_is_mixed_down_and_resampled():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, 44_100, 0, "NONE", ""))
        writer.writeframes(pcm16(np.stack([tone(44_100), np.zeros(44_100)], 1)))
    np.testing.assert_allclose(decode_audio(file.getvalue(), 16_000, 9)[99:-99], tone(16_000)[99:-99] / 2, atol=1e-3)


@given(st.lists(st.integers(0, 22_050), max_size=6))
def test_resampling_a_stream_equals_resampling_the_whole(cuts):
    resampler = Resampler(24_000)
    pieces = [resampler.push(piece, 22_050) for piece in np.split(tone(22_050), sorted(cuts))]
    np.testing.assert_allclose(
        np.concatenate([*pieces, resampler.flush()]), soxr.resample(tone(22_050), 22_050, 24_000), atol=1e-6
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "cannot be decoded"),
        (b"not audio at all" * 99, "cannot be decoded"),
        (encode(tone(8000)[:0], 8000, "wav"), "no samples"),
        (encode(tone(8000, 3), 8000, "flac"), "max_audio_seconds"),
        ({"base64": "@@@@"}, "not valid base64"),
        ({"samples": np.array([np.nan]), "sample_rate": 16_000}, "NaN"),
        ({"samples": np.zeros((9, 2)), "sample_rate": 16_000}, "1-D"),
        ({"samples": np.zeros(9), "sample_rate": 0}, "sample rate"),
    ],
    ids=range(8),
)
def test_bad_audio(source, message):
    with pytest.raises(omni.InvalidRequest, match=message):
        decode_audio(source, 16_000, 2)


def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    omni.Audio(tone(8000), 8000).save("other.wav")
    with pytest.raises(omni.InvalidRequest, match="cannot be decoded"):
        decode_audio(b"ffconcat version 1.0\nfile other.wav\n", 16_000, 9)


@pytest.mark.parametrize(("channels", "gain"), [("inverted", 1), ("stereo", 1), ("right", 0.5)])
def test_channels_are_averaged_unless_they_cancel(channels, gain):
    file = audio_file(tone(16_000), 16_000, "wav", "pcm_f32le", 16_000, channels)
    np.testing.assert_allclose(decode_audio(file, 16_000, 9), gain * tone(16_000), atol=1e-6)


def test_a_tag_that_is_not_utf8_is_passed_over():
    file = audio_file(tone(16_000), 16_000, "wav", "pcm_f32le", 16_000)
    assert b"Lavf" in file
    np.testing.assert_array_equal(decode_audio(file.replace(b"Lavf", b"Caf\xe9"), 16_000, 9), tone(16_000))
