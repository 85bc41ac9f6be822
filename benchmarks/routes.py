"""Each route's first audio against the Python API's, interruptions, and long files: python -m benchmarks.routes

The routes and a Pipeline of this process take turns, on one cluster.
"""

import time
import tracemalloc
from statistics import median

import numpy as np
import soxr
from ray import serve

import omni
from benchmarks.lite import QUESTIONS
from deployments.app import build
from omni.media.decode import decode_audio
from omni.media.encode import encode, pcm16
from omni.runtime.ray import cluster
from tests.deployments.servers import b64, client_of, realtime, served, wire
from tests.omni.media.files import image_file
from tests.stages.smolvlm.pictures import MODEL, disc, user
from tests.support import eventually, free_port, is_idle

SETTINGS = {"thinker.prefix_cache": False, "thinker.sampling.max_tokens": 32}  # the questions repeat
SENTENCE = "Thank you for calling, and please hold the line. "


def until(events, wanted) -> None:
    next(event for event in events if wanted(event))


def first_audio(url: str, pipeline: omni.Pipeline, remote: omni.Client) -> None:
    client = client_of(url)
    vllm = client_of(f"{url}/vllm-omni")
    spoken = {"model": "lite", "modalities": ["text", "audio"], "stream": True}

    def python(**request):
        with pipeline.stream(**request) as events:
            until(events, lambda event: isinstance(event, omni.AudioDelta))

    def chat(text):
        with client.chat.completions.create(messages=[{"role": "user", "content": text}], **spoken) as chunks:
            until(chunks, lambda chunk: getattr(chunk.choices[0].delta.audio, "data", None))

    def vllm_chat(text):
        with vllm.chat.completions.create(messages=[{"role": "user", "content": text}], **spoken) as chunks:
            until(chunks, lambda chunk: chunk.modality == "audio")

    def speech(format):
        def run(text):
            fields = {"model": "lite", "voice": "default", "input": SENTENCE + text, "response_format": format}
            with client.audio.speech.with_streaming_response.create(**fields) as response:
                next(response.iter_bytes())

        return run

    def call(text):
        with realtime(url) as socket:
            start = time.perf_counter()
            socket.say(text)
            socket.send("response.create")
            socket.until("response.output_audio.delta")
            return time.perf_counter() - start

    def pieces(text):
        with wire(f"{url}/v1/audio/speech/stream") as socket:
            socket.send("session.config", stream_audio=True)
            start = time.perf_counter()
            socket.send("input.text", text=SENTENCE + text)
            socket.send("input.done")
            socket.until("binary")
            return time.perf_counter() - start

    def timed(route, text):
        eventually(lambda: is_idle(pipeline.stats()) and is_idle(remote.stats()))
        start = time.perf_counter()
        return route(text) or time.perf_counter() - start

    def ask(text):
        python(messages=[{"role": "user", "content": text}])

    def say(text):
        python(inputs={"text": SENTENCE + text})

    for routes in [
        {"Python": ask, "chat": chat, "vLLM-Omni chat": vllm_chat, "realtime": call},
        {"Python": say, "speech, pcm": speech("pcm"), "speech, mp3": speech("mp3"), "speech socket": pieces},
    ]:
        _, *rows = [[timed(route, text) for route in routes.values()] for text in ["Hello!", *QUESTIONS * 2]]
        medians = [median(column) for column in zip(*rows, strict=True)]
        for name, seconds in zip(routes, medians, strict=True):
            print(f"first audio, {name}: {seconds:.3f} s, {seconds / medians[0]:.2f}x")


def interruption(url: str, pipeline: omni.Pipeline) -> None:
    """From the first sample of the user's speech, sent at its own pace, to the event that ends the reply."""
    audio = pipeline.generate(inputs={"text": "Wait, stop for a moment."}, seed=1).audio
    samples = soxr.resample(audio.samples, audio.sample_rate, 24_000)
    pcm = pcm16(samples[np.argmax(np.abs(samples) > 0.02) :])
    delays = {"speech": [], "cancel": []}
    for text in QUESTIONS:
        for how, seconds in delays.items():
            with realtime(url, max_output_tokens=400, sampling={"thinker": {"min_tokens": 400}}) as call:
                call.hear(bytes(48_000))
                call.say(text)
                call.send("response.create")
                call.until("response.output_audio.delta")
                start = time.perf_counter()
                if how == "cancel":
                    call.send("response.cancel")
                for at in range(0, 7680 if how == "speech" else 0, 960):  # 160 ms, each 20 sent once it is recorded
                    time.sleep(max(0, start + (at + 960) / 48_000 - time.perf_counter()))
                    call.send("input_audio_buffer.append", audio=b64(pcm[at : at + 960]))
                assert call.until("response.done")[-1]["response"]["status"] == "cancelled"
                seconds.append(time.perf_counter() - start)
    for how, seconds in delays.items():
        print(f"audio stops after {how}: median {1000 * median(seconds):.0f} ms, at most {1000 * max(seconds):.0f} ms")


def live_video() -> None:
    """From a query on the socket, and from a request in Python, each about a frame that is new."""

    def python(frame):
        start = time.perf_counter()
        with pipeline.stream(messages=user(frame, "Describe this picture."), temperature=0) as events:
            until(events, lambda event: isinstance(event, omni.AudioDelta))
            return time.perf_counter() - start

    def socket(frame):
        with wire(f"{url}/v1/video/chat/stream") as live:
            live.send("session.config")
            live.send("video.frame", data=b64(image_file(frame)), frame_id=1)
            live.until("video.frame.ack")
            start = time.perf_counter()
            live.send("video.query", text="Describe this picture.")
            live.until("response.output_audio.delta")
            return time.perf_counter() - start

    with omni.Pipeline(MODEL, runtime="local", overrides=SETTINGS) as pipeline, served(pipeline) as url:
        _, *rows = [(python(disc("red", shift=n)), socket(disc("red", shift=-n))) for n in range(1, 7)]
    plain, live = map(median, zip(*rows, strict=True))
    print(f"first audio, video socket: {live:.3f} s, {live / plain:.2f}x")


def long_files() -> None:
    for format in ("wav", "mp3", "opus"):
        figures = []
        for minutes in (1, 10):
            data = encode(
                np.random.default_rng(0).normal(0, 0.1, 48_000 * 60 * minutes).astype(np.float32), 48_000, format
            )
            start = time.perf_counter()
            decode_audio(data, 16_000, 3600)
            seconds = time.perf_counter() - start
            tracemalloc.start()
            decode_audio(data, 16_000, 3600)
            figures.append((seconds, tracemalloc.get_traced_memory()[1] / 1e6))
            tracemalloc.stop()
        (short, small), (long, large) = figures
        print(f"{format}, 1 and 10 minutes: {short:.2f} and {long:.2f} s ({long / short:.1f}x),", end=" ")
        print(f"{small:.0f} and {large:.0f} MB ({large / small:.1f}x)")


if __name__ == "__main__":
    with cluster.connection():
        port = free_port()
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(build(SETTINGS), name="omni")
        with omni.Pipeline("lite", overrides=SETTINGS) as own, omni.connect() as deployed:
            first_audio(f"http://127.0.0.1:{port}", own, deployed)
            interruption(f"http://127.0.0.1:{port}", own)
    live_video()
    long_files()
