"""The parts of `benchmarks.gpu`. Each gives `attempt` a name and a function that returns figures, or raises."""

import contextlib
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from statistics import median

import numpy as np
import torch

import omni
from examples import tiny_qwen as tiny
from examples import tiny_qwen_tts
from omni.config import load_config
from omni.engine.kernels import checks
from omni.engine.kernels.base import Dimensions
from omni.engine.quantization.quantized import Matrix, QuantFormat
from omni.media.playback import Player
from omni.models import decoder_parameters, hub
from omni.types.events import collect
from stages.qwen import tts as qwen3_tts
from stages.qwen.omni.checkpoint import OmniCheckpoint
from stages.qwen.omni2_5.spec import FAMILY as QWEN25
from stages.qwen.omni3.spec import FAMILY as QWEN3
from tests.stages.qwen import hollow, oracle

Attempt = Callable[[str, Callable[[], dict]], None]
# Those of the published checkpoints: compressed-tensors, AWQ, block FP8; then 8 bits by group and by row.
FORMATS = (QuantFormat("int4", 32, True), QuantFormat("int4", 128, False), QuantFormat("fp8", 128, True))
FORMATS += (QuantFormat("int8", 32, True), QuantFormat("int8", 0, False))
RELEASED = {
    "Qwen3 thinker": Dimensions(2048, 32, 4, 128, True, 768, 128, 8),
    "Qwen3 talker": Dimensions(1024, 16, 2, 128, True, 384, 128, 6),
    "Qwen2.5 7B thinker": Dimensions(3584, 28, 4, 128, False, 18944),
    "Qwen2.5 3B talker": Dimensions(896, 14, 2, 64, False, 4864),
}
RELEASED |= {f"quantized {name}": RELEASED[name]._replace(formats=FORMATS) for name in RELEASED if "thinker" in name}
SMALL = {"odd sizes": Dimensions(70, 7, 1, 20, True, 33, 6, 3)}
SMALL["quantized"] = Dimensions(96, 1, 1, 4, False, 40, 3, 2, FORMATS)
GPU_TESTS = ["tests/stages/qwen/test_gpu_path.py", "tests/omni/engine/test_decoder.py"]
CROWDS = (1, 8, 32)
SPOKEN_SECONDS = 5
ROUNDS = 15
TOKENS = {"full": 40, "tiny": 12}
FRAMES = {"full": 125, "tiny": 12}  # of a reply; 125 frames are 10 s


def require(device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} sees no CUDA device; try --device cpu --size tiny")


def kernels(_: None, options: Namespace, attempt: Attempt) -> None:
    from omni.engine.kernels.gpu.kernels import TritonKernels

    cuda = options.device == "cuda"

    def check(dtype: torch.dtype, name: str, dimensions: Dimensions) -> dict:
        error = checks.error(TritonKernels(torch.device(options.device), dtype, 1), name, dimensions)
        return {"ok": error <= checks.TOLERANCE[dtype], "error": error, "brief": True}

    cases = [(torch.float16, SMALL), (torch.bfloat16, RELEASED) if cuda else (torch.float32, SMALL)]
    for dtype, models in cases:
        for model, dimensions in models.items():
            for name in checks.needed(dimensions):
                attempt(f"{name}, {model}, {dtype}", partial(check, dtype, name, dimensions))


def tests(_: None, options: Namespace, attempt: Attempt) -> None:
    def run() -> dict:
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-qm", "gpu", *GPU_TESTS], stdout=subprocess.PIPE, text=True
        )
        print(done.stdout, file=sys.stderr)
        lines = done.stdout.splitlines()
        failures = [each for each in lines if each.startswith(("FAILED", "ERROR"))]
        return {"ok": not done.returncode, "summary": lines[-1], "failures": failures}

    if options.device == "cuda":
        attempt("the tests marked gpu", run)


def matmuls(_: None, options: Namespace, attempt: Attempt) -> None:
    """Each format's matmul against cuBLAS in 16 bits, for a 7B thinker's largest matrix, which no cache holds."""
    from triton.testing import do_bench

    from omni.engine.kernels.gpu.kernels import TritonKernels

    def random(*shape: int, size: float = 1) -> torch.Tensor:
        return (torch.randn(shape, device="cuda") * size).bfloat16()

    def milliseconds(matrix: Matrix, rows: int) -> float:
        return do_bench(partial(kernels.matmul, random(rows, 3584), kernels.linear(matrix)))

    def compared(format: QuantFormat) -> dict:
        both = random(37_888, 3584), checks.random_quantized(format, random, 37_888, 3584)
        return {
            f"faster_at_{rows}": milliseconds(both[0], rows) / milliseconds(both[1], rows) for rows in (1, 32, 2048)
        }

    for format in FORMATS if options.device == "cuda" else ():
        kernels = TritonKernels(torch.device("cuda"), torch.bfloat16, 1)
        attempt(f"matmul, {format}", partial(compared, format))


def start(
    folder: str, settings: dict, source: type[OmniCheckpoint] = OmniCheckpoint, runtime: str = "local"
) -> omni.Pipeline:
    """From the family itself, since without an installed package there are no entry points."""
    family = QWEN3 if tiny.family_of(folder) == tiny.Q3 else QWEN25
    return omni.Pipeline(family.graph(load_config(folder, settings), source), runtime=runtime, overrides=settings)


def health(pipeline: omni.Pipeline, device: str) -> dict:
    stages = pipeline.stats()["stages"]
    problems = [f"{each['name']} is on {each['device']}" for each in stages if not each["device"].startswith(device)]
    problems += [f"{each['name']}: {each['kernel_fallbacks']}" for each in stages if each.get("kernel_fallbacks")]
    problems += [f"{each['name']} lacks graphs" for each in stages if device == "cuda" and not each["cuda_graphs"]]
    caches = {
        f"{each['name']}_cache_rows": 32 * each["kv_blocks_total"] for each in stages if "kv_blocks_total" in each
    }
    return {"ok": not problems, "kernels": stages[0]["kernels"], "problems": problems} | caches


def parity(family: str, options: Namespace, attempt: Attempt) -> None:
    """Tokens and codes must equal transformers', which runs on the CPU. The prefill is cut through the media."""
    torch.backends.cudnn.allow_tf32 = False
    cuda = options.device == "cuda"  # else the interpreter runs the kernels, which is too slow for much
    cases, (tokens, steps) = (["text", "all", "turns", "video with sound"], (10, 20)) if cuda else (["image"], (3, 4))
    with tempfile.TemporaryDirectory() as folder:
        tiny.build(family, folder)
        reference = oracle.Oracle(folder)
        expected = {case: reference.answer(oracle.CASES[case], 0, tokens, steps) for case in cases}

        def request(case: str, **options: object) -> omni.Request:
            made = oracle.request(oracle.CASES[case], max_tokens=tokens, **options)
            made.sampling["talker"]["max_tokens"] = steps
            return made

        def equal(names: list[str]) -> dict:
            streams = [pipeline.stream(request(n, codec=reference.exact_codec)) for n in names]
            for name, stream in zip(names, streams, strict=True):
                reply = collect(list(stream))
                (*values, samples) = expected[name]
                if [reply.outputs["tokens"], reply.outputs["codes"].tolist()] != values:
                    raise ValueError(f"the tokens or codes of {name!r} differ")
                np.testing.assert_allclose(reply.audio.samples, samples, atol=1e-3, rtol=0)
            return {}

        def streamed() -> dict:
            samples = pipeline.generate(request(cases[0])).audio.samples
            return {"ok": (error := float(np.abs(samples - expected[cases[0]][2]).max())) < 0.02, "error": error}

        def repeats() -> dict:
            hot = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "min_tokens": 8, "max_tokens": 8}
            sampled = request("text").model_copy(update={"sampling": {"thinker": hot, "talker": hot}})
            codes = [pipeline.generate(sampled, seed=seed).outputs["codes"].tolist() for seed in (1, 1, 1, 2)]
            return {"ok": codes[1] == codes[2] != codes[3]}  # the first fills the prefix cache

        with start(folder, oracle.settings(family, "triton")) as pipeline:
            attempt(f"{family} starts", partial(health, pipeline, options.device))
            attempt(f"{family} equals transformers, {len(cases)} at once", partial(equal, cases))
            if cuda:
                attempt(f"{family} equals transformers alone, from the prefix cache", partial(equal, cases[1:2]))
                attempt(f"{family} streams the same speech", streamed)
                attempt(f"{family} repeats a seed", repeats)


@contextlib.contextmanager
def checkpoint(size: str) -> Iterator[tuple[str, type[OmniCheckpoint]]]:
    with tempfile.TemporaryDirectory() as folder:
        hollow.full_size(folder) if size == "full" else tiny.build(tiny.Q3, folder)
        yield folder, hollow.Hollow if size == "full" else OmniCheckpoint


def timing(layout: str, options: Namespace, attempt: Attempt) -> None:
    """Qwen3-Omni on the runtime `ray` or `local`. With `torch`, only the thinker's step, locally on those kernels."""
    tokens = TOKENS[options.size]
    frames = FRAMES[options.size]
    settings = {"thinker.prefix_cache": False, "talker.prefix_cache": False}
    if layout == "torch":  # so that no time goes into the profile run of the encoders
        settings |= {"thinker.kernels": "torch", "limits.max_pixels": 1 << 16}
    with checkpoint(options.size) as (folder, source):
        text = hub.read_config(folder)["thinker_config"]["text_config"]
        began = time.perf_counter()
        # On Ray, this process must hold nothing of the GPU, as a user's does not.
        bandwidth = None if layout == "ray" else measure_bandwidth(options.device)
        with start(folder, settings, source, "ray" if layout == "ray" else "local") as pipeline:
            if layout != "torch":
                seconds = time.perf_counter() - began
                attempt(f"{layout}: start", lambda: health(pipeline, options.device) | {"seconds": seconds})
            for rows in CROWDS:
                floor = {"floor_ms": 1000 * bytes_read(text, rows) / bandwidth} if bandwidth else {}
                attempt(f"{layout}: thinker's step of {rows}", partial(step, pipeline, rows, tokens, floor))
            if layout == "torch":
                return
            attempt(f"{layout}: first audio", partial(first_audio, pipeline, tokens))
            for count in CROWDS:
                attempt(f"{layout}: {count} at once", partial(crowd, pipeline, count, tokens, frames))
            for count, (stage, source) in product(CROWDS, [("talker", "thinker"), ("codec", "talker")]):
                work = partial(alone, pipeline, f"{source}->{stage}", count, tokens, frames)
                attempt(f"{layout}: the {stage} alone, {count} at once", work)


def measure_bandwidth(device: str) -> float:
    """Bytes a second, read and written, of a large copy."""
    source = torch.ones(1 << (30 if device == "cuda" else 26), dtype=torch.uint8, device=device)
    times = []
    target = source.clone()
    wait = getattr(torch, device).synchronize
    for _ in range(5):
        wait()
        began = time.perf_counter()
        target.copy_(source)
        wait()
        times.append(time.perf_counter() - began)
    return 2 * len(source) / min(times)


def bytes_read(text: dict, rows: int) -> float:
    """The 16-bit weights of a step, if its rows choose their experts evenly."""
    experts = text.get("num_experts") or text["num_local_experts"]
    used = 1 - (1 - text["num_experts_per_tok"] / experts) ** rows
    routed = text["num_hidden_layers"] * experts * 3 * text["hidden_size"] * text["moe_intermediate_size"]
    return 2 * (decoder_parameters(text) - routed * (1 - used) + text["vocab_size"] * text["hidden_size"])


def ask(seed: int, tokens: int, frames: int = 0, spoken: bool = False) -> dict:
    """Sampled, so that the rows of a step differ and go to different experts."""
    sampling = {"thinker": {"min_tokens": tokens, "max_tokens": tokens, "temperature": 1, "top_k": 0}}
    sampling |= {"talker": {"min_tokens": frames + 1, "max_tokens": frames + 1}} if frames else {}
    content = f"{seed}: Why is the sky blue?"
    wanted = ["audio" if frames else "tokens"]
    if spoken:
        noise = np.random.default_rng(seed).normal(0, 0.1, SPOKEN_SECONDS * 16_000).astype(np.float32)
        content = [{"type": "audio", "audio": omni.Audio(noise, 16_000)}]
    return {
        "messages": [{"role": "user", "content": content}],
        "seed": seed,
        "sampling": sampling,
        "modalities": wanted,
    }


def step(pipeline: omni.Pipeline, rows: int, tokens: int, floor: dict) -> dict:
    """The median of the steps in which all rows decode, with the host's work. No other stage runs."""
    steps = []
    with pipeline.watch(steps.append):
        for stream in [pipeline.stream(ask(seed, 4 * tokens + 2 * rows)) for seed in range(rows)]:
            list(stream)
    return {"ms": 1000 * median(each.seconds for each in steps if each.batch == each.tokens == rows)} | floor


def listen(pipeline: omni.Pipeline, request: dict) -> tuple[float, float, bool]:
    """Seconds to the first audio, the real-time factor, and whether a player with a 200 ms buffer ran dry."""
    began = time.perf_counter()
    player = Player()
    first = None
    seconds = 0.0
    gap = False
    for event in pipeline.stream(request):
        if isinstance(event, omni.AudioDelta):
            now = time.perf_counter() - began
            length = len(event.samples) / event.sample_rate
            first = first or now
            seconds = seconds + length
            gap = bool(player.add(now, length)) or gap
    return first, (time.perf_counter() - began) / seconds, gap


def first_audio(pipeline: omni.Pipeline, tokens: int) -> dict:
    """Medians, of questions that come one at a time."""
    figures = {}
    for name, spoken in [("typed_ms", False), ("spoken_ms", True)]:
        firsts = [listen(pipeline, ask(seed, tokens, 4, spoken))[0] for seed in range(ROUNDS)]
        figures[name] = 1000 * median(firsts)
    return figures


def crowd(pipeline: omni.Pipeline, count: int, tokens: int, frames: int) -> dict:
    """Medians, of the second of two rounds. In the local runtime the stages share one interpreter."""
    with ThreadPoolExecutor(count) as pool:
        for length in (min(frames, 30), frames):
            heard = list(pool.map(partial(listen, pipeline), (ask(seed, tokens, length) for seed in range(count))))
    firsts, factors, gaps = zip(*heard, strict=True)
    return {"first_audio_ms": 1000 * median(firsts), "real_time_factor": median(factors), "with_gaps": sum(gaps)}


def alone(pipeline: omni.Pipeline, edge: str, count: int, tokens: int, frames: int) -> dict:
    stage = edge.split("->")[1]
    request = ask(0, tokens, frames)
    chunks = pipeline.generate(request, taps=[edge]).taps[edge]
    sampling = {stage: request["sampling"].get(stage, {})}
    with ThreadPoolExecutor(count) as pool:
        began = time.perf_counter()
        list(pool.map(lambda seed: pipeline.run_stage(stage, chunks, seed=seed, sampling=sampling), range(count)))
    return {"real_time_factor": (time.perf_counter() - began) / (frames / 12.5)}


def speech(seed: int, frames: int) -> dict:
    text = f"{seed}: " + "The sky is blue, and the birds are singing in the morning."
    steps = {"min_tokens": frames + 1, "max_tokens": frames + 1}
    return {"inputs": {"text": text}, "seed": seed, "sampling": {"talker": steps}}


def tts(runtime: str, options: Namespace, attempt: Attempt) -> None:
    """Qwen3-TTS 1.7B. On an H100, the figures to beat are 26 ms to first audio and 112 s of audio a second."""

    def together(count: int) -> dict:
        with ThreadPoolExecutor(count) as pool:
            for frames in (8, FRAMES[options.size]):
                began = time.perf_counter()
                heard = list(pool.map(partial(listen, pipeline), (speech(seed, frames) for seed in range(count))))
        rate = count * frames / 12.5 / (time.perf_counter() - began)
        return {"first_audio_ms": 1000 * median(each[0] for each in heard), "audio_seconds_a_second": rate}

    with tempfile.TemporaryDirectory() as folder:
        graph = qwen3_tts.build(load_config(tiny_qwen_tts.build(folder, "custom_voice", options.size)))
        with omni.Pipeline(graph, runtime=runtime, overrides={"talker.prefix_cache": False}) as pipeline:
            attempt(f"{runtime}: Qwen3-TTS starts", partial(health, pipeline, options.device))
            for count in CROWDS:
                attempt(f"{runtime}: Qwen3-TTS, {count} at once", partial(together, count))
