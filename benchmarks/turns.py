"""Both kinds of turn detection on `lite`, through the realtime socket: python -m benchmarks.turns [--timing]

The utterances were written and labelled by a model, and are spoken by the pipeline's own voices. The report counts in
the audio's time, so it does not depend on the machine. `--timing` measures the early start, by the clock.
"""

import argparse
import threading
import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import numpy as np

import omni
from omni.media.encode import pcm16
from tests.deployments.servers import Call, b64, picked, realtime, served, sound_of
from tests.deployments.sounds import cough, pcm, silence

RATE = 24_000
PER_MS = 48  # samples a second, and bytes a millisecond
PIECE_MS = 20
HESITATION_MS = 800
KINDS = ("server_vad", "semantic_vad")
STARTED = "input_audio_buffer.speech_started"
STOPPED = "input_audio_buffer.speech_stopped"

WHOLE = (
    "How tall is Mount Everest?", "Who painted the Mona Lisa?", "What should I cook tonight?",
    "Where is the nearest train station?", "Can you help me with my homework?", "How do bees make honey?",
    "Is it going to rain tomorrow?", "What are you thinking about?", "Write a short poem about the sea.",
    "Give me three names for a cat.", "Translate good morning into Spanish.", "Remind me to call my sister.",
    "Play some quiet music.", "I would like a table for two.", "My laptop will not turn on.",
    "I just got back from Italy.", "That was very helpful.", "Good evening.", "Yes, please.", "No, thank you.",
    "The blue one.", "I am planning a trip. Where should I go?",
)  # fmt: skip
HESITANT = (
    "I would like to book, um,|a room for Friday.", "Could you tell me the,|name of the longest river?",
    "I am looking for a,|present for my father.", "What is the difference between,|a frog and a toad?",
    "I missed the bus because,|my alarm did not ring.", "Add milk, eggs and,|butter to my list.",
    "Send a message to,|my brother.", "How long does it take to,|boil an egg?", "My favourite colour is,|green.",
    "If I leave at noon,|when will I arrive?", "Do you know whether,|the shop is open?",
    "I liked the book, but,|the film was dull.", "Tell me about,|the Roman empire.", "We need to buy some,|more paper.",
    "Last week I visited,|my old school.", "What is the best,|way to learn French?", "Can you recommend,|a good film?",
    "So, uh,|what happens next?", "I want to fly to Boston,|on Monday morning.", "Call the office,|and ask for Anna.",
)  # fmt: skip
LISTENING = ("Mhm.", "Mm-hmm.", "Uh-huh.", "Yeah.", "Okay.", "Right.", "I see.", "Oh, wow.", "Yeah, yeah.", "Got it.")
OBJECTING = (
    "No, stop.", "Stop.", "Wait.", "Hold on a second.", "That is not what I asked.", "Speak more slowly.",
    "Yeah, but what about the price?", "Okay, now tell me about Spain.", "What?", "Sorry, could you repeat that?",
)  # fmt: skip


def say(pipeline: omni.Pipeline, text: str, number: int = 0) -> bytes:
    """With no silence at either end, except at a `|`."""
    voice = pipeline.graph.voices[number % len(pipeline.graph.voices)]
    parts = (pipeline.generate(inputs={"text": part}, voice=voice, seed=number).audio for part in text.split("|"))
    return silence(HESITATION_MS).join(map(pcm, parts))


def noises() -> Iterator[tuple[str, bytes]]:
    for seed, ms in enumerate((250, 500)):
        yield f"{ms} ms of hiss", pcm16(np.random.default_rng(seed).normal(0, 0.2, ms * RATE // 1000).astype("f"))
    for number, shape in enumerate(
        [(250, 100, 0), (250, 120, 1), (400, 100, 0), (400, 100, 1), (400, 120, 0), (400, 170, 1)]
    ):
        yield f"cough {number}", (cough(*shape) + silence(60)) * (1 + number % 3)


def detecting(kind: str, **options: Any) -> dict[str, Any]:
    return {"input": {"turn_detection": {"type": kind, **options}}}


def settled(call: Call) -> list[dict[str, Any]]:
    """The events up to the end of all that has been sent."""
    call.send("session.update", session={})
    return list(call.until("session.updated"))


def turn_ends(url: str, kind: str, eagerness: str, speech: bytes) -> list[int]:
    """In milliseconds after the end of the speech."""
    options = {"eagerness": eagerness} if kind == "semantic_vad" else {}
    with realtime(url, audio=detecting(kind, create_response=False, **options), early_start=False) as call:
        call.hear(silence(500) + speech + silence(8500), 48_000)
        return [end - 500 - len(speech) // PER_MS for end in picked(settled(call), STOPPED, "audio_end_ms")]


def interruptions(url: str, kind: str, sounds: Sequence[bytes]) -> Iterator[int | None]:
    """The milliseconds into each sound at which it would stop a reply. The reply is left playing, for the next."""
    audio = detecting(kind, create_response=False, interrupt_response=False) | {"output": {"speed": 0.25}}
    with realtime(url, audio=audio, max_output_tokens=30, sampling={"thinker": {"min_tokens": 30}}) as call:
        playing_until = 0.0
        for sound in sounds:
            while playing_until < (now := time.monotonic()) + 15:
                call.say("Tell me about the moon.")
                playing_until = max(playing_until, now) + len(sound_of(call.respond())) / PER_MS / 1000
            call.hear(silence(500))
            sound = sound + silence(1000)
            found = None
            for at in range(0, len(sound), 32 * PER_MS):
                call.hear(sound[at : at + 32 * PER_MS])
                if picked(settled(call), STARTED, "item_id"):
                    found = at // PER_MS + 32
                    break
            call.send("input_audio_buffer.clear")
            yield found


def spread(values: Sequence[float]) -> str:
    return f"median {median(values):.0f} ms, mean {np.mean(values):.0f}, most {max(values):.0f}" if values else "none"


def count(what: str, names: Sequence[str], among: int) -> None:
    print(f"  {what}: {len(names)} of {among}", *(names if len(names) <= 8 else ()), sep="\n      ", flush=True)


def report(pipeline: omni.Pipeline, url: str, eagerness: str) -> None:
    whole, hesitant, listening, objecting = (
        {text: say(pipeline, text, number) for number, text in enumerate(texts)}
        for texts in (WHOLE, HESITANT, LISTENING, OBJECTING)
    )
    harmless = listening | dict(noises())
    for kind in KINDS:
        print(kind)
        ends = {text: turn_ends(url, kind, eagerness, speech) for text, speech in (whole | hesitant).items()}
        for name, texts in (("whole", whole), ("hesitant", hesitant)):
            count(f"wrong cuts, {name}", [text for text in texts if len(ends[text]) > 1], len(texts))
        count("turns missed", [text for text in ends if not ends[text] or ends[text][-1] < 0], len(ends))
        print("  delay, from the last word to the turn's end:", spread([each[-1] for each in ends.values() if each]))
        sounds = harmless | objecting
        stops = dict(zip(sounds, interruptions(url, kind, list(sounds.values())), strict=True))
        for name, group in (("listening", set(listening)), ("noise", harmless.keys() - listening.keys())):
            count(f"wrong interruptions, {name}", sorted(text for text in group if stops[text]), len(group))
        count("interruptions missed", [text for text in objecting if not stops[text]], len(objecting))
        print("  delay, from the first word to the interruption:", spread([ms for t in objecting if (ms := stops[t])]))


def first_audio(url: str, audio_settings: dict[str, Any], early: bool, speech: bytes) -> float:
    """Milliseconds from sending the silence that closes the turn. The speech's last half second is sent live."""
    head = len(speech) // PER_MS // PIECE_MS - 500 // PIECE_MS
    over = threading.Event()
    sent = dict[int, float]()
    audio = speech + silence(5000)
    size = PIECE_MS * PER_MS
    with realtime(url, audio=audio_settings, early_start=early, max_output_tokens=24, seed=0) as call:
        call.hear(audio[: head * size], 1 << 20)
        settled(call)

        def microphone() -> None:
            began = time.monotonic()
            for number in range(head, len(audio) // size):
                if over.wait(began + (number + 1 - head) * PIECE_MS / 1000 - time.monotonic()):
                    return
                sent[number] = time.monotonic()
                call.send("input_audio_buffer.append", audio=b64(audio[number * size :][:size]))

        (thread := threading.Thread(target=microphone)).start()
        events = call.until("response.output_audio.delta")
        heard = time.monotonic()
        over.set()
        thread.join()
        call.until("response.done")
    return 1000 * (heard - sent[(picked(events, STOPPED, "audio_end_ms")[-1] - 1) // PIECE_MS])


def timing(pipeline: omni.Pipeline, url: str) -> None:
    questions = [say(pipeline, text, number) for number, text in enumerate(WHOLE[:12])]
    kinds = {kind: detecting(kind) for kind in KINDS} | {"low eagerness": detecting(KINDS[1], eagerness="low")}
    first_audio(url, kinds[KINDS[1]], True, questions[0])  # warms every stage
    for kind, settings in kinds.items():
        times: dict[bool, list[float]] = {False: [], True: []}
        for number, speech in enumerate(questions):
            for early in (True, False) if number % 2 else (False, True):  # the second may find the prompt cached
                times[early].append(first_audio(url, settings, early, speech))
        print(f"{kind}: {median(times[True]) / median(times[False]):.2f}x")
        print(f"  with the early start: {spread(times[True])}\n  without: {spread(times[False])}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timing", action="store_true", help="time the early start, in place of the report")
    parser.add_argument("--eagerness", choices=["low", "medium", "high"], default="medium")
    arguments = parser.parse_args()
    with omni.Pipeline("lite", runtime="local") as lite, served(lite) as address:
        timing(lite, address) if arguments.timing else report(lite, address, arguments.eagerness)
