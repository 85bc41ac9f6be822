"""`omni serve` over HTTP against the baselines, in one run: python -m benchmarks.lite [--llama PYTHON]

Server and baselines take turns question by question, so a noisy machine hits both alike.
The server's processes are suspended during the baselines' turns.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil

from benchmarks.engine import LLAMA_HELP, llama_cpp
from deployments.bench.command import QUESTIONS, run_bench
from omni.media.decode import decode_audio
from omni.media.encode import encode
from stages.cascade import THINKER
from tests.support import word_error_rate

MAX_TOKENS = 64
ROUNDS = 2
USERS = 10


@contextlib.contextmanager
def suspended(processes: list[psutil.Process]) -> Iterator[None]:
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        time.sleep(0.5)  # for Ray's overdue housekeeping


@contextlib.contextmanager
def server(*flags: str, **process_options: Any) -> Iterator[tuple[httpx.Client, psutil.Process, float]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.perf_counter()
    flags += ("--port", str(port), "--set", "thinker.prefix_cache=false")  # the questions repeat
    process = subprocess.Popen([Path(sys.executable).with_name("omni"), "serve", *flags], **process_options)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            while process.poll() is None and time.perf_counter() - start < 300:
                with contextlib.suppress(httpx.TransportError):
                    if client.get("/health").status_code == 200:
                        break
                time.sleep(0.2)
            else:
                sys.exit("the server did not start")
            yield client, psutil.Process(process.pid), time.perf_counter() - start
    finally:
        process.terminate()
        process.wait(60)


def body(content: object, **fields: object) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": MAX_TOKENS, **fields}


def ask_text(client: httpx.Client, question: str) -> tuple[str, float, float]:
    """The text, its tokens per second, and the same after the first token. Streamed, which costs the server more."""
    start = time.perf_counter()
    first = None
    text = ""
    for chunk in chunks(client, body(question, stream_options={"include_usage": True})):
        text += "".join(choice["delta"].get("content", "") for choice in chunk["choices"])
        first = first or (text and time.perf_counter())
    tokens = chunk["usage"]["completion_tokens"]
    end = time.perf_counter()
    return text, tokens / (end - start), (tokens - 1) / (end - first)


def first_audio(client: httpx.Client, content: object) -> float:
    start = time.perf_counter()
    deltas = (chunk["choices"][0]["delta"] for chunk in chunks(client, body(content, modalities=["text", "audio"])))
    return min(time.perf_counter() - start for delta in deltas if delta.get("audio", {}).get("data"))


def load(client: httpx.Client, count: int, rate: float | None = None, questions: Sequence[str] = QUESTIONS) -> dict:
    """`omni bench`, with all at once or at a rate."""
    fields = {"max_tokens": MAX_TOKENS}
    summary = asyncio.run(run_bench(str(client.base_url), None, questions, fields, count, count, rate, 120))
    assert not summary["failed"], summary["errors"]
    return summary


def chunks(client: httpx.Client, request: dict[str, object]) -> Iterator[dict]:
    with client.stream("POST", "/v1/chat/completions", json=request | {"stream": True}) as response:
        response.raise_for_status()
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def report(name: str, pairs: list[tuple[float, float]], unit: str, target: str) -> None:
    """Each pair is a baseline's figure and ours."""
    theirs, ours = map(median, zip(*pairs, strict=True))
    ratio = theirs / ours if unit == "s" else ours / theirs
    print(f"{name:22}{ours:.2f} {unit} against {theirs:.2f}: {ratio:.2f}x ({target})", flush=True)


class Contest:
    def __init__(self, client: httpx.Client, processes: list[psutil.Process]) -> None:
        from benchmarks.baselines import Baselines

        self.client = client
        self.processes = processes
        self.baselines = Baselines(MAX_TOKENS)
        self.theirs(self.baselines.answer_aloud, self.baselines.speak("Hello!"))

    def theirs(self, function: Callable[..., Any], *arguments: object) -> Any:
        with suspended(self.processes):
            return function(*arguments)

    def thinker(self) -> None:
        turns = [(self.theirs(self.baselines.text, each), ask_text(self.client, each)) for each in QUESTIONS]
        same = sum(theirs[0] == ours[0] for theirs, ours in turns)
        report("thinker", [(a[1], b[1]) for a, b in turns], "tokens/s", f"same text in {same} of {len(turns)}")

    def each_token(self, llama: str) -> None:
        with llama_cpp(llama, THINKER) as peer:
            pairs = [(1 / self.theirs(peer, each)[1], ask_text(self.client, each)[2]) for each in QUESTIONS]
        report("... and llama.cpp", pairs, "tokens/s", "after the first, against its bare step; target 0.8x")

    def text_question(self) -> None:
        pairs = [
            (self.theirs(self.baselines.first_audio, question), first_audio(self.client, question))
            for question in QUESTIONS * ROUNDS
        ]
        report("first audio, text", pairs, "s", "target 6x")

    def spoken_question(self) -> None:
        pairs = []
        same = 0
        for question in QUESTIONS:
            file = encode(self.baselines.speak(question), 16_000, "wav")
            heard, seconds = self.theirs(self.baselines.answer_aloud, decode_audio(file, 16_000, 30, "question"))
            part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "wav"}}
            pairs.append((seconds, first_audio(self.client, [part])))
            same += heard == self.client.post("/v1/audio/transcriptions", files={"file": file}).json()["text"]
        report("first audio, spoken", pairs, "s", f"target 5x; same transcript in {same} of {len(pairs)}")

    def throughput(self) -> None:
        pairs = [
            (self.theirs(self.baselines.sequential, half), load(self.client, 8)["audio_per_second"])
            for half in (QUESTIONS[:4], QUESTIONS[4:])
        ]
        report("8 at once", pairs, "s of audio/s", "target 4.5x")

    def read_back(self) -> None:
        said = []
        ours = []
        theirs = []
        for question in QUESTIONS:
            reply = self.client.post("/v1/chat/completions", json=body(question, modalities=["text", "audio"]))
            audio = reply.json()["choices"][0]["message"]["audio"]
            said.append(audio["transcript"])
            ours.append(self.baselines.hear(decode_audio(base64.b64decode(audio["data"]), 16_000, 60, "reply")))
            theirs.append(self.baselines.hear(self.baselines.speak(said[-1])))
        rates = [100 * word_error_rate(" ".join(said), " ".join(heard)) for heard in (ours, theirs)]
        print(f"{'word error rate':22}{rates[0]:.1f}% against {rates[1]:.1f}% (target: within 2 points)")


def users(client: httpx.Client) -> None:
    long = [question for question in QUESTIONS if "France" not in question]  # so that all play at once
    for _ in range(3):
        summary = load(client, USERS, 1, long)
        gaps = summary["replies_with_gaps"]
        late = summary["first_audio"]["p95"]
        print(f"{USERS} users 1 s apart: {gaps} with gaps, p95 first audio {late:.2f} s (target: 0, and 1.5 s)")


def memory(client: httpx.Client, processes: list[psutil.Process]) -> None:
    """Before the baselines load, since PSS would charge them with a share of the libraries."""
    sizes = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load, client, 8)
        while not (sizes and running.done()):
            wait([running], 1)
            sizes.append(sum(each.memory_full_info().pss for each in processes) / 1e9)
        running.result()
    print(f"{'memory, 8 streams':22}{max(sizes):.2f} GB PSS in {len(processes)} processes (target 4 GB)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", help=LLAMA_HELP)
    llama = parser.parse_args().llama
    with server() as (client, process, ready):
        print(f"{'ready':22}{ready:.1f} s")
        processes = [process, *process.children(recursive=True)]
        memory(client, processes)
        users(client)
        contest = Contest(client, processes)
        contest.thinker()
        if llama:
            contest.each_token(llama)
        contest.text_question()
        contest.spoken_question()
        contest.throughput()
        contest.read_back()


if __name__ == "__main__":
    main()
