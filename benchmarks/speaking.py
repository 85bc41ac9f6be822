"""How written text is spoken: python -m benchmarks.speaking {words,first,growth,book} [--cases FILE ...]

words   what wav2vec2 hears, with and without `normalize`. A file of cases has "written~spoken" lines, as NeMo's have.
first   the time to the first audio, with and without `normalize`
growth  the time to cut and rewrite 5 and 50 pages, with no model
book    the time and peak memory of `omni speak` for 5 and 50 pages, which takes many minutes
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from hashlib import sha256
from pathlib import Path
from statistics import median

import av
import numpy as np
import soxr

import omni
from stages.text.frontend import TextFrontend
from stages.text.normalization.rules import LETTER_A
from stages.text.phrases import Phraser
from tests.stages.text.written import CASES, spoken_form

EARS = "facebook/wav2vec2-base-960h"  # it writes words as they are said, where Whisper would write digits again
PAGE = 2000  # characters
PROSE = (
    "The old keeper climbed the stairs every evening, and watched the ships pass by. One winter night a storm broke "
    "the window. He carried a candle to the top and held it in his hands until morning."
)


def letters(text: str) -> str:
    """Neither spaces nor case can be heard."""
    return re.sub("[^a-z0-9]", "", re.sub(rf"\b{LETTER_A}\b", "a", text.lower()))


def words(files: list[Path]) -> None:
    import torch
    from transformers import Wav2Vec2ForCTC, Wav2Vec2Processor

    lines = [line for file in files for line in file.read_text().splitlines()]
    cases = [line.split("~") for line in lines if line.count("~") == 1] if files else CASES
    processor = Wav2Vec2Processor.from_pretrained(EARS)
    model = Wav2Vec2ForCTC.from_pretrained(EARS)
    heard: dict[bytes, str] = {}

    @cache
    def hear(text: str, normalize: bool) -> str:
        settings = {"talker": {"temperature": 0, "normalize": normalize}}
        audio = lite.generate(inputs={"text": text}, sampling=settings).audio
        if (key := sha256(audio.samples.tobytes()).digest()) not in heard:
            # Without silence around it, the first sound is often missed.
            sound = np.pad(soxr.resample(audio.samples, audio.sample_rate, 16_000), 4000)
            with torch.inference_mode():
                logits = model(**processor(sound, sampling_rate=16_000, return_tensors="pt")).logits
            heard[key] = processor.decode(logits[0].argmax(-1))
        return heard[key]

    def report(name: str, count: int) -> None:
        print(f"{name:58}{count} of {len(cases)}, {count / len(cases):.0%}", flush=True)

    graph = omni.load("lite")
    with omni.Pipeline(omni.Graph([graph["talker"], graph["codec"]], voices=graph.voices), runtime="local") as lite:
        for written, spoken in cases:
            if letters(hear(written, True)) != letters(spoken):
                print(f"{written!r}: got {spoken_form(written)!r}, heard {hear(written, True)!r}, expected {spoken!r}")
        report("the voice is given the expected words", sum(letters(spoken_form(w)) == letters(s) for w, s in cases))
        report("heard as expected", sum(letters(hear(w, True)) == letters(s) for w, s in cases))
        report("  with normalize off", sum(letters(hear(w, False)) == letters(s) for w, s in cases))
        report(
            "  when the voice reads the expected words itself",
            sum(letters(hear(s, False)) == letters(s) for _, s in cases),
        )
        for name, on in [("heard as expected, or as those words are misheard", True), ("  with normalize off", False)]:
            report(name, sum(letters(hear(w, on)) in (letters(s), letters(hear(s, False))) for w, s in cases))


def first() -> None:
    def seconds(request: dict, normalize: bool) -> float:
        start = time.perf_counter()
        with lite.stream(**request, seed=0, sampling={"talker": {"normalize": normalize}}) as events:
            next(event for event in events if isinstance(event, omni.AudioDelta))
            seconds = time.perf_counter() - start
        time.sleep(0.1)  # for the steps that were under way
        return seconds

    requests = {
        "a question": {"messages": [{"role": "user", "content": "Why is the sky blue?"}]},
        "a question about a date": {"messages": [{"role": "user", "content": "When did World War II end?"}]},
        "prose": {"inputs": {"text": PROSE}},
        "text that opens with a price and a time": {"inputs": {"text": "It costs $49.95 until 8:05 pm. " + PROSE}},
    }
    with omni.Pipeline("lite", runtime="local") as lite:
        for name, request in requests.items():
            turns = [{on: seconds(request, on) for on in (turn % 2 == 0, turn % 2 == 1)} for turn in range(22)][2:]
            on, off = (1000 * median(turn[on] for turn in turns) for on in (True, False))
            print(f"{name}: {on:.0f} ms against {off:.0f}, {on / off:.2f}x", flush=True)


def pages(count: int) -> str:
    paragraphs = [f"## Section {n}\n\n{PROSE}\n\n- {CASES[n % len(CASES)][0]}\n\n" for n in range(count * PAGE // 200)]
    return "".join(paragraphs)[: count * PAGE]


def growth() -> None:
    def seconds(text: str, piece: int) -> float:
        phraser = Phraser()
        frontend = TextFrontend("a", {"a": "en"}, True)
        start = time.process_time()
        for at in range(0, len(text), piece):
            phraser.push(text[at : at + piece])
            while phrase := phraser.pop(ended=at + piece >= len(text)):
                frontend.process(phrase)
        return time.process_time() - start

    for name, text, piece in [
        ("a book, given whole", pages(50), 50 * PAGE),
        ("a book, 4 characters at a time", pages(50), 4),
        ("one number with no end", "1," * 25 * PAGE, 50 * PAGE),
        ("marks that never close", "a <!-- $b \\( ~~c [d]( " * 3 * PAGE, 50 * PAGE),
        ("prices with no sentence", "$1.5 " * 10 * PAGE, 50 * PAGE),
    ]:
        small, large = (min(seconds(text[: count * PAGE], piece) for _ in range(2)) for count in (5, 50))
        print(f"{name}, 5 and 50 pages: {small:.2f} and {large:.2f} s, {large / small:.1f}x", flush=True)


def book(counts: list[int]) -> None:
    """On the local runtime, so that one process holds all the memory."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "book.txt")
        sound = Path(folder, "book.mp3")
        for count in counts:
            text.write_text(pages(count))
            command = [sys.executable, "-c", "from deployments.cli import main; main()", "speak", "--runtime", "local"]
            start = time.perf_counter()
            with subprocess.Popen([*command, "--file", text, "-o", sound]) as process:
                _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            if status:
                sys.exit("omni speak failed")
            with av.open(sound) as file:
                minutes = file.duration / av.time_base / 60
            print(
                f"{count} pages: {seconds:.0f} s for {minutes:.0f} min of speech, peak {usage.ru_maxrss / 1024:.0f} MB"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["words", "first", "growth", "book"])
    parser.add_argument("--cases", nargs="+", type=Path, default=[], help="by default, those of the tests")
    parser.add_argument("--pages", nargs="+", type=int, default=[5, 50], help="for book")
    given = parser.parse_args()
    for part in given.parts:
        {"words": lambda: words(given.cases), "first": first, "growth": growth, "book": lambda: book(given.pages)}[
            part
        ]()
