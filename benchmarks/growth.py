"""How cost grows with ten times the job, on the local runtime: python -m benchmarks.growth"""

import contextlib
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import omni
from omni.runtime.messages import Address
from omni.types.events import collect

SENTENCE = "The river runs past the old mill every day. "  # 10 tokens


def compare(name: str, cost: Callable[[int], float], usual: int, unit: str = "s") -> None:
    small, large = map(median, zip(*[(cost(usual), cost(10 * usual)) for _ in range(3)], strict=True))
    print(f"{name}, {usual} and {10 * usual}: {small:.3f} and {large:.3f} {unit}, {large / small:.1f}x", flush=True)


def exactly(tokens: int) -> dict:
    return {"sampling": {"thinker": {"min_tokens": tokens, "max_tokens": tokens}}, "modalities": ["text"]}


def lite() -> None:
    settings = {"prefix_cache": False, "draft": "off"}  # drafts would speed up a long reply, which repeats itself
    with omni.Pipeline("lite", runtime="local", overrides={"thinker": settings}) as pipeline:

        def seconds(*request: str, **fields: object) -> float:
            return pipeline.generate(*request, **fields).timings.total

        def step_of_eight(context: int) -> float:
            long = pipeline.stream(SENTENCE * (context // 10), **exactly(60), trace=True)
            next(long)  # or the others would end while its prompt is read
            others = [pipeline.stream(SENTENCE * 3, **exactly(60), trace=True) for _ in range(7)]
            spans, *_ = [collect(list(stream)).trace.spans for stream in [long, *others]]
            return median([span.end - span.start for span in spans if span.kind == "step" and span.size == 8][-30:])

        compare("prompt tokens", lambda count: seconds(SENTENCE * (count // 10), **exactly(1)), 200)
        compare("reply tokens", lambda count: seconds("Tell me a story.", **exactly(count)), 64)
        compare("tokens spoken", lambda count: seconds(inputs={"text": SENTENCE * (count // 10)}), 60)
        compare("a step of eight, with tokens in one's context", step_of_eight, 200)


def waiting() -> None:
    """On a tiny thinker, so that the queue's own cost shows."""
    from tests.omni.engine import checkpoints

    def tiny(cache_mb: float) -> omni.Pipeline:
        settings = {"kv_cache_mb": cache_mb, "max_batch": 4, "prefix_cache": False}
        overrides = {"thinker": settings, "limits.max_requests": 4096}
        return omni.Pipeline(omni.Graph([checkpoints.spec(folder)]), runtime="local", overrides=overrides)

    def between_steps(cache_mb: float, count: int) -> float:
        """The processor time of the stage's thread from the end of one step to the start of the next."""
        with tiny(cache_mb) as pipeline:
            host = pipeline._runtime._hosts[Address("thinker")]
            marks = []
            full = threading.Event()
            step = host._stage.step

            def timed(batch: list[omni.Task]) -> None:
                start = time.thread_time()
                step(batch)
                marks.append((start, time.thread_time()))

            host._stage.step = lambda batch: full.wait(0.01) and timed(batch)  # none may end before all have come
            with contextlib.ExitStack() as streams:
                for stream in [pipeline.stream("Hello!", **exactly(64)) for _ in range(count)]:
                    streams.enter_context(stream)
                full.set()
                while len(marks) < 200:
                    time.sleep(0.05)
                return 1000 * mean(after[0] - before[1] for before, after in pairwise(marks[:200]))

    def submits(clock: Callable[[], float], count: int) -> float:
        with tiny(0.25) as pipeline, contextlib.ExitStack() as accepted:
            start = clock()
            streams = [pipeline.stream("Hello!", **exactly(64)) for _ in range(count)]
            seconds = clock() - start
            for stream in streams:
                accepted.enter_context(stream)
            return seconds

    with tempfile.TemporaryDirectory() as name:
        folder = checkpoints.build("qwen3", Path(name))
        compare("the host's work in a step, with requests waiting for blocks", partial(between_steps, 0.25), 100, "ms")
        compare("the host's work in a step, with requests waiting for a slot", partial(between_steps, 256), 100, "ms")
        compare("submits at once", partial(submits, time.perf_counter), 200)
        # Without the waits for the interpreter's lock, which the local runtime's stages share.
        compare("submits at once, in the caller's processor time", partial(submits, time.thread_time), 200)


if __name__ == "__main__":
    lite()
    waiting()
