"""The Qwen pipelines against transformers' `generate`, in one run: python -m benchmarks.qwen

Every reply is 40 tokens and 10 s of speech. The reference runs first, alone, one request at a time.
"""

import argparse
import gc
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

import omni
from omni.config import load_config
from omni.media.playback import Player
from omni.models import hub
from omni.types.events import collect

TOKENS = 40
SECONDS = 10
TOGETHER = 8
ROUNDS = 3
Q25 = "qwen2_5_omni"
Q3 = "qwen3_omni_moe"
STEPS = {Q25: 50 * SECONDS, Q3: int(12.5 * SECONDS) + 1}
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": "Why is the sky blue on most days?"}]}]


def mid_size(config: dict) -> dict:
    """Real depths cut to a third and widths to about a third; the codecs keep their kernels, windows and groups."""

    def resize(part: dict, width: int, layers: int, inner: int, sections: list[int] | None = None) -> None:
        part.update(hidden_size=width, num_hidden_layers=layers, intermediate_size=inner, head_dim=64, layer_types=None)
        part.update(num_attention_heads=width // 64, num_key_value_heads=2)
        part["rope_parameters"].update({"mrope_section": sections} if sections else {})

    thinker = config["thinker_config"]
    talker = config["talker_config"]
    width = 768
    thinker["audio_config"]["output_dim"] = thinker["vision_config"]["out_hidden_size"] = width
    if config["model_type"] == Q25:
        resize(thinker["text_config"], width, 10, 4096, [8, 12, 12])
        resize(talker, 384, 8, 2048, [8, 12, 12])
        talker["embedding_size"] = width
        flow = {"hidden_size": 256, "num_hidden_layers": 7, "num_attention_heads": 4, "head_dim": 64}
        config["token2wav_config"]["dit_config"].update(flow, look_backward_layers=[0, 6], look_ahead_layers=[3])
        vocoder = {"resblock_kernel_sizes": [3, 7, 11], "resblock_dilation_sizes": [[1, 3, 5]] * 3}
        config["token2wav_config"]["bigvgan_config"].update(vocoder, upsample_initial_channel=256)
        return config
    resize(thinker["text_config"], width, 16, 256, [12, 10, 10])
    resize(talker["text_config"], 384, 7, 768, [12, 10, 10])
    resize(talker["code_predictor_config"], 384, 2, 1152)
    for part, inner in [(thinker["text_config"], 256), (talker["text_config"], 128)]:
        part.pop("num_local_experts", None)
        part.update(num_experts=16, num_experts_per_tok=2, moe_intermediate_size=inner)
    talker.update(thinker_hidden_size=width, num_code_groups=16, accept_hidden_layer=8)
    talker["code_predictor_config"]["num_code_groups"] = 16
    codec = {"hidden_size": 384, "intermediate_size": 1152, "num_hidden_layers": 3, "decoder_dim": 512, "head_dim": 64}
    config["code2wav_config"].update(codec, num_attention_heads=6, num_key_value_heads=6, num_quantizers=16)
    config["code2wav_config"].update(sliding_window=72)
    return config


def make(family: str, folder: str, size: str) -> str:
    import torch

    from examples import tiny_qwen as tiny
    from tests.stages.qwen import hollow

    if size == "full":
        hollow.full_size(folder)
        return "35,260 M parameters"
    model = tiny.build(family, folder, 0, "1GB", mid_size if size == "mid" else None, torch.bfloat16)
    return f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.0f} M parameters"


def time_reference(folder: str) -> tuple[float, list[int]]:
    """Seconds for a reply, which is also its first audio, and its tokens."""
    import torch
    import transformers

    from tests.stages.qwen.oracle import Oracle

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cuda = torch.cuda.is_available()
    oracle = Oracle(folder, dtype=torch.bfloat16 if cuda else torch.float32)
    template = hub.read_json(Path(folder, "chat_template.json")).get("chat_template")
    oracle.processor.tokenizer.chat_template = oracle.processor.tokenizer.chat_template or template
    oracle.model.to("cuda" if cuda else "cpu")
    oracle.answer(MESSAGES)
    steps = STEPS[oracle.family]
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        lengths = {"thinker_min_new_tokens": TOKENS, "talker_min_new_tokens": steps}
        tokens, _, _ = oracle.answer(MESSAGES, 0, TOKENS, steps, **lengths)
        times.append(time.perf_counter() - start)
    return median(times), tokens


def apart(function, *arguments):
    """In a process of its own, which has its own thread settings and gives all of its memory back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def listen(pipeline: omni.Pipeline, steps: int, **codec: object) -> tuple[float, float, bool, omni.Reply]:
    """Seconds to the first audio and to the end, whether a player with a 200 ms buffer never ran dry, the reply."""
    sampling = {
        "thinker": {"temperature": 0, "max_tokens": TOKENS, "min_tokens": TOKENS},
        "talker": {"temperature": 0, "max_tokens": steps, "min_tokens": steps},
        "codec": codec,
    }
    start = time.perf_counter()
    first = None
    smooth = True
    events = []
    player = Player()
    for event in pipeline.stream(messages=MESSAGES, sampling=sampling, seed=0, modalities=["tokens", "audio"]):
        events.append(event)
        if isinstance(event, omni.AudioDelta):
            now = time.perf_counter() - start
            first = first or now
            smooth &= not player.add(now, len(event.samples) / event.sample_rate)
    return first, time.perf_counter() - start, smooth, collect(events)


def crowd(pipeline: omni.Pipeline, count: int, steps: int, **codec: object) -> tuple[float, bool]:
    """Seconds of speech per second, and whether nobody heard a gap."""
    start = time.perf_counter()
    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(lambda _: listen(pipeline, steps, **codec), range(count)))
    return count * SECONDS / (time.perf_counter() - start), all(result[2] for result in results)


def compare(family: str, folder: str, runtime: str, with_weights: bool) -> None:
    steps = STEPS[family]
    model = folder
    reference, tokens = apart(time_reference, folder) if with_weights else (float("nan"), [])
    if not with_weights:  # the reference would need them on disk
        from stages.qwen.omni3.spec import FAMILY
        from tests.stages.qwen.hollow import Hollow

        model = FAMILY.graph(load_config(folder), Hollow)
    uncached = {"thinker.prefix_cache": False, "talker.prefix_cache": False}  # as the reference is
    with omni.Pipeline(model, runtime=runtime, overrides=uncached) as pipeline:
        listen(pipeline, steps)
        firsts, totals, smooths, replies = zip(*(listen(pipeline, steps) for _ in range(ROUNDS)), strict=True)
        first = median(firsts)
        theirs = SECONDS / reference
        print(f"  first audio       {first:.2f} s against {reference:.2f} s: {reference / first:.1f}x sooner")
        print(f"  real-time factor  {median(totals) / SECONDS:.2f} against {reference / SECONDS:.2f}")
        busy = {stage["name"]: stage["busy_seconds"] / (ROUNDS + 1) for stage in pipeline.stats()["stages"]}
        print("  seconds a reply  ", ", ".join(f"{name} {seconds:.1f}" for name, seconds in busy.items()))
        same = sum(ours == other for ours, other in zip(replies[0].outputs["tokens"], tokens, strict=False))
        print(f"  same tokens       {same} of {len(tokens)}")
        for name, codec in [("streaming", {})] + [("wait_for_all", {"wait_for_all": True})] * (family == Q25):
            rate = crowd(pipeline, TOGETHER, steps, **codec)[0]
            figures = f"{rate:.2f} s of speech a second against {theirs:.2f}: {rate / theirs:.2f}x"
            print(f"  {TOGETHER} at once, {name}: {figures}")
        users = int(all(smooths))
        while 0 < users < 128 and crowd(pipeline, 2 * users, steps)[1]:
            users *= 2
        print(f"  gap-free users, by doubling: {users}")
        if family == Q25:
            exact = listen(pipeline, steps, wait_for_all=True)[3].audio.samples
            error = replies[0].audio.samples - exact
            print(
                f"  streamed against exact: max {np.abs(error).max():.1e}, rms {error.std():.1e} of {exact.std():.2f}"
            )
    gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["tiny", "mid", "full"], default="mid", help="of random weights")
    parser.add_argument("--checkpoint", help="a hub id or folder, in place of random weights")
    parser.add_argument("--family", choices=[Q3, Q25], action="append")
    parser.add_argument("--runtime", choices=["ray", "local"], default="ray")
    options = parser.parse_args()
    if options.checkpoint:
        config = load_config(options.checkpoint)
        omni.load(options.checkpoint)  # fetches the speakers' file too
        print(options.checkpoint)
        folder = str(hub.fetch_checkpoint(config.model))
        compare(hub.read_config(config.model)["model_type"], folder, options.runtime, True)
        return
    for family in [Q3] if options.size == "full" else options.family or [Q3, Q25]:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{family}, {apart(make, family, folder, options.size)}", flush=True)
            compare(family, folder, options.runtime, options.size != "full")


if __name__ == "__main__":
    main()
