"""How cost grows with ten times the job, on the local runtime: python -m benchmarks.growth"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import omni
from omni.events import collect

SENTENCE = "The river runs past the old mill every day. "  # 10 tokens


def compare(name: str, cost: Callable[[int], float], usual: int) -> None:
    small, large = map(median, zip(*[(cost(usual), cost(10 * usual)) for _ in range(3)], strict=True))
    print(f"{name}, {usual} and {10 * usual}: {small:.3f} and {large:.3f} s, {large / small:.1f}x", flush=True)


def exactly(tokens: int) -> dict:
    return {"sampling": {"thinker": {"min_tokens": tokens, "max_tokens": tokens}}, "modalities": ["text"]}


def lite() -> None:
    with omni.Pipeline("lite", runtime="local", overrides={"thinker.prefix_cache": False}) as pipeline:

        def seconds(*request: str, **fields: object) -> float:
            return pipeline.generate(*request, **fields).timings.total

        def step_of_eight(context: int) -> float:
            prompts = [SENTENCE * (context // 10), *[SENTENCE * 3] * 7]
            streams = [pipeline.stream(prompt, **exactly(60), trace=True) for prompt in prompts]
            spans, *_ = [collect(list(stream)).trace.spans for stream in streams]
            return median([span.end - span.start for span in spans if span.kind == "step" and span.size == 8][-30:])

        compare("prompt tokens", lambda count: seconds(SENTENCE * (count // 10), **exactly(1)), 200)
        compare("reply tokens", lambda count: seconds("Tell me a story.", **exactly(count)), 64)
        compare("tokens spoken", lambda count: seconds(inputs={"text": SENTENCE * (count // 10)}), 60)
        compare("a step of eight, with tokens in one's context", step_of_eight, 200)


def waiting() -> None:
    """On a tiny thinker with room for a few, so that the queue's own cost shows."""
    from tests.omni.engine import checkpoints

    with tempfile.TemporaryDirectory() as folder:
        settings = {"model": checkpoints.build("qwen3", Path(folder)), "kv_cache_mb": 0.25, "prefix_cache": False}
        with omni.Pipeline("lite", runtime="local", overrides={"thinker": settings}) as tiny:

            def drain(count: int) -> float:
                start = time.perf_counter()
                for stream in [tiny.stream("Hello!", **exactly(16)) for _ in range(count)]:
                    list(stream)
                return time.perf_counter() - start

            compare("requests waiting", drain, 12)


if __name__ == "__main__":
    lite()
    waiting()
