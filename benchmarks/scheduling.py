"""The prefix cache and the two policies, on lite's thinker: python -m benchmarks.scheduling

Two pipelines that differ in one setting take turns, so a noisy machine hits both alike.
"""

import time
from statistics import median

import psutil

import omni
from benchmarks.lite import QUESTIONS
from omni.models.loading import build_graph
from omni.runtime.ray import cluster
from omni.types.events import collect

PREFIX = " ".join(f"Rule {number}: answer kindly." for number in range(122))  # about 1,000 tokens
CACHE_MB = 96
MAX_TOKENS = 1024
ROUNDS = 2


def thinker(**settings: object) -> omni.Pipeline:
    graph = omni.Graph([build_graph(omni.Config()).stages["thinker"]], outputs=["text"])
    return omni.Pipeline(graph, overrides={"thinker": settings})


def first_token(pipeline: omni.Pipeline, question: str) -> omni.Reply:
    messages = [{"role": "system", "content": PREFIX}, {"role": "user", "content": question}]
    return pipeline.generate(messages=messages, max_tokens=4)


def prefix_cache() -> None:
    with thinker() as cached, thinker(prefix_cache=False) as plain:
        _, *pairs = [(first_token(cached, text), first_token(plain, text)) for text in ["Hello!", *QUESTIONS]]
    ours, theirs = (median(reply.timings.first_text for reply in replies) for replies in zip(*pairs, strict=True))
    usage = pairs[0][0].usage
    print(f"first token, {usage.cached_tokens} of {usage.prompt_tokens} tokens cached:", end=" ")
    print(f"{ours:.3f} s against {theirs:.3f} s: {theirs / ours:.1f}x sooner")
    print(f"same text: {sum(one.text == other.text for one, other in pairs)} of {len(pairs)}")


def crowd(pipeline: omni.Pipeline) -> tuple[float, list[str]]:
    start = time.perf_counter()
    fields = {"max_tokens": MAX_TOKENS, "temperature": 0.7, "stop": "\n\n"}  # the first paragraph
    streams = [pipeline.stream(text, seed=seed, **fields) for seed, text in enumerate(QUESTIONS * 3)]
    replies = [collect(list(stream)) for stream in streams]
    tokens = sum(reply.usage.completion_tokens for reply in replies)
    return tokens / (time.perf_counter() - start), [reply.text for reply in replies]


def policies() -> None:
    small = {"kv_cache_mb": CACHE_MB, "prefix_cache": False}
    with (
        thinker(**small, scheduler_policy="max_utilization") as packed,
        thinker(**small, scheduler_policy="guaranteed_no_evict") as safe,
    ):
        rounds = [(crowd(packed), crowd(safe)) for _ in range(ROUNDS)]
        pauses = packed.stats()["stages"][0]["pauses"]
    ours, theirs = (median(rate for rate, _ in runs) for runs in zip(*rounds, strict=True))
    print(f"max_utilization: {ours:.0f} tokens/s against {theirs:.0f}: {ours / theirs:.2f}x, with {pauses} pauses")
    print(f"same text: {sum(map(str.__eq__, rounds[0][0][1], rounds[0][1][1]))} of {len(rounds[0][0][1])}")


def memory() -> None:
    """Ten times the cache's worth of different prompts pass through it."""
    with thinker(kv_cache_mb=CACHE_MB, scheduler_policy="max_utilization") as pipeline:
        process = psutil.Process(pipeline.stats()["stages"][0]["pid"])
        sizes = []
        sizes.append(process.memory_full_info().uss)
        for number in range(5):
            for stream in [pipeline.stream(f"{number} {other}. {PREFIX}", max_tokens=4) for other in range(4)]:
                list(stream)
            sizes.append(process.memory_full_info().uss)
    growth = ", ".join(f"{(size - sizes[0]) / 2**20:.0f}" for size in sizes[1:])
    print(f"the thinker's growth in MB with a cache of {CACHE_MB}, after each 4,000 tokens: {growth}")


if __name__ == "__main__":
    with cluster.connection():
        prefix_cache()
        policies()
        memory()
