"""Brings a stage's inputs into one form, however the request or an earlier stage gave them."""

from typing import Any

from omni.errors import quote
from omni.graph.protocol import Stage, StageSpec, Task
from omni.types.payload import Payload
from omni.types.request import with_parts
from omni.types.values import CLIP_RATE, Audio


def takes_whole_input(spec: StageSpec, stage: Stage) -> bool:
    """Messages wait for their transcripts, and clips are decoded where `prepare` runs."""
    prepares = type(stage).prepare is not Stage.prepare
    return prepares or "clips" in spec.inputs or {"messages", "transcripts"} <= spec.inputs.keys()


def checked(spec: StageSpec, payload: Payload) -> Payload:
    """One chunk, as it arrives."""
    values = {port: spec.inputs[port].checked(port, value) for port, value in payload.items()}
    if isinstance(values.get("messages"), list):
        values["messages"] = with_parts(values["messages"])
    if isinstance(values.get("transcripts"), list) and not all(isinstance(text, str) for text in values["transcripts"]):
        raise TypeError(f"its input 'transcripts' must be a list of strings, not {quote(values['transcripts'])}")
    return values


def decode_clips(task: Task, sources: list[Any], max_seconds: float) -> list[Audio]:
    """`max_seconds` is for all of them together."""
    from omni.media import decode_audio, while_wanted  # a stage that takes no sound does without FFmpeg

    clips = []
    for number, source in enumerate(while_wanted(sources), 1):
        samples = decode_audio(source, CLIP_RATE, max_seconds, f"audio part {number}", warn=task.warn)
        clips.append(Audio(samples, CLIP_RATE))
        max_seconds -= clips[-1].duration
    return clips
