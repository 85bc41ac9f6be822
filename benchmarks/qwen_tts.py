"""Qwen3-TTS on random weights, against the makers' package: python -m benchmarks.qwen_tts"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import omni
from benchmarks.gpu_parts import listen, speech
from benchmarks.lite import report
from examples import qwen_tts_reference, tiny_qwen_tts
from tests.stages.qwen3_tts.support import clip

FRAMES = 125  # 10 s
WORDS = "This is what the clip says, more or less."


def ours(folder: str, runtime: str) -> tuple[float, float, float]:
    """Seconds to the first audio, the real-time factor, and seconds of speech a second with 8 at once."""
    with omni.Pipeline(folder, runtime=runtime, overrides={"talker.prefix_cache": False}) as pipeline:
        listen(pipeline, speech(0, 20))
        firsts, factors, _ = zip(*(listen(pipeline, speech(seed, FRAMES)) for seed in range(3)), strict=True)
        with ThreadPoolExecutor(8) as pool:
            began = time.perf_counter()
            list(pool.map(partial(listen, pipeline), (speech(seed, FRAMES) for seed in range(8))))
        return median(firsts), median(factors), 8 * FRAMES / 12.5 / (time.perf_counter() - began)


def theirs(folder: str) -> tuple[float, float, float, float]:
    """It does not stream. The last two are for 8 requests one after the other, and in one padded batch."""
    texts = [speech(seed, FRAMES)["inputs"]["text"] for seed in range(8)]
    usual = {"speaker": "vivian", "do_sample": True, "subtalker_dosample": True, "max_new_tokens": FRAMES + 1}
    calls = [usual | {"text": "Hi", "max_new_tokens": 8}, *(usual | {"text": text} for text in [*texts[:3], texts])]
    _, *alone, batch = qwen_tts_reference.speak([(folder, call) for call in calls])
    factor = median(each["seconds"] / each["audio_seconds"] for each in alone)  # one may have ended early
    return factor * FRAMES / 12.5, factor, 1 / factor, batch["audio_seconds"] / batch["seconds"]


def cloning(folder: str, runtime: str) -> list[tuple[float, float]]:
    """For each of four voices, the first audio of its first request and of a second with another text."""
    with omni.Pipeline(folder, runtime=runtime) as pipeline:
        voices = [{"ref_audio": clip(10, seed), "ref_text": WORDS} for seed in range(5)]
        return [tuple(listen(pipeline, speech(n, 8) | voice)[0] for n in (0, 1)) for voice in voices][1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=tiny_qwen_tts.SIZES, default="mid")
    parser.add_argument("--runtime", choices=["ray", "local"], default="ray")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tiny_qwen_tts.build(folder, "custom_voice", options.size)
        (first, factor, rate) = ours(folder, options.runtime)
        peer = theirs(folder)
        report("first audio", [(peer[0], first)], "s")
        report("for a second of speech", [(peer[1], factor)], "s")
        report("8 at once", [(peer[3], rate)], "s/s", "against one batch of 8")
        report("8 at once", [(peer[2], rate)], "s/s", "against one after the other")
        tiny_qwen_tts.build(folder, "base", options.size)
        report("a known voice", cloning(folder, options.runtime), "s", "against its first request")
