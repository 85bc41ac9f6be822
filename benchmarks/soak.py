"""Mixed requests while stages are killed, on a tiny Qwen3-Omni with a spare of each stage: python -m benchmarks.soak

Every reply is compared with the one that its seeded request gave alone, before any kill.
`soak_serve` then does the like over HTTP, on one replica of each stage.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

import omni
from benchmarks import soak_serve
from benchmarks.qwen import Q3, apart, make
from omni.runtime.ray import cluster
from omni.types.events import collect
from tests.support import eventually, is_idle, of_kind

AT_ONCE = 16
POOL = 24
STAGES = ("thinker", "talker", "codec")
BAD = [
    {"voice": "nobody"},
    {"sampling": {"thinker": {"max_tokens": 10**6}}},
    {"messages": [{"role": "user", "content": [{"type": "audio", "audio": b"x"}]}]},
]


def seeded(seed: int, frames: int = 0) -> dict:
    rng = np.random.default_rng(seed)
    sound = omni.Audio(rng.normal(0, 0.1, 60_000).astype(np.float32), 16_000)  # large enough for the object store
    picture = rng.integers(0, 256, (64, 64, 3), dtype=np.uint8)
    media = [[], [{"type": "audio", "audio": sound}], [{"type": "image", "image": picture}]][seed % 3]
    steps = frames or 4 + seed % 9
    return {
        "messages": [{"role": "user", "content": [*media, f"Question {seed}?"]}],
        "modalities": ["text"] if seed % 4 == 3 else ["text", "audio"],
        "sampling": {
            "thinker": {"min_tokens": 3, "max_tokens": 3 + seed % 7},
            "talker": {"min_tokens": steps, "max_tokens": steps},
        },
        "temperature": 1,
        "seed": seed,
    }


def same(events: list[omni.Event], expected: omni.Reply) -> bool:
    """Whether they are the expected reply, or its start if they were abandoned."""
    text = "".join(event.text for event in of_kind(events, omni.TextDelta))
    samples = np.concatenate([np.zeros(0), *(event.samples for event in of_kind(events, omni.AudioDelta))])
    wanted = expected.audio.samples if expected.audio else np.zeros(0)
    ends = of_kind(events, omni.Done)
    whole = ends == events[-1:] and text == expected.text and len(samples) == len(wanted)
    close = len(samples) <= len(wanted) and np.allclose(samples, wanted[: len(samples)], atol=1e-4, rtol=0)
    return expected.text.startswith(text) and close and (whole or not ends)


def one(pipeline: omni.Pipeline, pool: list[tuple[dict, omni.Reply]], number: int) -> str:
    rng = random.Random(number)
    (request, expected) = rng.choice(pool)
    kind = rng.choices(["abandoned", "slow", "bad", "plain"], [20, 3, 5, 72])[0]
    try:
        with pipeline.stream(request | (rng.choice(BAD) if kind == "bad" else {}), timeout=120) as stream:
            time.sleep(2 if kind == "slow" else 0)
            events = list(itertools.islice(stream, rng.randrange(8) if kind == "abandoned" else None))
    except omni.InvalidRequest:
        return "bad, refused" if kind == "bad" else "WRONG: refused"
    except omni.OmniError as error:
        return f"WRONG: {error}"
    ended = kind == "abandoned" or bool(of_kind(events, omni.Done))
    return kind if kind != "bad" and ended and same(events, expected) else f"WRONG: request {number}"


def levels(pipeline: omni.Pipeline) -> tuple[float, int]:
    """Megabytes of the stages and this process, and bytes in the object store, once idle."""
    eventually(
        lambda: is_idle(stats := pipeline.stats()) and {stage["state"] for stage in stats["stages"]} == {"ready"}, 120
    )
    time.sleep(3)
    processes = [psutil.Process(), *(psutil.Process(stage["pid"]) for stage in pipeline.stats()["stages"])]
    store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
    return sum(process.memory_full_info().pss for process in processes) / 1e6, store.object_store_bytes_used


def kill(pipeline: omni.Pipeline, name: str) -> None:
    """The replica that has most to lose."""
    ready = [stage for stage in pipeline.stats()["stages"] if stage["name"] == name and stage["state"] == "ready"]
    psutil.Process(max(ready, key=lambda stage: stage["active"])["pid"]).kill()


def soak(pipeline: omni.Pipeline, count: int) -> bool:
    pool = [(request, pipeline.generate(request)) for request in map(seeded, range(POOL))]
    # By count and not by the clock, so that each stage is killed on a machine of any speed.
    kills = {count * place // (len(STAGES) + 1): name for place, name in enumerate(STAGES, 1)}

    def ask(number: int) -> str:
        if number in kills:
            kill(pipeline, kills[number])
        return one(pipeline, pool, number)

    with ThreadPoolExecutor(AT_ONCE) as callers:
        list(callers.map(ask, range(-100, 0)))
        before = levels(pipeline)
        start = time.perf_counter()
        outcomes = Counter(callers.map(ask, range(count)))
    seconds = time.perf_counter() - start
    after = levels(pipeline)
    stats = pipeline.stats()
    print(f"{count} requests in {seconds:.0f} s: {dict(outcomes)}")
    print(f"{sum(stage['restarts'] for stage in stats['stages'])} kills, {stats['resumes']} resumes; idle afterwards")
    print(f"memory {before[0]:.0f} -> {after[0]:.0f} MB; object store {before[1]} -> {after[1]} bytes", flush=True)
    right = not any(outcome.startswith("WRONG") for outcome in outcomes)
    return right and stats["resumes"] > 0 and after[0] < 1.1 * before[0] and after[1] <= before[1]


def pauses(pipeline: omni.Pipeline) -> bool:
    """The longest wait between two pieces of 16 s of speech, killed after 2 s of it."""
    request = seeded(0, frames=200)
    request["sampling"]["thinker"] = {"min_tokens": 200, "max_tokens": 200}
    expected = pipeline.generate(request)
    passed = True
    for name in STAGES:
        events = []
        times = []
        alive = True
        resumes = pipeline.stats()["resumes"]
        for event in pipeline.stream(request):
            events.append(event)
            if isinstance(event, omni.AudioDelta):
                times.append(time.perf_counter())
                if alive and event.offset > 48_000:
                    alive = kill(pipeline, name)
        right = same(events, expected) and collect(events).text == expected.text
        pause = np.diff(times).max()
        resumed = pipeline.stats()["resumes"] > resumes
        print(
            f"killing the {name} pauses speech for {pause:.2f} s; same reply: {right}; resumed: {resumed}", flush=True
        )
        passed &= right and pause < 2
        levels(pipeline)
    return passed


def beside_a_long_one(pipeline: omni.Pipeline) -> None:
    """A short request's time alone, and while one with ten times the usual input is being read."""
    rng = np.random.default_rng(0)
    inputs = {
        "text": lambda: "".join(rng.choice(list("abcdefg "), 3000)),
        "audio": lambda: {"type": "audio", "audio": omni.Audio(rng.normal(0, 0.1, 1_600_000).astype("f"), 16_000)},
        "video": lambda: {"type": "video", "video": omni.Video(rng.integers(0, 256, (100, 224, 224, 3), "u1"), 2)},
    }
    alone = np.median([pipeline.generate(seeded(0)).timings.total for _ in range(9)])
    for kind, part in inputs.items():
        times = []
        for _ in range(5):
            long = pipeline.stream(seeded(0) | {"messages": [{"role": "user", "content": [part()]}]})
            times.append(pipeline.generate(seeded(0)).timings.total)
            other = collect(list(long)).timings.total
        print(f"beside long {kind} ({other:.2f} s): {np.median(times):.2f} s against {alone:.2f} s alone", flush=True)


def bookkeeping(folder: str) -> None:
    """The journal's and the input copy's share of the time, by a profile of the local runtime."""
    from omni.runtime.front import active, delivered, router
    from omni.runtime.worker import host, request

    spent = Counter()

    def timed(holder: object, name: str) -> None:
        function = getattr(holder, name)

        def wrapper(*arguments: object) -> object:
            start = time.thread_time()
            result = function(*arguments)
            spent[name] += time.thread_time() - start
            return result

        setattr(holder, name, wrapper)

    router.copy = type("Copy", (), {"deepcopy": staticmethod(router.copy.deepcopy)})
    for holder, name in [
        (host, "extend_journal"),
        (active, "extend_journal"),
        (request.HostedRequest, "_unsent_journal"),
        (delivered.Delivered, "repeated"),
        (router.copy, "deepcopy"),
    ]:
        timed(holder, name)
    with omni.Pipeline(folder, runtime="local") as pipeline, ThreadPoolExecutor(AT_ONCE) as callers:
        start = time.process_time()
        list(callers.map(pipeline.generate, map(seeded, range(100))))
        print(f"bookkeeping for resuming: {100 * spent.total() / (time.process_time() - start):.2f}% of the CPU time")
        beside_a_long_one(pipeline)  # here, where each stage has one replica for both to share


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--part", choices=["python", "serve"], help="only one of them")
    options = parser.parse_args()
    passed = True
    with tempfile.TemporaryDirectory() as checkpoint:
        apart(make, Q3, checkpoint, "tiny")
        settings = {f"{name}.replicas": 2 for name in STAGES} | {f"{name}.kv_cache_mb": 16 for name in STAGES[:2]}
        if options.part != "serve":
            with cluster.connection(), omni.Pipeline(checkpoint, overrides=settings) as running:
                passed &= soak(running, options.requests)
                passed &= pauses(running)
            bookkeeping(checkpoint)
        if options.part != "python":
            passed &= soak_serve.soak(checkpoint, options.requests)
    sys.exit(not passed)
