"""What Ray and Serve add, to first audio and to a handoff: python -m benchmarks.overhead"""

import time
from statistics import median

import numpy as np
import ray

import omni
from benchmarks.lite import MAX_TOKENS, QUESTIONS, first_audio, server, suspended

HANDOFFS = 40
PAUSE_SECONDS = 0.02


def share() -> None:
    with (
        omni.Pipeline("lite", runtime="local", overrides={"thinker.prefix_cache": False}) as local,
        server() as (client, process, _),
    ):
        pairs = []
        processes = [process, *process.children(recursive=True)]
        for question in ["Hello!", *QUESTIONS * 3]:
            with suspended(processes):
                reply = local.generate(question, max_tokens=MAX_TOKENS)
            pairs.append((reply.timings.first_audio, first_audio(client, question)))
    alone, served = map(median, zip(*pairs[1:], strict=True))
    part = median(1 - one / other for one, other in pairs[1:])
    print(f"first audio {served:.3f} s over HTTP and {alone:.3f} s locally; Ray's share {part:.1%}")


@omni.stage(inputs={"size": "any"}, outputs={"data": "any"})
def sender(size):
    import torch

    tensor = torch.ones(size // 2, dtype=torch.bfloat16)
    for _ in range(HANDOFFS):
        time.sleep(PAUSE_SECONDS)
        yield {"data": (tensor, time.perf_counter())}


@omni.stage(inputs={"data": "any"}, outputs={"seconds": "list"})
class Receiver(omni.Stage):
    def open(self, task):
        task.state = []

    def receive(self, task, payload):
        task.state.append(time.perf_counter() - payload["data"][1])

    def step(self, batch):
        batch[0].emit(seconds=batch[0].state)
        batch[0].finish()


@ray.remote(num_cpus=0)
class Bare:
    def send(self, other, size):
        array = np.ones(size, np.uint8)
        ray.get(other.collect.remote())
        for _ in range(HANDOFFS):
            time.sleep(PAUSE_SECONDS)
            other.take.remote(array, time.perf_counter())
        time.sleep(PAUSE_SECONDS)
        return ray.get(other.collect.remote())

    def take(self, array, sent):
        self.seconds.append(time.perf_counter() - sent)

    def collect(self):
        seconds = getattr(self, "seconds", [])
        self.seconds = []
        return seconds


def handoff() -> None:
    """From one stage's `emit` of a tensor to the next one's `receive`."""
    with omni.Pipeline(omni.Graph([sender, Receiver])) as pipeline:
        one = Bare.remote()
        other = Bare.remote()
        for size in (7_000, 6_000_000):
            ours = []
            theirs = []
            for _ in range(6):
                ours += pipeline.generate(inputs={"size": size}).outputs["seconds"]
                theirs += ray.get(one.send.remote(other, size))
            ours, theirs = (1e3 * median(each[HANDOFFS:]) for each in (ours, theirs))
            print(f"handoff of {size:,} bytes: {ours:.2f} ms against {theirs:.2f}: {ours / theirs:.2f}x")


if __name__ == "__main__":
    handoff()
    share()
