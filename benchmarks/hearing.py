"""The listener's thinned padding against all of it: python -m benchmarks.hearing [RECORDING ...]"""

import sys
from pathlib import Path
from statistics import mean

import numpy as np

import omni
from deployments.bench.command import QUESTIONS
from omni.media.decode import decode_audio
from tests.support import spoken

SENTENCES = (
    "Yes.",
    "Stop it.",
    "Call Siobhan at four fifteen, and remind her about the quinoa.",
    "Who wrote Crime and Punishment, and when was it first published?",
    "Set a timer for twelve minutes.",
    "Could you recommend a good book about the history of Portugal for my grandmother?",
)

if __name__ == "__main__":
    random = np.random.default_rng(0)
    pairs = []
    with omni.Pipeline("lite", runtime="local") as lite:
        texts = [(text, voice) for text in (*QUESTIONS, *SENTENCES) for voice in lite.graph.voices]
        clips = [lite.generate(inputs={"text": text}, voice=voice, seed=0).audio for text, voice in texts]
        for path in sys.argv[1:]:
            samples = decode_audio(Path(path).read_bytes(), 16_000, 600, path)
            clips += [omni.Audio(samples[at : at + 64_000], 16_000) for at in range(0, len(samples) - 16_000, 32_000)]
        for clip in clips:
            for noise in (0, 0.02):
                heard = omni.Audio(
                    clip.samples + random.normal(0, noise, len(clip.samples)).astype("f"), clip.sample_rate
                )
                settings = ({"listener": {"exact": exact}} for exact in (False, True))
                pairs.append([lite.generate(spoken(heard), modalities=["transcript"], sampling=s) for s in settings])
    ratios = [ours.timings.total / exact.timings.total for ours, exact in pairs]
    differing = [(ours.transcript, exact.transcript) for ours, exact in pairs if ours.transcript != exact.transcript]
    print(f"same transcript in {len(pairs) - len(differing)} of {len(pairs)}", *differing, sep="\n")
    print(f"time: median {np.median(ratios):.2f}x, mean {mean(ratios):.2f}x; slower in {sum(r > 1 for r in ratios)}")
