"""faster-whisper at its fastest, for `benchmarks.listener`, which runs this in the peer's own environment.

Each line that it reads names a file of clips. It answers with a line of their transcripts and the seconds they took.
"""

import json
import sys
import time
from itertools import pairwise

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel

RATE = 16_000
SETTINGS = {"language": "en", "beam_size": 1, "batch_size": 8}


def in_turn(clips: list[np.ndarray]) -> list[str]:
    return ["".join(segment.text for segment in model.transcribe(clip, **SETTINGS)[0]) for clip in clips]


def as_one_batch(clips: list[np.ndarray]) -> list[str]:
    """It takes one recording at a time, so the clips are joined and it is told where each lies."""
    edges = np.cumsum([0, *map(len, clips)]) / RATE
    spans = [{"start": start, "end": end} for start, end in pairwise(edges)]
    return [segment.text for segment in model.transcribe(np.concatenate(clips), clip_timestamps=spans, **SETTINGS)[0]]


if __name__ == "__main__":
    model = BatchedInferencePipeline(WhisperModel(sys.argv[1], compute_type="int8", cpu_threads=int(sys.argv[2])))
    for file, batch in map(json.loads, sys.stdin):
        clips = list(np.load(file).values())
        start = time.perf_counter()
        texts = as_one_batch(clips) if batch else in_turn(clips)
        print(json.dumps([texts, time.perf_counter() - start]), flush=True)
