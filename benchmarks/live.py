"""Words while people speak: python -m benchmarks.live [--speech TABLE] [pace hours]

With no recordings given, Piper's voices speak.
"""

import argparse
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import jiwer
import numpy as np
import psutil

import omni
from benchmarks.listener import Labelled, plain_words, read_speech, recording
from omni.types.events import collect
from stages.cascade import LITE
from tests.stages.whisper.sounds import RATE, hiss
from tests.support import of_kind, spoken

BLOCK = RATE // 10


def at_its_pace(pipeline: omni.Pipeline, samples: np.ndarray) -> list[tuple[str, float]]:
    """Each word, and the seconds from the recording's start to its arrival."""

    def send() -> None:
        for at in range(0, len(samples), BLOCK):
            time.sleep(max(0, start + (at + BLOCK) / RATE - time.monotonic()))
            call.send(audio=omni.Audio(samples[at : at + BLOCK], RATE))
        call.end()

    with pipeline.stream(open=["audio"]) as call:
        start = time.monotonic()
        threading.Thread(target=send).start()
        return [(each.text, time.monotonic() - start) for each in call if isinstance(each, omni.TranscriptDelta)]


def pace(pipeline: omni.Pipeline, speech: Labelled) -> None:
    """A word counts as said where the whole file's transcript has its end."""
    text, samples = recording(speech, sum(len(clip) for _, clip in speech) / RATE)
    whole = pipeline.generate(spoken(omni.Audio(samples, RATE)), timestamps=True).transcripts[0]
    said = [(part, word.end) for word in whole.words for part in plain_words(word.text).split()]
    print(f"the whole file: {jiwer.wer(plain_words(text), plain_words(whole.text)):.1%} word errors")
    for count in (1, 2):
        with ThreadPoolExecutor(count) as pool:
            streams = list(pool.map(at_its_pace, [pipeline] * count, [samples] * count))
        delays = []
        for words in streams:
            heard = [(part, at) for word, at in words for part in plain_words(word).split()]
            (runs,) = jiwer.process_words(*(" ".join(word for word, _ in each) for each in (said, heard))).alignments
            for run in (run for run in runs if run.type == "equal"):
                pairs = zip(said[run.ref_start_idx : run.ref_end_idx], heard[run.hyp_start_idx :], strict=False)
                delays += [arrived - ended for (_, ended), (_, arrived) in pairs]
        errors = jiwer.wer(plain_words(text), plain_words("".join(word for word, _ in streams[0])))
        late = f"{median(delays):.2f} s late at the median, {np.quantile(delays, 0.95):.2f} s at p95"
        print(f"{count} at once: {errors:.1%} word errors; {late}", flush=True)
    print(f"the listener would take {pipeline.stats()['stages'][0]['max_streams']} streams")


def hours(pipeline: omni.Pipeline, speech: Labelled) -> None:
    """A sentence every two minutes over hiss, sent fast. At the end the listener is killed within a sentence."""
    clip = min((clip for _, clip in speech if len(clip) > 4 * RATE), key=len)
    stretch = np.concatenate([clip, 0.01 * hiss(120)])[: 120 * RATE].astype(np.float32)
    for minutes in (12, 120):
        listener = psutil.Process(pipeline.stats()["stages"][0]["pid"])
        with pipeline.stream(open=["audio"]) as call:
            for at in list(range(0, len(stretch), 5 * RATE)) * (minutes // 2):
                call.send(audio=omni.Audio(stretch[at : at + 5 * RATE], RATE))
            call.send(audio=omni.Audio(clip[: 3 * RATE], RATE))
            events = [next(call)]
            while events[-1].start < 60 * minutes:
                events.append(next(call))
            sizes = [process.memory_info().rss / 1e6 for process in (listener, psutil.Process())]
            os.kill(listener.pid, signal.SIGKILL)
            call.send(audio=omni.Audio(clip[3 * RATE :], RATE))
            call.end()
            while pipeline.stats()["stages"][0]["pid"] == listener.pid or not pipeline.healthy:
                time.sleep(0.01)
            replaced = time.monotonic()
            events += call
            seconds = time.monotonic() - replaced
        count = len(of_kind(events, omni.TranscriptDelta))
        memory = f"listener {sizes[0]:.0f} MB, front {sizes[1]:.0f} MB"
        print(f"{minutes} minutes, {count} words in {collect(events).timings.total:.0f} s: {memory}", end="; ")
        print(f"done {seconds:.2f} s after the listener was replaced", flush=True)


if __name__ == "__main__":
    parts = {"pace": pace, "hours": hours}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speech", type=Path, help="a table with a recording's file, a tab and its words on each line")
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    with omni.Pipeline(LITE.listener) as listening:
        for name in options.parts:
            parts[name](listening, read_speech(options.speech))
