"""The listener against faster-whisper, with the same threads: python -m benchmarks.listener [--help]

Ours has its default settings, so it is not told the language. With no recordings given, Piper's voices speak.
"""

import argparse
import contextlib
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import jiwer
import numpy as np
import psutil

import omni
from benchmarks.peers import THREADS, Peer, convert_whisper, running
from benchmarks.transcribing import SENTENCES, VOICES
from deployments.bench.command import QUESTIONS
from omni.media import decode_audio
from omni.media.encode import encode
from stages.cascade import LITE
from tests.stages.whisper.sounds import RATE, hiss, say, silence, under
from tests.support import spoken

Labelled = list[tuple[str, np.ndarray]]  # words, and the samples that say them
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
ROUNDS = 3


@contextlib.contextmanager
def faster_whisper(model: str, folder: Path) -> Iterator[Peer]:
    """A function from clips to their transcripts and the seconds that they took."""

    def transcribe(clips: list[np.ndarray], batch: bool = False) -> tuple[list[str], float]:
        np.savez(folder / "clips.npz", *clips)
        return peer(str(folder / "clips.npz"), batch)

    with running("whisper_peer.py", convert_whisper(model, folder), THREADS) as peer:
        yield transcribe


def transcribe(pipeline: omni.Pipeline, clips: list[np.ndarray]) -> tuple[list[str], float]:
    """All at once."""

    def one(clip: np.ndarray) -> str:
        return pipeline.generate(spoken(omni.Audio(clip, RATE)), modalities=["transcript"]).transcript

    start = time.perf_counter()
    with ThreadPoolExecutor(len(clips)) as pool:
        return list(pool.map(one, clips)), time.perf_counter() - start


def recording(speech: Labelled, seconds: float) -> tuple[str, np.ndarray]:
    """The sentences with a breath between them, over and over until it is that long."""
    parts = []
    while sum(len(clip) for _, clip in parts) < seconds * RATE:
        words, clip = speech[len(parts) % len(speech)]
        parts.append((words, np.concatenate([clip, silence(0.3)])))
    return " ".join(words for words, _ in parts), np.concatenate([clip for _, clip in parts])


def speed(pipeline: omni.Pipeline, peer: Peer, speech: Labelled) -> None:
    questions = [say(text, VOICES[number % 2]) for number, text in enumerate(QUESTIONS)]
    cases = {
        "three minutes": [[recording(speech, 180)[1]]] * ROUNDS,
        "a short question": [[clip] for clip in questions] * ROUNDS,
        "eight questions at once": [questions] * ROUNDS,
    }
    transcribe(pipeline, questions)
    peer(questions[:1])
    for name, rounds in cases.items():
        ours = []
        theirs = []
        for clips in rounds:
            ours.append(transcribe(pipeline, clips)[1])
            theirs.append(min(peer(clips, batch)[1] for batch in {False, len(clips) > 1}))
        print(f"{name}: {median(ours):.3f} s against {median(theirs):.3f} s, {median(theirs) / median(ours):.2f}x")


def plain_words(text: str) -> str:
    plain = re.sub(r"[^\w\s']", " ", text.lower())
    return re.sub(r"\b\d\b", lambda digit: DIGITS[int(digit[0])], plain)


def word_errors(pipeline: omni.Pipeline, peer: Peer, speech: Labelled, digits: Labelled) -> None:
    sets = {
        "sentences": speech,
        "sentences 5 dB over hiss": [(text, under(clip, hiss(5), 5)) for text, clip in speech],
        "three minutes": [recording(speech, 180)],
        "digits": digits,
        "digits between silences": [(text, np.pad(clip, int(0.3 * RATE))) for text, clip in digits],
    }
    for name, cases in sets.items():
        if cases:
            expected = [plain_words(text) for text, _ in cases]
            clips = [clip for _, clip in cases]
            for who, (texts, _) in [("ours", transcribe(pipeline, clips)), ("faster-whisper", peer(clips))]:
                rate = jiwer.wer(expected, [plain_words(text) for text in texts])
                print(f"{name}, {who}: {rate:.1%} word errors; no words in {texts.count('')} of {len(texts)}")


def beside(speech: Labelled) -> None:
    """First audio of spoken questions to `lite` on Ray, alone and while it transcribes 30 minutes."""

    def first_audio() -> float:
        times = []
        for text in QUESTIONS:
            with lite.stream(spoken(omni.Audio(say(text), RATE)), max_tokens=24, seed=1) as events:
                times.append(list(events)[-1].timings.first_audio)
            time.sleep(0.5)
        return median(times)

    with omni.Pipeline("lite") as lite:
        first_audio()
        alone = first_audio()
        long = spoken(omni.Audio(recording(speech, 1800)[1], RATE))
        with lite.stream(long, modalities=["passages"], live=False) as job:
            next(job)
            loaded = first_audio()
            if not lite.stats()["requests"]:
                raise RuntimeError("the long job ended before the questions did")
    print(f"first audio: {alone:.3f} s alone, {loaded:.3f} s beside a 30-minute job, {loaded / alone:.2f}x")


@contextlib.contextmanager
def peak_memory() -> Iterator[list[int]]:
    peak = [0]
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], psutil.Process().memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


def memory(pipeline: omni.Pipeline, speech: Labelled, folder: Path) -> None:
    """The process's peak for an Opus file, less one copy of the samples."""
    minute = encode(recording(speech, 60)[1][: 60 * RATE - RATE // 10], RATE, "opus")
    peaks = []
    for minutes in (6, 60):
        (folder / "long.opus").write_bytes(minute * minutes)  # Ogg files may be joined end to end
        with peak_memory() as peak:
            reply = pipeline.generate(spoken(folder / "long.opus"), modalities=["transcript"], timestamps=True)
        peaks.append(peak[0] - 4 * 60 * minutes * RATE)
        print(f"{minutes} minutes: {reply.timings.total:.0f} s, {peaks[-1] / 1e6:.0f} MB beside the samples")
    print(f"memory for an hour: {peaks[1] / peaks[0]:.2f}x")


def read(path: Path) -> np.ndarray:
    return decode_audio(path.read_bytes(), RATE, 3600, str(path))


def read_speech(table: Path | None) -> Labelled:
    if not table:
        return [(text, say(text, voice)) for voice in VOICES for text in SENTENCES]
    lines = (line.split("\t") for line in table.read_text().splitlines())
    return [(words, read(table.with_name(file))) for file, words in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LITE.listener)
    parser.add_argument("--speech", type=Path, help="a table with a recording's file, a tab and its words on each line")
    parser.add_argument("--digits", type=Path, help="a folder of recordings, each named first by the digit in it")
    parser.add_argument("--only", nargs="+", choices=["speed", "errors", "memory", "beside"])
    options = parser.parse_args()
    wanted = options.only or ["speed", "errors", "memory", "beside"]
    speech = read_speech(options.speech)
    digits = [(DIGITS[int(path.name[0])], read(path)) for path in options.digits.glob("*")] if options.digits else []
    with (
        tempfile.TemporaryDirectory() as folder,
        faster_whisper(options.model, Path(folder)) as peer,
        omni.Pipeline(options.model, runtime="local", overrides={"listener.threads": THREADS}) as pipeline,
    ):
        if "speed" in wanted:
            speed(pipeline, peer, speech)
        if "errors" in wanted:
            word_errors(pipeline, peer, speech, digits)
        if "memory" in wanted:
            memory(pipeline, speech, Path(folder))
    if "beside" in wanted:
        beside(speech)


if __name__ == "__main__":
    main()
