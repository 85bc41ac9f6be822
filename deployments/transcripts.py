"""Following a transcription, and writing its result as subtitles or as OpenAI's verbose JSON."""

import html
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import omni

LINE = 42  # characters, the usual limit for subtitles
_SRT_MARKUP = re.compile(r"<(?=[a-zA-Z/])|\{(?=\\)|--(?=>)")


def follow(client: omni.Client, request: omni.Request, **fields: Any) -> omni.Stream:
    """Its events, with a listener's `passages` if it has those."""
    if request.modalities == ["transcript"] and "passages" in client.signature().offered:
        fields["modalities"] = ["transcript", "passages"]
    return client.stream(request, live=False, **fields)


def srt(segments: Sequence[omni.Segment]) -> str:
    """SubRip has no escapes, so an invisible word joiner breaks up what a player would take for markup."""
    cues = (_cue(segment, ",", _SRT_MARKUP.sub("\\g<0>\u2060", _wrapped(segment))) for segment in segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def vtt(segments: Sequence[omni.Segment]) -> str:
    cues = (_cue(segment, ".", html.escape(_wrapped(segment), quote=False)) for segment in segments)
    return "WEBVTT\n\n" + "".join(cues)


def verbose(transcript: omni.Transcript, translated: bool, with_words: bool) -> dict[str, Any]:
    """As in OpenAI's, a segment's text starts with the space that parts it from the one before."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    language = "en" if translated else transcript.language or ""
    plain = ("start", "end", "tokens", "avg_logprob", "compression_ratio", "no_speech_prob", "language")
    segments = [
        {"id": number, "seek": 0, "text": f" {segment.text}", "temperature": 0.0}
        | {name: getattr(segment, name) for name in plain}
        for number, segment in enumerate(transcript.segments)
    ]
    words = [
        {"word": word.text, "start": word.start, "end": word.end, "probability": word.probability}
        for word in transcript.words
    ]
    return {
        "task": "translate" if translated else "transcribe",
        "language": LANGUAGES.get(language, language),
        "duration": transcript.duration,
        "text": transcript.text,
        "segments": segments,
    } | ({"words": words} if with_words else {})


def _wrapped(segment: omni.Segment) -> str:
    """In the fewest lines that fit, and those as even as can be."""
    text = " ".join(segment.text.split())  # an empty line would end the cue
    fewest = len(textwrap.wrap(text, LINE, break_on_hyphens=False))
    longest = max(map(len, text.split(" ")))
    narrowest = longest if 0 < longest <= LINE else 1  # a word is cut only if no line holds it
    ways = (textwrap.wrap(text, width, break_on_hyphens=False) for width in range(narrowest, LINE + 1))
    return "\n".join(next(lines for lines in ways if len(lines) <= fewest))


def _cue(segment: omni.Segment, point: str, text: str) -> str:
    def clock(seconds: float) -> str:
        ms = round(seconds * 1000)
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n"
