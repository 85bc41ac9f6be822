"""A conversation in the terminal."""

import contextlib
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, cast

from omni.client.stream import Stream
from omni.errors import InvalidRequest, OmniError, printable
from omni.media.encode import pcm16
from omni.types.events import AudioDelta, Done, ReasoningDelta, TextDelta
from omni.types.request import MAX_MESSAGES

# Each reads mono PCM16 from its standard input.
PLAYERS = [
    "pacat --format=s16le --channels=1 --rate={}",
    "aplay -q -t raw -f S16_LE -c 1 -r {}",
    "play -q -t raw -e signed -b 16 -c 1 -r {} -",
    "ffplay -nodisp -autoexit -loglevel quiet -f s16le -ar {} -i -",
]
_SLACK_SECONDS = 5  # that a player may take beyond the length of its sound

Message = dict[str, Any]


def chat(stream: Callable[..., Stream], speaks: bool, fields: Mapping[str, Any]) -> list[Message]:
    player = next((command for command in PLAYERS if shutil.which(command.split()[0])), None) if speaks else None
    if speaks and not player:
        _note("Replies are not spoken, since none of pacat, aplay, play and ffplay is installed.")
    _note("Ctrl-C stops a reply. /new forgets the conversation, and /exit or Ctrl-D ends it.")
    fields = {"modalities": ["text", "audio"] if player else ["text"], **fields}
    history = list[Message]()
    opening = list(fields.pop("messages", ()))
    while True:
        try:
            if (line := input("> ").strip()) == "/exit":
                return opening + history
            if line == "/new":
                history.clear()
            elif line:
                _answer(lambda turns: stream(messages=opening + turns, **fields), history, line, player)
        except EOFError:
            return opening + history
        except KeyboardInterrupt:
            print(flush=True)
        except OmniError as error:
            _note(f"error: {error}")


def _answer(ask: Callable[[list[Message]], Stream], history: list[Message], line: str, player: str | None) -> None:
    """A reply that is stopped stays in the history as far as it was shown. A message that gets none does not."""
    kept = history[-MAX_MESSAGES // 2 :]
    question = {"role": "user", "content": line}
    said = list[str]()
    with contextlib.closing(_Speaker(player)) as speaker:
        try:
            while True:
                try:
                    _show(ask([*kept, question]), said, speaker)
                    break
                except InvalidRequest as error:
                    if error.code != "context_length_exceeded" or said or not kept:
                        raise
                    kept = kept[2 * max(1, len(kept) // 8) :]
        finally:
            if any(said):
                history[:] = [*kept, question, {"role": "assistant", "content": "".join(said)}]
        speaker.finish()


def _show(stream: Stream, said: list[str], speaker: "_Speaker") -> None:
    with stream as events:
        for event in events:
            if isinstance(event, TextDelta) and not event.choice:
                said.append(event.text)
                print(printable(event.text), end="", flush=True)
            elif isinstance(event, ReasoningDelta):
                print(printable(event.text), end="", file=sys.stderr, flush=True)
            elif isinstance(event, AudioDelta):
                speaker.play(event)
            elif isinstance(event, Done):
                print(flush=True)
                for warning in event.warnings:
                    _note(f"warning: {warning}")


class _Speaker:
    """One reply's player. A thread feeds it, since a full pipe must not hold up the text."""

    def __init__(self, command: str | None) -> None:
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._feeder = ThreadPoolExecutor(1)
        self._seconds = 0.0

    def play(self, delta: AudioDelta) -> None:
        if self._command and not self._process:
            command = self._command.format(delta.sample_rate).split()
            quiet = subprocess.DEVNULL
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)
        if self._process:
            self._seconds += len(delta.samples) / delta.sample_rate
            self._feeder.submit(self._write, cast(IO[bytes], self._process.stdin), pcm16(delta.samples))

    @staticmethod
    def _write(pipe: IO[bytes], pcm: bytes) -> None:
        pipe.write(pcm)
        pipe.flush()

    def finish(self) -> None:
        if self._process:
            self._feeder.submit(cast(IO[bytes], self._process.stdin).close)
            with contextlib.suppress(subprocess.TimeoutExpired):
                if self._process.wait(self._seconds + _SLACK_SECONDS):
                    _note(f"warning: {str(self._command).split()[0]} could not play the reply")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._feeder.shutdown(cancel_futures=True)
        if self._process:
            with contextlib.suppress(OSError):
                cast(IO[bytes], self._process.stdin).close()


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
