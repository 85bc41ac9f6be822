"""`omni batch` against the server, its memory, and the cost of tracing, on a tiny model: python -m benchmarks.batch"""

import asyncio
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil
from ray import serve

import omni
from benchmarks.qwen import Q3, apart, make
from deployments.app import build
from deployments.batch.feed import feed
from deployments.batch.parts import Parts
from deployments.batch.survey import survey
from tests.support import free_port

ROWS = 192
SAMPLING = {"thinker": {"min_tokens": 6, "max_tokens": 6}, "talker": {"min_tokens": 6, "max_tokens": 6}}


def rows(count: int) -> list[dict]:
    return [
        {"messages": [{"role": "user", "content": f"Question {n}?"}], "sampling": SAMPLING, "seed": n}
        for n in range(count)
    ]


def batch(client: omni.Client, count: int, report=lambda result: None) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        start = time.perf_counter()
        source.write_text("\n".join(map(json.dumps, rows(count))))
        with Parts(Path(folder, "out"), survey(source), {}) as parts:
            asyncio.run(feed(client, parts, None, report))
        assert not parts.failed
        return count / (time.perf_counter() - start)


def served(url: str, at_once: int) -> float:
    with httpx.Client(timeout=300, trust_env=False) as http, ThreadPoolExecutor(at_once) as pool:
        start = time.perf_counter()
        list(
            pool.map(
                lambda row: http.post(url, json=row | {"modalities": ["text", "audio"]}).raise_for_status(), rows(ROWS)
            )
        )
        return ROWS / (time.perf_counter() - start)


def memory(client: omni.Client) -> None:
    processes = [psutil.Process(), *(psutil.Process(stage["pid"]) for stage in client.stats()["stages"])]
    sizes = []

    def report(result: dict) -> None:
        if result["line"] in (100, 1000):
            sizes.append([round(process.memory_full_info().pss / 1e6) for process in processes])

    batch(client, 1000, report)
    print(f"memory of the feeder and each stage, MB: {sizes[0]} at row 100 and {sizes[1]} at row 1,000")


def tracing(client: omni.Client) -> None:
    pairs = [
        [client.generate(row, trace=on).timings.total for on in (n % 2 == 0, n % 2 == 1)]
        for n, row in enumerate(rows(150))
    ]
    ratios = [pair[n % 2] / pair[1 - n % 2] for n, pair in enumerate(pairs)]
    print(f"a traced request takes {median(ratios):.3f}x the time, as the median of {len(pairs)} pairs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as checkpoint, omni.ray_cluster():
        apart(make, Q3, checkpoint, "tiny")
        port = free_port()
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(build({"model": checkpoint, "thinker.kv_cache_mb": 16, "talker.kv_cache_mb": 16}), name="omni")
        with omni.connect() as remote:
            route = f"http://127.0.0.1:{port}/v1/chat/completions"
            batch(remote, 32)
            rounds = [(batch(remote, ROWS), served(route, 32), served(route, 64)) for _ in range(3)]
            print("rows/s of batch, and of the server with 32 and 64 at once:", np.round(rounds, 1).tolist())
            ours, *theirs = (median(column) for column in zip(*rounds, strict=True))
            print(
                f"batch {ours:.1f} rows/s against the server's best, {max(theirs):.1f}: {ours / max(theirs):.2f}x",
                flush=True,
            )
            tracing(remote)
            memory(remote)
