"""The thinker's step on the local runtime, against llama.cpp's: python -m benchmarks.engine [--llama PYTHON]"""

import argparse
import contextlib
import json
import shlex
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import omni
from deployments.bench.command import QUESTIONS
from omni.config import load_config
from omni.models import hub
from omni.models.threads import thread_count
from omni.types.events import collect
from stages import cascade

MODELS = (cascade.THINKER, "HuggingFaceTB/SmolLM2-360M-Instruct")
TOKENS = 64
LLAMA_HELP = "the Python of an environment with llama-cpp-python, which `make bench` builds"


@contextlib.contextmanager
def llama_cpp(python: str, model: str, kind: str = "BF16") -> Iterator[Callable[[str], tuple[list[int], float]]]:
    """A function from a question to the greedy tokens and the median seconds of a decode step."""
    from transformers import AutoTokenizer

    folder = hub.fetch_checkpoint(model)
    threads = thread_count(omni.Config().stage("thinker"), 1)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [python, Path(__file__).with_name("llama_peer.py"), folder, str(threads), kind]
    with subprocess.Popen(command, **pipes, stderr=subprocess.DEVNULL, text=True) as peer:

        def read() -> Any:
            if not (line := peer.stdout.readline()):
                raise RuntimeError(f"llama.cpp ended with status {peer.wait()}: {shlex.join(map(str, command))}")
            return json.loads(line)

        def ask(question: str) -> tuple[list[int], float]:
            prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
            print(json.dumps({"prompt": prompt["input_ids"], "tokens": TOKENS}), file=peer.stdin, flush=True)
            tokens, seconds = read()
            return tokens, median(seconds)

        print(read(), flush=True)
        yield ask


def step(pipeline: omni.Pipeline, questions: list[str]) -> tuple[list[int], float]:
    """The first's tokens, and the median seconds of a whole step of them all: sampling and text are in it."""
    fields = {"max_tokens": TOKENS, "sampling": {"thinker": {"ignore_eos": True}}, "modalities": ["tokens"]}
    reply, *_ = [collect(list(each)) for each in [pipeline.stream(q, **fields, trace=True) for q in questions]]
    spans = [span for span in reply.trace.spans if span.kind == "step" and span.size == len(questions)]
    return reply.outputs["tokens"], median(span.end - span.start for span in spans)


def compare(model: str, python: str | None) -> None:
    thinker = omni.Graph([cascade.build(load_config(model)).stages["thinker"]])
    with contextlib.ExitStack() as stack:
        peer = stack.enter_context(llama_cpp(python, model)) if python else lambda _: ([], float("nan"))
        ours, plain = (
            stack.enter_context(omni.Pipeline(thinker, runtime="local", overrides={"thinker.kernels": kernels}))
            for kernels in ("numba", "torch")
        )
        turns = [(step(ours, [q]), step(plain, [q]), peer(q), step(ours, list(QUESTIONS))) for q in QUESTIONS]
    one, torch, llama, eight = (1000 * median(seconds for _, seconds in each) for each in zip(*turns, strict=True))
    same = [sum(turn[0][0] == turn[other][0] for turn in turns) for other in (1, 2)]
    print(f"{model}: a step takes {one:.1f} ms")
    print(f"  llama.cpp BF16  {llama:.1f} ms: {llama / one:.2f}x (target 1.0x); the same tokens in {same[1]} of 8")
    print(f"  kernels: torch  {torch:.1f} ms: {torch / one:.2f}x; the same tokens in {same[0]} of 8")
    print(f"  8 rows          {eight:.1f} ms: {eight / one:.2f}x the time (target 2x)", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", help=LLAMA_HELP)
    for name in MODELS:
        compare(name, parser.parse_args().llama)
