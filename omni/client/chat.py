"""A conversation in the terminal."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from omni.client.stream import Stream
from omni.errors import InvalidRequest, OmniError, printable
from omni.types.events import AudioDelta, Done, ReasoningDelta, TextDelta
from omni.types.request import MAX_MESSAGES

_BLOCK_SAMPLES = 2048  # written to the sound device at a time, so that Ctrl-C waits for no more

Message = dict[str, Any]


def chat(stream: Callable[..., Stream], speaks: bool, fields: Mapping[str, Any]) -> list[Message]:
    speaks = speaks and _can_play()
    _note("Ctrl-C stops a reply. /new forgets the conversation, and /exit or Ctrl-D ends it.")
    fields = {"modalities": ["text", "audio"] if speaks else ["text"], **fields}
    history = list[Message]()
    opening = list(fields.pop("messages", ()))
    while True:
        try:
            if (line := input("> ").strip()) == "/exit":
                return opening + history
            if line == "/new":
                history.clear()
            elif line:
                _answer(lambda turns: stream(messages=opening + turns, **fields), history, line)
        except EOFError:
            return opening + history
        except KeyboardInterrupt:
            print(flush=True)
        except OmniError as error:
            _note(f"error: {error}")


def _answer(ask: Callable[[list[Message]], Stream], history: list[Message], line: str) -> None:
    """A reply that is stopped stays in the history as far as it was shown. A message that gets none does not."""
    kept = history[-MAX_MESSAGES // 2 :]
    question = {"role": "user", "content": line}
    shown = list[str]()
    with contextlib.closing(_Speaker()) as speaker:
        try:
            while True:
                try:
                    _show(ask([*kept, question]), shown, speaker)
                    break
                except InvalidRequest as error:
                    if error.code != "context_length_exceeded" or shown or not kept:
                        raise
                    kept = kept[2 * max(1, len(kept) // 8) :]
        finally:
            if any(shown):
                history[:] = [*kept, question, {"role": "assistant", "content": "".join(shown)}]
        speaker.finish()


def _show(stream: Stream, shown: list[str], speaker: "_Speaker") -> None:
    with stream as events:
        for event in events:
            if isinstance(event, TextDelta) and not event.choice:
                shown.append(event.text)
                print(printable(event.text), end="", flush=True)
            elif isinstance(event, ReasoningDelta):
                print(printable(event.text), end="", file=sys.stderr, flush=True)
            elif isinstance(event, AudioDelta):
                speaker.play(event)
            elif isinstance(event, Done):
                print(flush=True)
                for warning in event.warnings:
                    _note(f"warning: {warning}")


def _can_play() -> bool:
    """If not, it tells the user what is missing."""
    try:
        import sounddevice
    except ImportError:
        advice = "install ray-omni with the extra [audio]"
    except OSError:
        advice = "install the PortAudio library, such as Debian's libportaudio2"
    else:
        if any(device["max_output_channels"] for device in sounddevice.query_devices()):
            return True
        advice = "connect a sound device, or save a reply with `omni run`"
    _note(f"Replies are not spoken; to hear them, {advice}.")
    return False


class _Speaker:
    """Plays one reply. A thread writes to the device, since its full buffer must not hold up the text."""

    def __init__(self) -> None:
        self._output: Any = None
        self._error: Exception | None = None
        self._writer = ThreadPoolExecutor(1)

    def play(self, delta: AudioDelta) -> None:
        for start in range(0, len(delta.samples), _BLOCK_SAMPLES):
            self._writer.submit(self._write, delta.samples[start : start + _BLOCK_SAMPLES].tobytes(), delta.sample_rate)

    def _write(self, block: bytes, rate: int) -> None:
        import sounddevice

        if self._error:
            return
        try:
            if self._output is None:
                self._output = sounddevice.RawOutputStream(rate, channels=1, dtype="float32")
                self._output.start()
            self._output.write(block)
        except sounddevice.PortAudioError as error:
            self._error = error

    def finish(self) -> None:
        """Waits until all has been played."""
        self._writer.submit(lambda: None).result()  # Ctrl-C interrupts this safely, unlike a thread's join
        if self._error:
            _note(f"warning: the reply could not be played ({self._error}); check the default sound device")
        elif self._output:
            self._output.stop()

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        if self._output:
            self._output.close()


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
