"""Pictures, endpoints and adapters: python -m benchmarks.thinkers {pictures,endpoint,adapters} ..."""

import argparse
import re
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import httpx

import omni
from deployments.bench.command import QUESTIONS
from omni.models import hub
from omni.types.events import collect
from stages.cascade import LITE
from stages.piper import voices
from tests.stages.smolvlm.pictures import MODEL, Reference, disc, user

COLOURS = ("red", "blue", "green", "orange", "purple", "brown")


def first(pipeline: omni.Pipeline, kind: type, **request: Any) -> float:
    start = time.perf_counter()
    with pipeline.stream(**request, max_tokens=64) as events:
        next(event for event in events if isinstance(event, kind))
        seconds = time.perf_counter() - start
    time.sleep(0.3)  # for the steps that were under way
    return seconds


def pictures() -> None:
    import transformers

    from stages.piper.model import PiperVoice  # which turns onnxruntime's reports off first

    reference = Reference()
    voice = PiperVoice.load(voices.configured(omni.Config())["ljspeech"].fetch()[0])

    def threaded(messages: list[Any]) -> float:
        start = time.perf_counter()
        text = ""
        streamer = transformers.TextIteratorStreamer(reference.tokenizer, skip_prompt=True, skip_special_tokens=True)
        (
            thread := threading.Thread(target=reference.generate, args=(messages, 64), kwargs={"streamer": streamer})
        ).start()
        for piece in streamer:
            if re.search(r"[.!?]\s", text := text + piece):
                break
        next(iter(voice.synthesize(text)))
        seconds = time.perf_counter() - start
        thread.join()
        return seconds

    with omni.Pipeline(MODEL, runtime="local") as pipeline:
        turns = []
        for picture in map(disc, COLOURS):
            asked = [user(picture, text) for text in ("Describe this picture.", "What is in this image? Explain.")]
            turns.append([threaded(asked[0]), *(first(pipeline, omni.AudioDelta, messages=each) for each in asked)])
        theirs, ours, again = map(median, zip(*turns[1:], strict=True))
    print(f"first audio: {ours:.2f} s against {theirs:.2f}, {theirs / ours:.2f}x sooner")
    print(f"a second question: {again:.2f} s, {ours / again:.2f}x sooner")


def endpoint() -> None:
    """The endpoint is `omni serve`, in processes of its own."""
    from benchmarks.lite import body, chunks, server

    def direct(http: httpx.Client, question: str) -> float:
        start = time.perf_counter()
        times = [
            time.perf_counter()
            for each in chunks(http, body(question, max_tokens=1))
            if each["choices"][0]["delta"].get("content")
        ]
        return times[0] - start

    with server() as (http, _, _):
        overrides = {"thinker.url": str(http.base_url.join("/v1")), "thinker.model": "lite"}
        graph = omni.Graph([omni.load("lite", overrides)["thinker"]], outputs=["text"])
        with omni.Pipeline(graph, runtime="local", overrides=overrides) as pipeline:
            turns = [
                (direct(http, each), pipeline.generate(each, max_tokens=1).timings.first_text) for each in QUESTIONS * 8
            ]
    theirs, ours = (1000 * median(each) for each in zip(*turns[8:], strict=True))
    print(f"first token: {ours:.1f} ms against {theirs:.1f} from the endpoint itself, {ours - theirs:+.1f}")


def adapters() -> None:
    import transformers

    from tests.omni.engine.test_adapters import train

    def step(names: list[str | None]) -> float:
        fields = {
            "max_tokens": 48,
            "sampling": {"thinker": {"ignore_eos": True}},
            "modalities": ["tokens"],
            "trace": True,
        }
        streams = [pipeline.stream(q, adapter=name, **fields) for q, name in zip(QUESTIONS, names, strict=True)]
        reply, *_ = [collect(list(each)) for each in streams]
        return median(span.end - span.start for span in reply.trace.spans if span.kind == "step" and span.size == 8)

    with (
        tempfile.TemporaryDirectory() as root,
        omni.Pipeline(omni.Graph([omni.load()["thinker"]]), runtime="local") as pipeline,
    ):
        for rank, targets in [(8, ["q_proj", "v_proj"]), (8, "all-linear"), (16, "all-linear")]:
            for name in "abcd":
                model = transformers.AutoModelForCausalLM.from_pretrained(hub.fetch_checkpoint(LITE.thinker))
                train(model, folder := Path(root, name), r=rank, target_modules=targets)
                pipeline.add_adapter(name, folder)
            turns = [(step(list("abcdabcd")), step([None] * 8)) for _ in range(6)][1:]
            mixed, plain = (1000 * median(each) for each in zip(*turns, strict=True))
            print(f"rank {rank} on {targets}: {mixed:.1f} ms against {plain:.1f}, {mixed / plain:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {f.__name__: f for f in (pictures, endpoint, adapters)}
    parser.add_argument("parts", nargs="+", choices=parts)
    for part in parser.parse_args().parts:
        parts[part]()
