"""A conversation in the terminal."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from omni.client.stream import Stream
from omni.errors import ConfigError, InvalidRequest, OmniError, printable
from omni.media.devices import Speaker, check_device
from omni.types.events import AudioDelta, Done, ReasoningDelta, TextDelta
from omni.types.request import MAX_MESSAGES

Message = dict[str, Any]


def chat(stream: Callable[..., Stream], speaks: bool, fields: Mapping[str, Any]) -> list[Message]:
    speaks = speaks and can_play()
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
    with contextlib.closing(Speaker()) as speaker:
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
        if warning := speaker.finish():
            _note(f"warning: {warning}")


def _show(stream: Stream, shown: list[str], speaker: Speaker) -> None:
    with stream as events:
        for event in events:
            if isinstance(event, TextDelta) and not event.choice:
                shown.append(event.text)
                print(printable(event.text), end="", flush=True)
            elif isinstance(event, ReasoningDelta):
                print(printable(event.text), end="", file=sys.stderr, flush=True)
            elif isinstance(event, AudioDelta):
                speaker.play(event.samples, event.sample_rate)
            elif isinstance(event, Done):
                print(flush=True)
                for warning in event.warnings:
                    _note(f"warning: {warning}")


def can_play() -> bool:
    """If not, it tells the user what is missing."""
    try:
        check_device("output")
    except ConfigError as advice:
        _note(f"Replies are not spoken; to hear them, {advice}.")
        return False
    return True


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)
