"""A pipeline with no models, whose right output is known: the numbers up to N, as text and as a ramp."""

import dataclasses
import os
import time

import numpy as np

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
