"""Which voice a request means: one of the model's, a clip in the config, an uploaded one, or a clip that it brings."""

import functools
import os
from pathlib import Path

import numpy as np

from omni.config import Config, VoiceClip
from omni.errors import InvalidRequest, quote
from omni.graph.graph import Graph
from omni.graph.voice_folder import RATE, VoiceFolder
from omni.types.caller import current_caller
from omni.types.payload import Payload
from omni.types.request import Request

# A pipeline clones voices if a stage takes this: {"audio": a clip, "text": its words or None} or {"embedding": ...}.
REFERENCE = "voice_reference"
# If a stage takes this too, a clip with no words goes there to get them, and the reference has "transcribed": True.
REFERENCE_CLIP = "voice_reference_clip"
_SHOWN = 32  # names in an error
_STOCK_VOICES = frozenset(
    ["default", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage",
     "shimmer", "verse"]
)  # fmt: skip


def uploads(graph: Graph, config: Config) -> VoiceFolder | None:
    folder = config.server.voices_folder
    return VoiceFolder(folder, current_caller.get().name) if folder and REFERENCE in graph.inputs else None


def resolve_voice(asked: str | None, graph: Graph, config: Config) -> str | None:
    """The graph's name for a voice, or the name of one to clone. Names are matched in any case."""
    clips = [name for name, voice in config.voices.items() if isinstance(voice, VoiceClip)]
    own = {name.lower(): name for name in [*graph.voices, *clips]}
    folder = uploads(graph, config)
    aliases = {name.lower(): voice for name, voice in config.voices.items() if isinstance(voice, str)}

    def find(name: str) -> str | None:
        name = aliases.get(name.lower(), name)
        return own.get(name.lower()) or (name if folder and name in folder else None)

    if asked is None or (asked.lower() in _STOCK_VOICES and asked.lower() not in aliases and not find(asked)):
        asked = config.voice or next(iter(own.values()), None)
        if asked and folder and not find(asked):  # it is yet to be uploaded, which only a spoken reply must mind
            return None
    if asked is None:
        return None
    if (voice := find(asked)) is None:
        names = [*graph.voices, *config.voices][:_SHOWN]
        choices = ", ".join([*names, "those uploaded"] if folder else names) or "none"
        raise InvalidRequest(f"unknown voice {quote(asked)}; the voices are: {choices}", "voice", "unknown_voice")
    return voice


def check_cloning(request: Request, graph: Graph, config: Config) -> None:
    given = [name for name in ("ref_audio", "speaker_embedding") if getattr(request, name) is not None]
    if given and REFERENCE not in graph.inputs:
        problem = f"{config.served_name} does not clone voices, so leave out {given[0]}{graph.hint(REFERENCE)}"
        raise InvalidRequest(problem, given[0], "unsupported_parameter")
    if len(given) > 1:
        raise InvalidRequest("give ref_audio or speaker_embedding, not both", "speaker_embedding")
    if request.ref_text and given != ["ref_audio"]:
        raise InvalidRequest("ref_text is the words of ref_audio; send that too, or leave it out", "ref_text")


def reference_inputs(request: Request, name: str | None, graph: Graph, config: Config) -> Payload:
    """For a request that is to be spoken by a pipeline that clones. `name` is its resolved voice."""
    alone = request.x_vector_only_mode
    if request.speaker_embedding is not None:
        reference: Payload = {"embedding": np.array(request.speaker_embedding, np.float32)}
    elif request.ref_audio is not None:
        reference = {"audio": request.ref_audio, "text": request.ref_text}
    elif name is None:
        lack = f", and its default {quote(config.voice)} is not uploaded" if config.voice else ""
        problem = f"{config.served_name} speaks only in a cloned voice{lack}; send ref_audio, or name a voice"
        raise InvalidRequest(f"{problem} that was uploaded or that the config's `voices` gives a clip for", "voice")
    elif isinstance(clip := config.voices.get(name), VoiceClip):
        reference = {"audio": read_clip(clip), "text": clip.ref_text}
        alone = alone or clip.x_vector_only_mode
    else:
        reference = VoiceFolder(str(config.server.voices_folder), current_caller.get().name).read(name)
    reference["text"] = None if alone else (reference.get("text") or "").strip() or None
    if alone or reference["text"] or "audio" not in reference or REFERENCE_CLIP not in graph.inputs:
        return {REFERENCE: reference}
    return {REFERENCE: reference | {"transcribed": True}, REFERENCE_CLIP: {"audio": reference["audio"]}}


def read_clip(clip: VoiceClip) -> Payload:
    try:
        return _decoded(clip.ref_audio, os.stat(clip.ref_audio).st_mtime_ns)
    except OSError as error:
        raise InvalidRequest(f"cannot read the voice {clip.ref_audio}: {error.strerror}", "voice") from None


@functools.lru_cache(64)
def _decoded(path: str, mtime_ns: int) -> Payload:
    from omni.media.voice import MAX_MB, decode_voice

    with Path(path).open("rb") as file:
        return {"samples": decode_voice(file.read((MAX_MB << 20) + 1), RATE, path), "sample_rate": RATE}
