"""`omni serve` over HTTP against the fastest parts, glued together in one process: python -m benchmarks.lite

The two take turns question by question, so a noisy machine hits both alike.
The server's processes are suspended during the peer's turns.
"""

import asyncio
import base64
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import psutil
from transformers import AutoTokenizer

import omni
from benchmarks.peers import Peer, convert_whisper, llama_cpp
from deployments.bench.command import QUESTIONS, run_bench
from omni.models import hub
from stages.cascade import LITE
from stages.piper import voices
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


def report(name: str, pairs: list[tuple[float, float]], unit: str, note: str = "") -> None:
    """Each pair is a peer's figure and ours."""
    theirs, ours = map(median, zip(*pairs, strict=True))
    ratio = theirs / ours if unit == "s" else ours / theirs
    print(f"{name:22}{ours:.3f} {unit} against {theirs:.3f}: {ratio:.2f}x {note}", flush=True)


def glue(peer: Peer, folder: Path) -> None:
    """faster-whisper at int8, llama.cpp at Q8_0, and Piper."""
    tokenizer = AutoTokenizer.from_pretrained(hub.fetch_checkpoint(LITE.thinker))
    prompt = tokenizer.apply_chat_template(body("@")["messages"], add_generation_prompt=True, tokenize=False)
    voice = voices.configured(omni.Config())["ljspeech"].fetch()[0]
    peer("glue", str(convert_whisper(LITE.listener, folder)), str(voice), *prompt.split("@"), MAX_TOKENS)


def contest(client: httpx.Client, peer: Peer, processes: list[psutil.Process], folder: Path) -> None:
    def theirs(*call: object) -> float:
        with suspended(processes):
            return peer(*call)

    typed = []
    spoken = []
    for question in QUESTIONS * ROUNDS:
        wav = client.post("/v1/audio/speech", json={"input": question, "response_format": "wav"}).content
        (folder / "question.wav").write_bytes(wav)
        part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav).decode(), "format": "wav"}}
        typed.append((theirs("first_audio", question, False), first_audio(client, question)))
        spoken.append((theirs("first_audio", str(folder / "question.wav"), True), first_audio(client, [part])))
    report("first audio, typed", typed, "s")
    report("first audio, spoken", spoken, "s")
    rates = [(theirs("in_turn", QUESTIONS), load(client, 8)["audio_per_second"]) for _ in range(ROUNDS)]
    report("8 at once", rates, "s of audio/s")


def read_back(client: httpx.Client) -> None:
    said = []
    heard = []
    for question in QUESTIONS:
        reply = client.post("/v1/chat/completions", json=body(question, modalities=["text", "audio"]))
        audio = reply.json()["choices"][0]["message"]["audio"]
        said.append(audio["transcript"])
        heard.append(client.post("/v1/audio/transcriptions", files={"file": base64.b64decode(audio["data"])}).json())
    rate = word_error_rate(" ".join(said), " ".join(each["text"] for each in heard))
    print(f"{'word error rate':22}{rate:.1%}, read back by Whisper")


def users(client: httpx.Client) -> None:
    long = [question for question in QUESTIONS if "France" not in question]  # so that all play at once
    for _ in range(3):
        summary = load(client, USERS, 1, long)
        gaps = summary["replies_with_gaps"]
        late = summary["first_audio"]["p95"]
        print(f"{USERS} users 1 s apart: {gaps} with gaps, p95 first audio {late:.2f} s")


def memory(client: httpx.Client, processes: list[psutil.Process]) -> None:
    """Before the peer loads, since PSS would charge it with a share of the libraries."""
    sizes = []
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(load, client, 8)
        while not (sizes and running.done()):
            wait([running], 1)
            sizes.append(sum(each.memory_full_info().pss for each in processes) / 1e9)
        running.result()
    print(f"{'memory, 8 streams':22}{max(sizes):.2f} GB PSS in {len(processes)} processes", flush=True)


def main() -> None:
    with server() as (client, process, ready):
        print(f"{'ready':22}{ready:.1f} s")
        processes = [process, *process.children(recursive=True)]
        memory(client, processes)
        with tempfile.TemporaryDirectory() as folder, llama_cpp(LITE.thinker, "Q8_0") as peer:
            glue(peer, Path(folder))
            contest(client, peer, processes, Path(folder))
        users(client)
        read_back(client)


if __name__ == "__main__":
    main()
