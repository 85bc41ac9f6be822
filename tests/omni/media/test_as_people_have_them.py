import io
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soxr
from PIL import Image, ImageOps

import omni
from omni.config import Limits
from omni.media.decode import decode_audio
from omni.media.pictures import VideoSource, decode_image
from tests.omni.media.files import audio_file, image_file, video_file

RECORDINGS = {
    "wav 8-bit": ("wav", "pcm_u8", 11_025),
    "wav 16-bit, stereo": ("wav", "pcm_s16le", 44_100, "stereo"),
    "wav 24-bit, extensible": ("wav", "pcm_s24le", 96_000),
    "wav 32-bit, one silent channel": ("wav", "pcm_s32le", 48_000, "right"),
    "wav float": ("wav", "pcm_f32le", 32_000),
    "wav mu-law": ("wav", "pcm_mulaw", 8_000),
    "wav of unknown length": ("wav", "pcm_s16le", 16_000, "mono", True),
    "aiff": ("aiff", "pcm_s16be", 22_050),
    "flac": ("flac", "flac", 88_200, "stereo"),
    "mp3 with cover art": ("mp3", "libmp3lame", 44_100, "stereo", False, True),
    "ogg": ("ogg", "vorbis", 44_100, "stereo"),
    "opus": ("ogg", "libopus", 48_000),
    "m4a": ("ipod", "aac", 44_100),
    "webm": ("webm", "libopus", 48_000),
    "webm from a browser": ("webm", "libopus", 48_000, "mono", True),
}


def recording(question, name):
    return audio_file(question.samples, question.sample_rate, *RECORDINGS[name])


@pytest.mark.parametrize("name", RECORDINGS)
def test_it_is_the_same_sound(question, name):
    expected = soxr.resample(question.samples, question.sample_rate, 16_000)
    got = decode_audio(recording(question, name), 16_000, 9)
    assert abs(len(got) - len(expected)) < 800
    delay = np.correlate(got[:16_800], expected[:16_000]).argmax()  # some encoders add one
    assert np.corrcoef(expected[:16_000], got[delay : delay + 16_000])[0, 1] > 0.95


@pytest.mark.parametrize("name", [name for name in RECORDINGS if "unknown" not in name and "browser" not in name])
def test_a_cut_off_file_is_refused(question, name):
    data = recording(question, name)
    with pytest.raises(omni.InvalidRequest, match=r"cut off|cannot be decoded"):
        decode_audio(data[: len(data) * 6 // 10], 16_000, 9)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_header_written_before_the_length_was_known(question, size):
    data = bytearray(recording(question, "wav 16-bit, stereo"))
    expected = decode_audio(bytes(data), 16_000, 9)
    at = data.index(b"data")
    data[4:8] = data[at + 4 : at + 8] = struct.pack("<I", size)
    np.testing.assert_array_equal(decode_audio(bytes(data), 16_000, 9), expected)


@pytest.mark.parametrize("name", ["flac", "mp3 with cover art", "webm from a browser"])
def test_what_is_too_long_is_refused_undecoded(question, name, monkeypatch):
    data = recording(question, name)
    monkeypatch.setattr(soxr, "ResampleStream", None)
    with pytest.raises(omni.InvalidRequest, match="max_audio_seconds"):
        decode_audio(data, 16_000, 0.5)


COLOURS = np.kron(
    np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [255, 255, 255]]], np.uint8), np.ones((16, 24, 1), np.uint8)
)


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("P", "PNG"),
        ("P", "GIF"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("RGBA", "WEBP"),
        ("RGB", "AVIF"),
        ("L", "JPEG"),
        ("LA", "PNG"),
        ("1", "PNG"),
    ],
)
def test_pictures(mode, format):
    picture = Image.fromarray(COLOURS).convert(mode)
    file = io.BytesIO()
    picture.save(file, format)
    got = decode_image(file.getvalue(), Limits(), "it").astype(int)
    expected = np.asarray(picture.convert("RGB")) if mode in ("L", "LA", "1") else COLOURS
    assert np.abs(got - expected)[8::16, 12::24].max() < 9


def test_a_heic_photo_is_turned_once_and_a_damaged_one_is_refused():
    """pillow-heif wrote it from COLOURS, to be turned clockwise."""
    data = Path(__file__).with_name("turned.heic").read_bytes()
    assert np.abs(decode_image(data, Limits(), "it").astype(int) - np.rot90(COLOURS, -1))[12::24, 8::16].max() < 9
    for whole in (data, image_file(COLOURS, "AVIF")):
        for damaged in (whole[:-40], whole[: whole.index(b"mdat") + 4].ljust(len(whole), b"\xff")):
            with pytest.raises(omni.InvalidRequest, match="cannot be decoded"):
                decode_image(damaged, Limits(), "it")


def test_video_that_is_turned_uneven_or_one_frame_long():
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", 30, width=48, height=32, time_base=Fraction(1, 1000))
        for milliseconds in (0, 100, 1500, 1600):
            frame = av.VideoFrame.from_ndarray(COLOURS, format="rgb24")
            frame.pts = milliseconds
            frame.time_base = Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    # The track's matrix, as a phone that is held upright writes it: a quarter turn clockwise.
    data, upright, turned = (
        file.getvalue(),
        *(struct.pack(">5i", *each) for each in [(65536, 0, 0, 0, 65536), (0, 65536, 0, -65536, 0)]),
    )
    at = data.index(upright, data.index(b"tkhd"))
    video = VideoSource(data[:at] + turned + data[at + 20 :], Limits(), "it")
    np.testing.assert_allclose(video.times, [0, 0.1, 1.5, 1.6], atol=0.02)
    (frame,) = video.frames([2])
    assert np.abs(frame.astype(int) - np.rot90(COLOURS, -1))[12::24, 8::16].max() < 9
    single = VideoSource(video_file([COLOURS], 25), Limits(), "it")
    np.testing.assert_array_equal(list(single.frames([0, 0])), [COLOURS] * 2)


def test_joined_and_padded_mp3s(question):
    data = audio_file(question.samples, question.sample_rate, "mp3", "libmp3lame", 24_000, live=True)
    once = len(decode_audio(data, 16_000, 9))
    assert len(decode_audio(data * 2 + bytes(1024), 16_000, 9)) == pytest.approx(2 * once, abs=1600)


@pytest.mark.parametrize(("container", "codec"), [("matroska", "ffv1"), ("avi", "mpeg4")])
def test_a_cut_off_video_is_refused(container, codec):
    frames = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), dtype=np.uint8)
    data = video_file(frames, 10, None, container, codec)
    with pytest.raises(omni.InvalidRequest, match="cut off"):
        VideoSource(data[: len(data) * 7 // 10], Limits(), "it")


@pytest.mark.parametrize(("orientation", "format"), [*((n, "JPEG") for n in range(1, 9)), (6, "TIFF"), (6, "AVIF")])
def test_every_exif_orientation(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = image_file(COLOURS, format, exif=exif)
    np.testing.assert_array_equal(
        decode_image(data, Limits(), "it"), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    )
