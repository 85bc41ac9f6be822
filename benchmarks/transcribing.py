"""How well the listener hears: python -m benchmarks.transcribing {gate,times} [--help]"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np

import omni
from omni.media.decode import decode_audio
from stages.cascade import LITE
from tests.stages.whisper import sounds
from tests.stages.whisper.sounds import RATE, joined, say, transformers_words
from tests.support import spoken, word_error_rate

SENTENCES = (
    "The old lighthouse keeper climbed the stairs every evening.",
    "Please bring bread and coffee when you come back from the market.",
    "One winter night a storm broke the window, and the light went out.",
    "My sister would like to know when the next train leaves.",
)
SHORT = ("Yes.", "No.", "No, stop.", "Okay.", "Yeah.", "Wait.")
VOICES = ("ljspeech", "john")


def hear(pipeline: omni.Pipeline, samples: np.ndarray, timestamps: bool = False) -> omni.Reply:
    return pipeline.generate(spoken(joined(samples)), modalities=["transcript"], timestamps=timestamps)


def pieces(paths: Iterable[Path], most: int = 2) -> list[np.ndarray]:
    """The first windows of each file."""
    whole = (decode_audio(path.read_bytes(), RATE, 3600, str(path)) for path in paths)
    return [each[at : at + 30 * RATE] for each in whole for at in range(0, len(each), 30 * RATE)[:most]]


def gate(pipeline: omni.Pipeline, options: argparse.Namespace) -> None:
    """Both errors: sounds that get words, and speech that gets none."""
    makers = sounds.music, sounds.whale, sounds.barking
    others = {make.__name__: [make(n, seed) for seed, n in enumerate((3, 8, 15, 30))] for make in makers}
    for kind, clips in (others | {"your sounds": pieces(options.sounds)}).items():
        if replies := [hear(pipeline, clip) for clip in clips]:
            worded = [reply.transcript for reply in replies if reply.transcript]
            slowest = max(reply.timings.total for reply in replies)
            print(f"{kind}: words in {len(worded)} of {len(clips)}; slowest {slowest:.1f} s", *worded, sep="\n  ")
    plain = [(text, say(text, VOICES[number % 2])) for number, text in enumerate(SENTENCES)]
    speech = {
        "at -60 dB": [(text, clip / 1000) for text, clip in plain],
        "distant": [(text, sounds.distant(clip)) for text, clip in plain],
        "5 dB over music": [(text, sounds.under(clip, sounds.music(6), 5)) for text, clip in plain],
        "after music": [(text, np.concatenate([sounds.music(6, len(text)), clip])) for text, clip in plain],
        "sung": [(text, sounds.sung(text)) for text in SENTENCES],
        "short": [(text, say(text, voice)) for text in SHORT for voice in VOICES],
        "your speech": [("", clip) for clip in pieces(options.speech, 1)],
    }
    for kind, cases in speech.items():
        if heard := [hear(pipeline, clip).transcript for _, clip in cases]:
            said = " ".join(text for text, _ in cases).strip()
            rate = f"; word error rate {word_error_rate(said, ' '.join(heard)):.0%}" if said else ""
            print(f"{kind}: no words in {heard.count('')} of {len(cases)}{rate}")
    reply = hear(pipeline, np.concatenate([clip for _, clip in plain] * 3)[: 30 * RATE])
    print(f"30 s of speech: {reply.timings.total:.1f} s")


def times(pipeline: omni.Pipeline, options: argparse.Namespace) -> None:
    """Word starts against transformers'. It gives a pause to the word after it, so those words are counted apart."""
    clips = [np.concatenate([say(text, voice) for text in SENTENCES]) for voice in VOICES]
    clips += [say(text, voice) for text in SENTENCES for voice in VOICES] + pieces(options.speech, 1)
    gaps: dict[bool, list[float]] = {False: [], True: []}
    for clip in clips:
        ours = hear(pipeline, clip, True).transcripts[0].words
        theirs = transformers_words(clip)
        if [word.text for word in ours] != [text for text, _ in theirs]:
            print("left out, since the words differ:", " ".join(word.text for word in ours))
            continue
        for word, end, (_, start) in zip(ours, [0, *(word.end for word in ours)], theirs, strict=False):
            gaps[word.start - end >= 0.2].append(abs(word.start - start))
    for kind, each in [("within speech", gaps[False]), ("after a pause", gaps[True])]:
        print(f"{kind}: {sum(gap < 0.201 for gap in each)} of {len(each)} words start within 0.2 s of transformers'")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"gate": gate, "times": times}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--sounds", type=Path, nargs="+", default=[], help="recordings with no words")
    parser.add_argument("--speech", type=Path, nargs="+", default=[], help="recordings with words")
    arguments = parser.parse_args()
    with omni.Pipeline(LITE.listener, runtime="local") as pipeline:
        parts[arguments.part](pipeline, arguments)
