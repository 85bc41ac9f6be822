import io

import av
import numpy as np
from PIL import Image


def image_file(pixels, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def video_file(frames, fps, sound=None, container="matroska", codec="ffv1"):
    """Lossless by default. `sound` is float32 at 16 kHz."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        video = output.add_stream(codec, fps)
        video.height, video.width = frames[0].shape[:2]
        video.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        if sound is not None:
            audio = output.add_stream("pcm_f32le", 16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
            frame.sample_rate = 16_000
            output.mux(audio.encode(frame) + audio.encode(None))
        for pixels in frames:
            output.mux(video.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")))
        output.mux(video.encode(None))
    return file.getvalue()
