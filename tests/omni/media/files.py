import io
from fractions import Fraction

import av
import numpy as np
import soxr
from PIL import Image


def image_file(pixels, format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def video_file(frames, fps, sound=None, container="matroska", codec="ffv1"):
    """Lossless by default. `sound` is float32 at 16 kHz."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        video = output.add_stream(codec, fps, height=frames[0].shape[0], width=frames[0].shape[1])
        video.codec_context.pix_fmt = "bgr0" if codec == "ffv1" else "yuv420p"
        if sound is not None:
            audio = output.add_stream("pcm_f32le", 16_000, layout="mono")
            frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
            frame.sample_rate = 16_000
            output.mux(audio.encode(frame) + audio.encode(None))
        for pixels in frames:
            output.mux(video.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")))
        output.mux(video.encode(None))
    return file.getvalue()


def audio_file(samples, own_rate, container, codec, rate, channels="mono", live=False, cover=False):
    """`channels` is mono, stereo, inverted, or right for a silent left. A `live` file is written without seeking."""

    class Pipe:
        write = (file := io.BytesIO()).write

    samples = soxr.resample(samples, own_rate, rate)
    planes = {"mono": [samples], "stereo": [samples] * 2, "right": [0 * samples, samples]}
    planes = (planes | {"inverted": [samples, -samples]})[channels]
    layout = "mono" if channels == "mono" else "stereo"
    with av.open(Pipe() if live else Pipe.file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout, options={"strict": "-2"})
        if cover:
            art = output.add_stream("mjpeg", width=16, height=16)
            art.codec_context.pix_fmt = "yuvj420p"
            art.disposition = av.stream.Disposition.attached_pic
            output.mux(art.encode(av.VideoFrame(16, 16, "yuvj420p")) + art.encode(None))
        frame = av.AudioFrame.from_ndarray(np.stack(planes), format="fltp", layout=layout)
        frame.sample_rate = rate
        output.mux(stream.encode(frame) + stream.encode(None))
    return Pipe.file.getvalue()


def timed_file(container, codec, tracks, film=0, default=None):
    """Each track lists (start in seconds, float32 samples at 48 kHz). `film` is the seconds of picture beside them."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        streams = [output.add_stream(codec, 48_000, layout="mono") for _ in tracks]
        video = output.add_stream("mpeg2video", 25, width=16, height=16) if film else None
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default
        packets = []
        for stream, track in zip(streams, tracks, strict=True):
            for start, samples in track:
                # An encoder would close the gap, so each stretch has its own.
                encoder = av.CodecContext.create(codec, "w")
                encoder.sample_rate = 48_000
                encoder.layout = "mono"
                encoder.format = stream.codec_context.format
                frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
                frame.sample_rate = 48_000
                frame.pts = round(start * 48_000)
                frame.time_base = Fraction(1, 48_000)
                for packet in encoder.encode(frame) + encoder.encode(None):
                    packet.stream = stream
                    packets.append(packet)
        for number in range(25 * film):
            picture = av.VideoFrame(16, 16, "yuv420p")
            picture.pts = number
            packets += video.encode(picture)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()
