"""What `thinker.quantize` gains and costs: python -m benchmarks.quantized --llama PYTHON [step http memory quality]"""

import argparse
import math
import multiprocessing
import pydoc_data.topics
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

import omni
from benchmarks.engine import LLAMA_HELP, MODELS, llama_cpp, step
from benchmarks.lite import ask_text, report, server, suspended
from deployments.bench.command import QUESTIONS
from omni.config import load_config
from omni.engine import Inputs, Paging
from omni.engine.model.linear import Linear
from omni.models import hub
from stages import cascade

PEERS = {"int8": "Q8_0", "int4": "Q4_0"}


def thinker(model: str, kind: str | None, **settings: object) -> omni.Stage:
    config = load_config(model, {"thinker": {"quantize": kind} | settings})
    return cascade.build(config)["thinker"].load(omni.StageContext("thinker", config.stage("thinker"), 2, 0))


def steps(llama: str) -> None:
    for model in MODELS:
        alone = omni.Graph([cascade.build(load_config(model))["thinker"]])
        for kind, theirs in PEERS.items():
            ours = omni.Pipeline(alone, runtime="local", overrides={"thinker.quantize": kind})
            with llama_cpp(llama, model, theirs) as peer, ours:
                turns = [(step(ours, [each])[1], peer(each)[1]) for each in QUESTIONS]
            one, other = (1000 * median(each) for each in zip(*turns, strict=True))
            print(
                f"{model}: {kind} {one:.1f} ms, {theirs} {other:.1f} ms: {other / one:.2f}x (target 1.0x)", flush=True
            )


def http(llama: str) -> None:
    for kind, theirs in PEERS.items():
        with server("--set", f"thinker.quantize={kind}") as (client, process, _):
            with llama_cpp(llama, MODELS[0], theirs) as peer:
                pairs = []
                for question in QUESTIONS:
                    with suspended([process, *process.children(recursive=True)]):
                        rate = 1 / peer(question)[1]
                    pairs.append((rate, ask_text(client, question)[2]))
            report(f"{kind} over HTTP", pairs, "tokens/s", f"against the bare step of {theirs}; target 0.8x")


def loaded(kind: str | None) -> tuple[int, int, int]:
    """In a new process: the bytes of the layers' matrices, and how far the process grew at its peak and in the end."""
    thinker(MODELS[0], kind, kv_cache_mb=1)  # so that no import and no compiled code is counted
    process = psutil.Process()
    peak = [0]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            peak[0] = max(peak[0], process.memory_info().rss)

    before = process.memory_info().rss
    threading.Thread(target=watch, daemon=True).start()
    stage = thinker(MODELS[1], kind, kv_cache_mb=4)
    done.set()
    parts = [each for layer in stage.decoder.layers for each in [*vars(layer).values(), *vars(layer.mlp).values()]]
    held = sum(each.weight.nbytes for each in parts if isinstance(each, Linear))
    return held, peak[0] - before, process.memory_info().rss - before


def memory(_: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        found = {kind: pool.submit(loaded, kind).result() for kind in (None, *PEERS)}
    for kind, (held, peak, end) in found.items():
        layers = f"layers {held / 1e6:.0f} MB, {held / found[None][0]:.3f}x (target 0.33x for int4)"
        print(f"{kind or '16 bits'}: {layers}; grew {end / 1e6:.0f} MB, at its peak {peak / end:.2f}x (target 1.3x)")


@torch.inference_mode()
def quality(_: str) -> None:
    """Against transformers in float32, at each position of 16 passages of Python's language reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for model in MODELS:
        folder = hub.fetch_checkpoint(model)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        exact = AutoModelForCausalLM.from_pretrained(folder).float()
        passages = [tokenizer.encode(text[:4000])[:257] for _, text in sorted(pydoc_data.topics.topics.items())]
        passages = torch.tensor([each for each in passages if len(each) == 257][:16])
        expected = [exact(each[None, :-1]).logits[0].log_softmax(1) for each in passages]
        for kind in (None, *PEERS):
            runner = thinker(model, kind).runner
            same = []
            changes = []
            for tokens, theirs in zip(passages, expected, strict=True):
                hidden = runner.forward(Inputs(tokens[:-1].numpy()), Paging.of([(range(256), list(range(8)))])).hidden
                ours = runner.logits(hidden).log_softmax(1)
                same += (ours.argmax(1) == theirs.argmax(1)).tolist()
                changes += (ours - theirs).gather(1, tokens[1:, None]).flatten().tolist()
            change = f"{np.mean(changes):+.3f} (perplexity {math.exp(-np.mean(changes)):.3f}x)"
            change += f", {np.abs(changes).mean():.3f} either way"
            print(f"{model}, {kind or '16 bits'}: same top token {np.mean(same):.1%}; log-probability {change}")


if __name__ == "__main__":
    parts = {"step": steps, "http": http, "memory": memory, "quality": quality}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", help=LLAMA_HELP, default=str(Path(".venv/llama/bin/python")))
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in (options := parser.parse_args()).parts:
        parts[name](options.llama)
