"""`omni serve` over HTTP against the baselines, in one run: python -m benchmarks.lite

Server and baselines take turns question by question, so a noisy machine hits both alike.
The server's processes are suspended during the baselines' turns.
"""

import base64
import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import httpx
import psutil

from deployments.bench.command import QUESTIONS

MAX_TOKENS = 64
ROUNDS = 2
BYTES_PER_SECOND = 2 * 24_000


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
def server() -> Iterator[tuple[httpx.Client, psutil.Process, float]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.perf_counter()
    flags = ["--port", str(port), "--set", "thinker.prefix_cache=false"]  # the questions repeat
    process = subprocess.Popen([Path(sys.executable).with_name("omni"), "serve", *flags])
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


def ask_text(client: httpx.Client, question: str) -> tuple[str, float]:
    """Streamed, which costs the server more than a whole reply does."""
    start, text = time.perf_counter(), ""
    for chunk in chunks(client, body(question, stream_options={"include_usage": True})):
        text += "".join(choice["delta"].get("content", "") for choice in chunk["choices"])
    return text, chunk["usage"]["completion_tokens"] / (time.perf_counter() - start)


def ask_speech(client: httpx.Client, content: object) -> tuple[float, float]:
    """Seconds to the first audio, and the least sound in hand when more arrived, for a player with no buffer."""
    start, first, received, margin = time.perf_counter(), None, 0.0, float("inf")
    for chunk in chunks(client, body(content, modalities=["text", "audio"])):
        if data := chunk["choices"][0]["delta"].get("audio", {}).get("data"):
            now = time.perf_counter()
            if first is None:
                first = now
            else:
                margin = min(margin, first + received - now)
            received += len(base64.b64decode(data)) / BYTES_PER_SECOND
    assert first is not None
    return first - start, margin


def chunks(client: httpx.Client, request: dict[str, object]) -> Iterator[dict]:
    with client.stream("POST", "/v1/chat/completions", json=request | {"stream": True}) as response:
        response.raise_for_status()
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def spoken_question(client: httpx.Client) -> list[dict[str, object]]:
    reply = client.post("/v1/chat/completions", json=body(QUESTIONS[2], modalities=["text", "audio"])).json()
    data = reply["choices"][0]["message"]["audio"]["data"]
    return [{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}]


def main() -> None:
    rows = []
    with server() as (client, process, ready):
        spoken = spoken_question(client)
        from_speech = median(ask_speech(client, spoken)[0] for _ in range(3))
        for question in QUESTIONS:
            ask_speech(client, question)
        # Before the baselines load, since PSS would charge them with a share of the libraries.
        processes = [process, *process.children(recursive=True)]
        memory = sum(each.memory_full_info().pss for each in processes) / 1e9

        from benchmarks.baselines import Baselines

        baselines = Baselines(MAX_TOKENS)
        baselines.first_audio("Hello!")
        for question in QUESTIONS * ROUNDS:
            with suspended(processes):
                text, rate = baselines.text(question)
            our_text, our_rate = ask_text(client, question)
            with suspended(processes):
                first = baselines.first_audio(question)
            rows.append((rate, our_rate, first, *ask_speech(client, question), text == our_text))

    *columns, margins, same = zip(*rows, strict=True)
    rate, our_rate, first, our_first = map(median, columns)
    print(f"thinker       {our_rate:.1f} tokens/s against {rate:.1f}: {our_rate / rate:.2f}x (target 2x)")
    print(f"same text     {sum(same)} of {len(same)} replies")
    print(f"first audio   {our_first:.2f} s against {first:.2f} s: {first / our_first:.2f}x sooner (target 1.7x)")
    print(f"gaps          {sum(m < 0 for m in margins)} of {len(margins)} replies; least in hand {min(margins):.2f} s")
    print(f"spoken input  first audio {from_speech:.2f} s")
    print(f"memory        {memory:.2f} GB PSS in {len(processes)} processes (target 4 GB)")
    print(f"ready         {ready:.1f} s (target 45 s)")


if __name__ == "__main__":
    main()
