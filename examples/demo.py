"""Ask a question aloud, and hear the answer."""

import contextlib
import shutil
import subprocess

import omni

QUESTION = "What is the capital of France?"


def play(path: str) -> None:
    if player := next(filter(shutil.which, ["afplay", "paplay", "aplay"]), None):
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run([player, path], stderr=subprocess.DEVNULL, timeout=60)


def main() -> None:
    print("Starting the listener, thinker, talker and codec ...")
    with omni.Pipeline("lite") as pipe:
        # Text given as an input enters at the talker, which saves us a microphone.
        question = pipe.generate(inputs={"text": QUESTION}, voice="john", seed=1).audio
        reply = pipe.generate(messages=[{"role": "user", "content": [{"type": "audio", "audio": question}]}])
    question.save("question.wav")
    reply.audio.save("reply.wav")
    print(f"Heard:  {reply.transcript}\nAnswer: {reply.text}")
    print(f"Wrote question.wav and reply.wav; the first audio came after {reply.timings.first_audio:.2f} s.")
    play("question.wav")
    play("reply.wav")


if __name__ == "__main__":
    try:
        main()
    except omni.OmniError as error:
        raise SystemExit(f"error: {error}") from None
