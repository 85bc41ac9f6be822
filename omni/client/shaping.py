"""`stream_step` and cumulative output. They are applied as events are read, so unread ones stay small."""

from dataclasses import replace

import numpy as np

from omni.types.events import AudioDelta, Done, Event, TextDelta, ToolCall, merge_text


class Shaper:
    def __init__(self, step: int = 1, cumulative: bool = False) -> None:
        self._step = step
        self._cumulative = cumulative
        self._held: dict[int, list[TextDelta]] = {}  # by choice
        self._so_far: dict[int, TextDelta] = {}
        self._sound = np.zeros(0, np.float32)
        self._count = 0
        self._has_tokens = False

    def push(self, event: Event) -> list[Event]:
        if isinstance(event, TextDelta):
            held = self._held.setdefault(event.choice, [])
            held.append(event)
            # A plain stage's text has no tokens, so its events are counted. A filter's text comes beside the tokens.
            self._has_tokens |= bool(event.tokens)
            count = sum(len(delta.tokens) for delta in held) if self._has_tokens else len(held)
            full = self._step == 1 or count >= self._step
            return [self._text(event.choice)] if full else []
        if isinstance(event, AudioDelta) and self._cumulative:
            event = self._all_sound(event)
        return [*(self.flush() if isinstance(event, Done | ToolCall) else ()), self._numbered(event)]

    def flush(self) -> list[Event]:
        return [self._text(choice) for choice in list(self._held)]

    def _text(self, choice: int) -> Event:
        before = [self._so_far[choice]] if self._cumulative and choice in self._so_far else []
        self._so_far[choice] = merge_text(before + self._held.pop(choice))
        return self._numbered(self._so_far[choice])

    def _all_sound(self, delta: AudioDelta) -> AudioDelta:
        """Events share one buffer, read-only, in which a written sample never changes."""
        stop = delta.offset + len(delta.samples)
        if stop > len(self._sound):
            self._sound = np.concatenate([self._sound, np.empty(stop, np.float32)])
        self._sound[delta.offset : stop] = delta.samples
        samples = self._sound[:stop]
        samples.flags.writeable = False
        return replace(delta, samples=samples, offset=0)

    def _numbered(self, event: Event) -> Event:
        self._count += 1
        return event if event.index == self._count - 1 else replace(event, index=self._count - 1)
