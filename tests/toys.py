"""A pipeline with no models, whose right output is known: the numbers up to N, as text and as a ramp."""

import dataclasses
import io
import os
import re
import time

import numpy as np
from PIL import Image

import omni

RUN = 8  # samples for each number


@omni.stage(inputs={"messages": "list"}, outputs={"text": "text", "number": "any"})
def thinker(messages):
    """The prompt is `N [seconds for each] [the number that breaks the talker]`."""
    count, pause, poison = [*map(float, messages[-1]["content"][0]["text"].split()), 0, 0][:3]
    for number in range(int(count)):
        yield {"text": f"{number} ", "number": "poison" if poison and number == poison else number}
        time.sleep(pause)


@omni.stage(inputs={"number": "any"}, outputs={"codes": omni.Port("int64", (RUN,))}, per_chunk=True)
def talker(number):
    return np.arange(RUN) + RUN * int(number)


@omni.stage(inputs={"codes": "int64"}, outputs={"audio": "audio"}, per_chunk=True)
def codec(codes):
    return {"samples": (codes / 32768).astype(np.float32), "sample_rate": 24_000}


graph = omni.Graph([thinker, talker, codec])
ENDLESS = "100000 0.02"


def gated(config):
    """A stage that loads until the file named by the system prompt exists, and then fails."""

    def load(context):
        for _ in range(600):
            time.sleep(0 if os.path.exists(config.system_prompt) else 0.1)
        raise OSError("no weights")

    return omni.Graph([dataclasses.replace(thinker, load=load)])


def text(count):
    return "".join(f"{number} " for number in range(count))


def ramp(count):
    return (np.arange(count * RUN) / 32768).astype(np.float32)


@omni.stage(
    name="thinker",
    inputs={name: omni.Port("list", optional=name != "messages") for name in ("messages", "images", "clips")}
    | {"gain": omni.Port("float32", (1,), optional=True)},
    outputs={"text": "text", "sizes": "list"},
)
def observer(messages, images=(), clips=(), gain=(0,)):
    """Says what it was given. The last text lists the sizes of the codec's chunks; a negative one is a wait."""
    shades = [
        Image.open(io.BytesIO(image)).getpixel((0, 0))[0] if isinstance(image, bytes) else None for image in images
    ]
    yield {"text": f"{len(messages)} messages, shades {shades}, "}
    for size in map(int, re.findall(r"-?\d+", messages[-1]["content"][-1]["text"])):
        time.sleep(max(0, -size / 1000))
        yield {"sizes": [max(0, size)]}
    yield {"text": f"samples {[len(clip.samples) for clip in clips]}, gain {gain[0]:g}"}


@omni.stage(name="codec", inputs={"sizes": "list"}, outputs={"audio": "audio"})
class Ramp(omni.Stage):
    def step(self, batch):
        (task,) = batch
        if not task.inbox:
            return task.finish()
        start = task.state or 0
        task.state = start + task.inbox.popleft()["sizes"][0]
        return task.emit(
            audio={"samples": np.arange(start, task.state, dtype=np.float32) / 32768, "sample_rate": 24_000}
        )


with_vision = omni.Graph([observer, Ramp])


def paced_echo(config):
    """Serve's proxy loses a gRPC cancel that comes while it is writing, so this leaves it time to wait."""
    (spec,) = omni.load("echo").stages.values()

    def echo(**inputs):
        for piece in spec.load.function(**inputs):
            yield piece
            time.sleep(0.5)

    return omni.Graph([omni.stage(inputs=spec.inputs, outputs=spec.outputs)(echo)])
