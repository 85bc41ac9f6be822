"""What `thinker.quantize` gains and costs: python -m benchmarks.quantized [memory quality]"""

import argparse
import gc
import math
import multiprocessing
import pydoc_data.topics
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import torch

import omni
from benchmarks.engine import MODELS
from benchmarks.peers import llama_cpp
from omni.config import load_config
from omni.engine import Inputs, Paging
from omni.engine.model.linear import Linear
from omni.models import hub
from stages import cascade

KINDS = (None, "int8", "int4")
PEERS = ("Q8_0", "Q4_0", "Q4_K_M")


def thinker(model: str, kind: str | None, **settings: object) -> omni.Stage:
    config = load_config(model, {"thinker": {"quantize": kind, "draft": "off"} | settings})
    return cascade.build(config)["thinker"].load(omni.StageContext("thinker", config.stage("thinker"), 2, 0))


def loaded(kind: str | None) -> tuple[int, int, int]:
    """In a new process: the bytes of the layers' matrices, and how far the process grew at its peak and in the end."""
    thinker(MODELS[0], kind, kv_cache_mb=1)  # so that no import and no compiled code is counted
    gc.collect()  # or it is freed during the measurement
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
    parts = [
        each for layer in stage.decoder.layers for each in [*vars(layer.mixer).values(), *vars(layer.mlp).values()]
    ]
    held = sum(each.weight.nbytes for each in parts if isinstance(each, Linear))
    return held, peak[0] - before, process.memory_info().rss - before


def memory() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        found = {kind: pool.submit(loaded, kind).result() for kind in KINDS}
    for kind, (held, peak, end) in found.items():
        layers = f"layers {held / 1e6:.0f} MB, {held / found[None][0]:.3f}x"
        print(f"{kind or '16 bits'}: {layers}; grew {end / 1e6:.0f} MB, at its peak {peak / end:.2f}x")


@torch.inference_mode()
def quality() -> None:
    """Against transformers in float32, at each position of 16 passages of Python's language reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for model in MODELS:
        folder = hub.fetch_checkpoint(model)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        exact = AutoModelForCausalLM.from_pretrained(folder).float()
        passages = [tokenizer.encode(text[:4000])[:257] for _, text in sorted(pydoc_data.topics.topics.items())]
        passages = torch.tensor([each for each in passages if len(each) == 257][:16])
        expected = [exact(each[None, :-1]).logits[0].log_softmax(1) for each in passages]
        for kind in PEERS:
            with llama_cpp(model, kind) as peer:
                found = torch.tensor([peer("top_tokens", each[:-1].tolist()) for each in passages])
            same = found == torch.stack([each.argmax(1) for each in expected])
            print(f"{model}, llama.cpp's {kind}: same top token {same.float().mean():.1%}")
        for kind in KINDS:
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
    parts = {"memory": memory, "quality": quality}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()
