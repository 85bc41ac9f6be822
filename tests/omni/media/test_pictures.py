import numpy as np
import pytest
from PIL import Image

import omni
from omni.config import Limits
from omni.media.pictures import VideoSource, decode_image
from tests.omni.media.files import image_file, video_file

pytestmark = pytest.mark.filterwarnings("error")  # what PyAV deprecates, its next release removes
PIXELS = np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8)
GREYS = [np.full((32, 48, 3), 8 * i, np.uint8) for i in range(30)]


def decode(source):
    return decode_image(source, Limits(), "it")


def test_pictures_are_read_as_they_would_be_shown():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    np.testing.assert_array_equal(decode(image_file(PIXELS, exif=exif)), np.rot90(PIXELS, -1))
    assert decode(image_file(np.zeros((1, 1, 4), np.uint8))).tolist() == [[[255, 255, 255]]]
    assert decode(image_file(np.full((1, 1), 0x8000, np.uint16))).tolist() == [[[128, 128, 128]]]


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4")])
def test_a_video_gives_its_times_and_the_frames_asked_for(container, codec):
    video = VideoSource(video_file(GREYS, 10, None, container, codec), Limits(), "it")
    assert (video.duration, video.sound) == (pytest.approx(3), None)
    np.testing.assert_allclose(video.times, np.arange(30) / 10)
    np.testing.assert_allclose([frame.mean() for frame in video.frames([0, 7, 7, 29])], [0, 56, 56, 232], atol=3)


@pytest.mark.parametrize(
    ("read", "source", "limits", "message"),
    [
        (decode_image, image_file(PIXELS, "JPEG")[:900], {}, "cannot be decoded"),
        (decode_image, b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", {}, "cannot be decoded"),
        (decode_image, image_file(PIXELS)[:100], {"max_pixels": 999}, "60 x 40 pixels"),
        (decode_image, {"pixels": PIXELS / 255}, {}, "must be uint8"),
        (VideoSource, b"", {}, "cannot be decoded"),
        (VideoSource, video_file(GREYS, 10, None, "mp4", "libx264")[:999], {}, "cannot be decoded"),
        (VideoSource, video_file(GREYS, 10), {"max_video_seconds": 2}, "max_video_seconds"),
        (VideoSource, video_file(GREYS, 10), {"max_pixels": 999}, "max_pixels"),
        (VideoSource, {"pixels": PIXELS[None], "fps": 0}, {}, "fps"),
    ],
    ids=range(9),
)
def test_refusals(read, source, limits, message):
    with pytest.raises(omni.InvalidRequest, match=message):
        read(source, Limits(**limits), "it")
