"""The thinker on the local runtime, against llama.cpp: python -m benchmarks.engine [table drafts beside]

The two take turns, so a noisy machine hits both alike. llama.cpp runs with and without flash attention, and the better
time counts. Its times are those of the bare step, and ours include sampling and making the text.
"""

import argparse
import pydoc_data.topics
import time
from collections import defaultdict
from statistics import median
from typing import Any

from transformers import AutoTokenizer

import omni
from benchmarks.peers import Peer, llama_cpp
from deployments.bench.command import QUESTIONS
from deployments.bench.report import gaps
from omni.config import load_config
from omni.models import hub
from omni.types.events import collect
from stages import cascade

MODELS = (cascade.LITE.thinker, "HuggingFaceTB/SmolLM2-360M-Instruct")
FORMATS = {None: "BF16", "int8": "Q8_0", "int4": "Q4_0"}
TOKENS = 24
ROUNDS = 3
PROSE = "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))[:40_000]
QUOTE = (
    "Repeat this paragraph word for word:\n\nThe lighthouse on the northern cape was built in 1871 from granite that "
    "came by barge. Its keeper climbed 212 steps each evening to trim the wick, and wrote the weather in a green book. "
    "After the storm of 1903 the lamp was replaced, and ships could see it from nineteen miles away."
)
PERSON = {"first_name": "string", "last_name": "string", "year_of_birth": "integer", "is_still_alive": "boolean"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in PERSON.items()},
    "required": list(PERSON),
    "additionalProperties": False,
}


def thinker(model: str, **settings: object) -> omni.Pipeline:
    graph = omni.Graph([cascade.build(load_config(model)).stages["thinker"]])
    return omni.Pipeline(graph, runtime="local", overrides={"thinker": {"prefix_cache": False} | settings})


class Prompts:
    def __init__(self, model: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(hub.fetch_checkpoint(model))

    def ids(self, question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def of_length(self, tokens: int) -> str:
        prose = self.tokenizer.encode(PROSE, verbose=False)
        return self.tokenizer.decode(prose[: tokens - len(self.ids(""))])


def ours(pipeline: omni.Pipeline, questions: list[str]) -> tuple[float, float]:
    """The seconds of the first one's prompt, and the median of a step of them all."""
    sampling = {"thinker": {"ignore_eos": True, "temperature": 1}}
    streams = [pipeline.stream(each, max_tokens=TOKENS, sampling=sampling, trace=True) for each in questions]
    reply, *_ = [collect(list(stream)) for stream in streams]
    steps = [span for span in reply.trace.spans if span.kind == "step"]
    decodes = [span.end - span.start for span in steps[1 - TOKENS :] if span.size == len(questions)]
    return steps[-TOKENS].end - steps[0].start, median(decodes)


def theirs(peer: Peer, prompts: list[list[int]]) -> tuple[float, float]:
    runs = [peer("generate", prompts, TOKENS, flash_attention)[1] for flash_attention in (False, True)]
    return min(run[0] for run in runs), min(median(run[1:]) for run in runs)


def table() -> None:
    prompts = Prompts(MODELS[0])
    cases = {length: [prompts.of_length(length)] for length in (36, 512, 2000)} | {"8 at once": list(QUESTIONS)}
    for kind, name in FORMATS.items():
        cells = defaultdict(list)
        with llama_cpp(MODELS[0], name) as peer, thinker(MODELS[0], quantize=kind, draft="off") as pipeline:
            print(f"{kind or '16 bits'} against {name}; {peer('build')}")
            for case, questions in list(cases.items()) * ROUNDS:
                times = ours(pipeline, questions), theirs(peer, list(map(prompts.ids, questions)))
                prompt, step = zip(*times, strict=True)
                cells[f"step of {case}" if len(questions) > 1 else f"step after {case}"].append(step)
                if case in (512, 2000):
                    cells[f"prompt of {case}"].append(prompt)
        for cell, pairs in sorted(cells.items()):
            one, other = (1000 * median(each) for each in zip(*pairs, strict=True))
            print(f"  {cell:18}{one:8.1f} ms against {other:8.1f}: {other / one:.2f}x", flush=True)


def rate(pipeline: omni.Pipeline, question: str, **fields: Any) -> tuple[tuple[int, ...], float]:
    """The greedy tokens, and the seconds for each after the first."""
    reply = pipeline.generate(question, max_tokens=64, trace=True, **fields)
    first, *_, last = [span for span in reply.trace.spans if span.kind == "step"]
    return reply.tokens, (last.end - first.end) / (reply.usage.completion_tokens - 1)


def drafts() -> None:
    as_json = {"response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}}
    cases = {
        "everyday answers": [(question, {}) for question in QUESTIONS],
        "a quote": [(QUOTE, {})] * ROUNDS,
        "a JSON schema": [(f"Who was {name}?", as_json) for name in ("Marie Curie", "Isaac Newton", "Jane Austen")],
    }
    for model in MODELS:
        prompts = Prompts(model)
        with llama_cpp(model, "BF16") as peer, thinker(model) as auto, thinker(model, draft="off") as off:
            for name, requests in cases.items():
                seconds = []
                for question, fields in requests:
                    (tokens, drafted), (expected, plain) = (rate(each, question, **fields) for each in (auto, off))
                    assert tokens == expected
                    seconds.append((drafted, plain, theirs(peer, [prompts.ids(question)])[1]))
                drafted, plain, llama = map(median, zip(*seconds, strict=True))
                ratios = f"{plain / drafted:.2f}x draft: off, {llama / drafted:.2f}x llama.cpp BF16"
                print(f"{model}, {name}: {1 / drafted:.0f} tokens/s, {ratios}", flush=True)
            one, other = (median(ours(each, list(QUESTIONS) * 4)[1] for _ in range(ROUNDS)) for each in (auto, off))
            print(f"{model}, a step of a full batch: {one / other:.2f}x the time of draft: off", flush=True)


def beside() -> None:
    """Short replies while a long prompt is read, whole and not streamed."""

    def short() -> float:
        start = time.perf_counter()
        list(pipeline.stream(QUESTIONS[0], max_tokens=12, modalities=["text"]))
        return time.perf_counter() - start

    def silences() -> list[float]:
        events = pipeline.stream(QUESTIONS[0], max_tokens=60)
        sounds = (each for each in events if isinstance(each, omni.AudioDelta))
        return gaps([(time.monotonic(), len(each.samples) / each.sample_rate) for each in sounds])

    long = Prompts(MODELS[0]).of_length(8000)
    with omni.Pipeline("lite", runtime="local", overrides={"thinker.prefix_cache": False}) as pipeline:
        alone = median(short() for _ in range(5))
        with pipeline.stream(long, max_tokens=1, modalities=["text"], live=False):
            time.sleep(1.5)
            times = []
            found = []
            while pipeline.stats()["requests"]:
                times.append(short())
                found += silences()
                time.sleep(1)
        ratios = f"{median(times) / alone:.1f}x the time alone, at most {max(times) / alone:.1f}x"
        print(f"{len(times)} replies of 12 tokens beside a prompt of 8,000: {ratios}; gaps in speech: {found}")


if __name__ == "__main__":
    parts = {"table": table, "drafts": drafts, "beside": beside}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()
