"""Speaking a text and transcribing a recording, as requests to whichever stages a pipeline has for it."""

from collections.abc import Sequence
from typing import Any

from pydantic import StrictBytes

import omni
from deployments.http.bodies import Strict
from deployments.http.models import OPENAI_MODELS, speaks
from omni.control import speaker
from omni.errors import quote
from omni.media.encode import encode
from omni.media.incremental import RATE, decode_raw

MAX_TEXT = 16_384  # characters
_TRANSCRIBER = "You are a speech recognition model."
_TRANSCRIBE = "Transcribe the speech into text. Write only the words that are said."
_TRANSLATE = "Translate the speech into English text. Write only the translation."


class Cloning(Strict):
    """A request's fields for a voice to clone, after `fetch_clip`. omni.Request would read a string as a path."""

    ref_audio: StrictBytes | None = None
    ref_text: str | None = None
    x_vector_only_mode: bool = False
    speaker_embedding: list[float] | None = None


def check_model(pipeline: omni.Pipeline, name: str | None) -> None:
    """For a name that comes once the pipeline has been chosen."""
    served = pipeline.config.served_name
    if name and name != served and not OPENAI_MODELS.fullmatch(name):
        problem = f"the model here is {served!r}, not {quote(name)}; for another, connect with ?model= in the URL"
        raise omni.InvalidRequest(problem, "model", "model_not_found")


def takes(pipeline: omni.Pipeline, role: str, key: str) -> bool:
    stage = pipeline.graph.stages.get(pipeline.graph.roles[role])
    return stage is not None and key in stage.sampling.model_fields


def has_listener(pipeline: omni.Client) -> bool:
    # A call asks this for each frame of a pause, and a signature is built anew each time.
    return "transcript" in (pipeline.graph if isinstance(pipeline, omni.Pipeline) else pipeline.signature()).outputs


def require_input(pipeline: omni.Pipeline, port: str, what: str) -> None:
    if port not in pipeline.graph.inputs:
        problem = f"{pipeline.config.served_name} does not take {what}{pipeline.graph.hint(port)}"
        raise omni.InvalidRequest(problem, code="unsupported_modality")


def output_modalities(pipeline: omni.Pipeline) -> list[str]:
    return [name for name in ("text", "audio") if name in pipeline.graph.outputs]


def tempo(pipeline: omni.Pipeline, speed: float | None) -> float:
    """What is left to the encoder of a speed, which some talkers take themselves."""
    return 1 if speed is None or takes(pipeline, "talker", "speed") else speed


def duplex_call(pipeline: omni.Pipeline, instructions: str | None, **fields: Any) -> omni.Request:
    sampling = fields.pop("sampling", {})
    if instructions and not takes(pipeline, "thinker", "instructions"):
        problem = f"{pipeline.config.served_name} takes no instructions; leave them out, or use PersonaPlex"
        raise omni.InvalidRequest(problem, "instructions", "unsupported_parameter")
    if instructions:
        sampling["instructions"] = instructions
    return omni.Request(open=["audio"], modalities=["text", "audio"], sampling={"thinker": sampling}, **fields)


def speech_request(pipeline: omni.Pipeline, text: str, **fields: Any) -> omni.Request:
    if not speaks(pipeline.graph):
        raise omni.InvalidRequest(f"{pipeline.config.served_name} cannot speak a text", code="unsupported_modality")
    if not text.strip():
        raise omni.InvalidRequest("the text is empty; give something to say", "input")

    async def in_parts(run: omni.Run) -> None:
        run.say(text)  # which is cut up, where a thinker reads it to its talker

    dictated = "text" in pipeline.signature().inputs and "messages" in pipeline.graph.inputs
    controller = in_parts if dictated and len(text) > speaker.PART else None
    return omni.Request(inputs={"text": text}, modalities=["audio"], controller=controller, **fields)


def listener_hints(languages: Sequence[str], prompt: str | None, translate: bool) -> dict[str, dict[str, Any]]:
    """As a request's `sampling`."""
    hints: dict[str, Any] = {"language": languages[0]} if len(languages) == 1 else {"languages": languages}
    hints |= {"prompt": prompt, "translate": translate}
    hints = {key: value for key, value in hints.items() if value}
    return {"listener": hints} if hints else {}


def transcription_request(
    pipeline: omni.Client,
    audio: Any,
    language: str | None,
    prompt: str | None,
    translate: bool = False,
    languages: Sequence[str] = (),
) -> omni.Request:
    """The words are the reply's transcript if the pipeline has a listener, and else its text."""
    clip = {"type": "audio", "audio": audio}
    languages = list(filter(None, [language] if language else languages))
    if has_listener(pipeline):
        sampling = listener_hints(languages, prompt, translate)
        return omni.Request(
            messages=[{"role": "user", "content": [clip]}], modalities=["transcript"], sampling=sampling
        )
    task = _TRANSLATE if translate else _TRANSCRIBE
    if languages:
        task += f" The language is {' or '.join(languages)}."
    if prompt:
        task += f" This came before it: {prompt}"
    messages = [{"role": "system", "content": _TRANSCRIBER}, {"role": "user", "content": [clip, task]}]
    plain = {"temperature": 0, "repetition_penalty": 1, "stop": [], "n": 1}  # whatever the config gives chat
    return omni.Request(messages=messages, modalities=["text"], **plain)


def transcript_of(reply: omni.Reply) -> str:
    return (reply.text if reply.transcript is None else reply.transcript).strip()


def pcm_file(pcm: bytes, format: str, rate: int = RATE) -> bytes:
    return pcm if format in ("pcm", "pcm16") else encode(decode_raw(pcm, "pcm"), rate, format)
