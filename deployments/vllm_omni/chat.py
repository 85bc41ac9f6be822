"""Chat with vLLM-Omni's defaults, and its streamed shape: speech in `delta.content`, told apart by `modality`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import omni
from deployments import voice
from deployments.http.bodies import Json, objects_in, without_nulls
from deployments.http.responses import to_base64
from deployments.openai.chat import ChatHandler
from deployments.openai.schema import ChatParams, parse_chat
from omni.errors import quote
from omni.graph.sampling import own_sampling
from omni.media.incremental import RATE
from omni.types.request import as_request

OUTPUT_KINDS = ("cumulative", "delta", "final_only")  # in the order of vLLM's numbers
SEED = 42
_CHAT_INPUTS = ("messages", "clips", "images", "videos", "tools")


def pop_output_kind(params: Json, default: str = "delta") -> str:
    value = params.pop("output_kind", None)
    if value is None:
        return default
    if type(value) is int and 0 <= value < len(OUTPUT_KINDS):
        return OUTPUT_KINDS[value]
    name = str(value).lower().removeprefix("requestoutputkind.")
    if name not in OUTPUT_KINDS:
        problem = f"output_kind is CUMULATIVE (0), DELTA (1) or FINAL_ONLY (2), not {quote(value)}"
        raise omni.InvalidRequest(problem, "output_kind")
    return name


def with_defaults(request: omni.Request, pipeline: omni.Pipeline) -> omni.Request:
    """Greedy text and a fixed seed, unless the request or the config says otherwise."""
    thinker = pipeline.graph.roles["thinker"]
    chosen = pipeline.config.stage(thinker).sampling | own_sampling(request, pipeline.graph).get(thinker, {})
    defaults = {"seed": SEED} if request.seed is None else {}
    if voice.takes(pipeline, "thinker", "temperature") and "temperature" not in chosen:
        defaults["temperature"] = 0
    return request.model_copy(update=defaults)


class VllmChatHandler(ChatHandler):
    def parse(self, data: Json, transcripts: Mapping[str, str]) -> ChatParams:
        modalities = data.setdefault("modalities", voice.output_modalities(self.pipeline))
        self._shows_text = not isinstance(modalities, list) or "text" in modalities
        audio = data.pop("audio", {})  # vLLM-Omni's clients send it with text alone too
        if isinstance(modalities, list) and "audio" in modalities and isinstance(audio, dict):
            data["audio"] = {"format": "wav"} | without_nulls(audio)

        default_kind = pop_output_kind(data)
        kinds = [pop_output_kind(entry, default_kind) for entry in objects_in(data.get("sampling_params_list"))]
        self._text_kind = kinds[0] if kinds else default_kind  # the thinker's
        self._audio_kind = kinds[2] if len(kinds) > 2 else default_kind  # the codec's
        self._pcm = bytearray()

        extra = without_nulls(data.pop("additional_information", {}), "additional_information")
        for speaker in (data.pop("speaker", None), extra.pop("speaker", None)):
            if speaker:
                data.setdefault("voice", speaker[0] if isinstance(speaker, list) else speaker)
        params = parse_chat(data, self.pipeline, transcripts, streams_files=True)
        request = as_request(params.request, inputs=self._inputs(extra)) if extra else params.request
        return replace(params, request=with_defaults(request, self.pipeline))

    def _inputs(self, extra: Json) -> Json:
        """It goes to the stages that declare it: whole, or key by key."""
        ports = {name: port for name, port in self.pipeline.signature().inputs.items() if name not in _CHAT_INPUTS}
        if "additional_information" in ports:
            return {"additional_information": extra}
        inputs = {}
        for name, value in extra.items():
            if name not in ports:
                problem = f"no stage takes additional_information.{quote(name)[1:-1]}"
                known = ", ".join(["speaker", *ports])
                raise omni.InvalidRequest(f"{problem}; remove it, or use one of: {known}", "additional_information")
            try:
                numeric = ports[name].type.startswith(("bool", "int", "uint", "float"))
                inputs[name] = np.array(value, ports[name].type) if numeric else value
            except (ValueError, TypeError, OverflowError):
                raise omni.InvalidRequest(f"additional_information.{name} must be {ports[name]}", name) from None
        return inputs

    def completion(self, reply: omni.Reply) -> Json:
        body = super().completion(reply)
        if not self._shows_text:
            body["choices"][0]["message"]["content"] = None
        return body | {"metrics": vars(reply.timings)}

    def audio_metadata(self, pcm: bytes) -> Json:
        fields = {"format": self.params.audio_format, "sample_rate_hz": RATE, "frame_count": len(pcm) // 2}
        return {"audio_metadata": fields | {"channels": 1}}

    def chunk(self, delta: Json, choice: int = 0, **fields: Any) -> Json:
        ends_audio = "finish_reason" in fields and self.params.audio_format  # which ends after the text
        modality = "audio" if "audio_metadata" in fields or ends_audio or not self._shows_text else "text"
        return super().chunk({"content": ""} | delta, choice, **fields) | {"modality": modality}

    def first_delta(self) -> Json:
        return {"role": "assistant"}

    def text_chunks(self, event: omni.TextDelta, logprobs: Json | None) -> Iterator[Json]:
        if self._shows_text and self._text_kind != "final_only":
            text = event.text if self._text_kind == "delta" else self.texts[event.choice]
            yield self.chunk({"content": text}, event.choice, logprobs=logprobs)

    def audio_chunks(self, pcm: bytes) -> Iterator[Json]:
        if self._audio_kind == "delta":
            self._pcm.clear()
        self._pcm += pcm
        if self._audio_kind != "final_only":
            yield self._file_chunk()

    def last_chunks(self, audio_expires_at: int | None) -> Iterator[Json]:
        if self._shows_text and self._text_kind == "final_only":
            yield from (self.chunk({"content": text}, choice) for choice, text in self.texts.items() if text)
        if self._pcm and self._audio_kind == "final_only":
            yield self._file_chunk()

    def _file_chunk(self) -> Json:
        pcm = bytes(self._pcm)
        file = voice.pcm_file(pcm, str(self.params.audio_format))
        return self.chunk({"content": to_base64(file)}, **self.audio_metadata(pcm))
