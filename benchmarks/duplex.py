"""Mimi on its released weights, and a random Moshi of a middle size, against the `moshi` package."""

import argparse
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

import omni
from benchmarks.peers import THREADS
from omni.types.events import collect

FRAME = 1920
FRAMES = 100
CALLS = 8
MIDDLE = {"dim": 1024, "num_heads": 16, "num_layers": 16, "depformer_dim": 384, "depformer_num_heads": 6}
MIDDLE |= {"depformer_dim_feedforward": 1584, "depformer_num_layers": 4, "context": 750}
SOUND = np.random.default_rng(0).normal(0, 0.1, (FRAMES, FRAME)).astype(np.float32)


def best_of_two(work: Callable[[], object]) -> float:
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def round_trips(pipeline: omni.Client, paced: bool, delay: float = 0) -> list[float]:
    """From sending each frame to its sound. Unless `paced`, each is sent when the last has come back."""
    time.sleep(delay)
    times = []
    with pipeline.stream(open=["audio"], modalities=["audio"]) as call:
        began = time.perf_counter()
        due = [began + 0.08 * number for number in range(FRAMES)]

        def send_all() -> None:
            for at, frame in zip(due, SOUND, strict=True):
                time.sleep(max(0, at - time.perf_counter()))
                call.send(audio=omni.Audio(frame, 24_000))

        if paced:
            threading.Thread(target=send_all).start()
        for at, frame in zip(due, SOUND, strict=True):
            if not paced:
                at = time.perf_counter()
                call.send(audio=omni.Audio(frame, 24_000))
            next(call)
            times.append(time.perf_counter() - at)
    return times


def mimi() -> None:
    import torch

    from tests.stages.moshi.reference import loaders

    torch.set_num_threads(THREADS)
    peer = loaders.get_mimi(None)  # random weights of the released shapes, which take as long
    times = []
    with torch.no_grad(), peer.streaming(1):
        for frame in torch.from_numpy(SOUND):
            began = time.perf_counter()
            peer.decode(peer.encode(frame[None, None]))
            times.append(time.perf_counter() - began)
    with omni.Pipeline("kyutai/mimi", runtime="local") as pipeline:
        ours, theirs = median(round_trips(pipeline, paced=False)), median(times)
        print(f"a frame's round trip: {1000 * ours:.1f} ms against {1000 * theirs:.1f} ms, {theirs / ours:.2f}x")
        for calls in (1, 2, 4, 8, 16):
            with ThreadPoolExecutor(calls) as threads:
                runs = [threads.submit(round_trips, pipeline, True, 0.08 * each / calls) for each in range(calls)]
            taken = [run.result() for run in runs if not isinstance(run.exception(), omni.Overloaded)]
            middle, late = 1000 * np.quantile(taken, [0.5, 0.99])
            print(
                f"{len(taken)} of {calls} calls taken, in real time: a frame takes {middle:.0f} ms, p99 {late:.0f} ms"
            )


def moshi() -> None:
    import torch

    from tests.stages.moshi import reference

    codes = np.random.default_rng(0).integers(2048, size=(FRAMES, 8))
    with tempfile.TemporaryDirectory() as temporary:
        folder = reference.build(Path(temporary), reference.TINY | MIDDLE)
        rates = {}
        torch.set_num_threads(THREADS)  # a pipeline of ours leaves it one
        for dtype in (torch.float32, torch.bfloat16):
            generator = reference.LMGen(reference.language_model(folder, dtype))

            def alone(generator: reference.LMGen = generator) -> None:
                with generator.streaming(1):
                    for frame in torch.from_numpy(codes[:30]):
                        generator.step(frame[None, :, None])

            rates[dtype] = 30 / best_of_two(alone)
        with omni.Pipeline(folder, runtime="local") as pipeline:

            def together(calls: int) -> None:
                streams = [pipeline.stream(inputs={"codes": codes}, modalities=["codes"]) for _ in range(calls)]
                for stream in streams:
                    collect(list(stream))

            print(f"{pipeline.graph['thinker'].size / 2e6:.0f}M parameters; the package's frames a second: {rates}")
            for calls in (1, CALLS):
                rate = calls * FRAMES / best_of_two(lambda calls=calls: together(calls))
                print(f"{calls} together: {rate:.0f} frames a second, {rate / max(rates.values()):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["mimi", "moshi"])
    for part in parser.parse_args().parts:
        {"mimi": mimi, "moshi": moshi}[part]()
