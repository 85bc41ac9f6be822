"""Chat with vLLM-Omni's defaults, and its streamed shape: speech in `delta.content`, told apart by `modality`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import omni
from deployments import voice
from deployments.http.bodies import without_nulls
from deployments.http.responses import to_base64
from deployments.openai.chat import Chunk, Completion, logprobs_of
from deployments.openai.schema import ChatCall, parse_chat
from omni.errors import quote
from omni.graph.sampling import own_sampling
from omni.media.incremental import RATE
from omni.types.request import as_request

OUTPUT_KINDS = ("cumulative", "delta", "final_only")  # in the order of vLLM's numbers
SEED = 42
_CHAT_INPUTS = ("messages", "clips", "images", "videos", "tools")


def output_kind(value: Any) -> str:
    name = OUTPUT_KINDS[value] if type(value) is int and 0 <= value < len(OUTPUT_KINDS) else str(value).lower()
    if (name := name.removeprefix("requestoutputkind.")) not in OUTPUT_KINDS:
        problem = f"output_kind is CUMULATIVE (0), DELTA (1) or FINAL_ONLY (2), not {quote(value)}"
        raise omni.InvalidRequest(problem, "output_kind")
    return name


def with_defaults(request: omni.Request, pipeline: omni.Pipeline) -> omni.Request:
    """Greedy text and a fixed seed, unless the request or the config says otherwise."""
    thinker = pipeline.graph.roles["thinker"]
    chosen = pipeline.config.stage(thinker).sampling | own_sampling(request, pipeline.graph).get(thinker, {})
    greedy = voice.takes(pipeline, "thinker", "temperature") and "temperature" not in chosen
    return request.model_copy(
        update=({"temperature": 0} if greedy else {}) | ({"seed": SEED} if request.seed is None else {})
    )


class VllmCompletion(Completion):
    def parse(self, data: Any, earlier: Mapping[str, str]) -> ChatCall:
        data = without_nulls(data)
        graph = self.pipeline.graph
        modalities = data.setdefault("modalities", [name for name in ("text", "audio") if name in graph.outputs])
        self._shows_text = not isinstance(modalities, list) or "text" in modalities
        if isinstance(modalities, list) and "audio" in modalities and isinstance(data.setdefault("audio", {}), dict):
            data["audio"] = {"format": "wav"} | without_nulls(data["audio"])
        else:
            data.pop("audio", None)  # vLLM-Omni's clients send it with text alone too

        usual = output_kind(data.pop("output_kind", "delta"))
        entries = data.get("sampling_params_list")
        entries = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
        kinds = [usual if (kind := entry.pop("output_kind", None)) is None else output_kind(kind) for entry in entries]
        self._text_kind = kinds[0] if kinds else usual
        self._speech_kind = kinds[2] if len(kinds) > 2 else usual
        self._said: dict[int, str] = {}
        self._sound = bytearray()

        extra = without_nulls(data.pop("additional_information", {}), "additional_information")
        for speaker in (data.pop("speaker", None), extra.pop("speaker", None)):
            if speaker:
                data.setdefault("voice", speaker[0] if isinstance(speaker, list) else speaker)
        call = parse_chat(data, self.pipeline, earlier, any_format=True)
        request = as_request(call.request, inputs=self._inputs(extra)) if extra else call.request
        return replace(call, request=with_defaults(request, self.pipeline))

    def _inputs(self, extra: dict[str, Any]) -> dict[str, Any]:
        """It goes to the stages that declare it: whole, or key by key."""
        ports = {name: port for name, port in self.pipeline.signature().inputs.items() if name not in _CHAT_INPUTS}
        if "additional_information" in ports:
            return {"additional_information": extra}
        inputs = {}
        for name, value in extra.items():
            if name not in ports:
                known = ", ".join(["speaker", *ports])
                problem = (
                    f"no stage takes additional_information.{quote(name)[1:-1]}; remove it, or use one of: {known}"
                )
                raise omni.InvalidRequest(problem, "additional_information")
            try:
                numeric = ports[name].type.startswith(("bool", "int", "uint", "float"))
                inputs[name] = np.array(value, ports[name].type) if numeric else value
            except (ValueError, TypeError, OverflowError):
                raise omni.InvalidRequest(f"additional_information.{name} must be {ports[name]}", name) from None
        return inputs

    def whole(self, reply: omni.Reply, expiry: int) -> Chunk:
        body = super().whole(reply, expiry)
        if not self._shows_text:
            body["choices"][0]["message"]["content"] = None
        return body | {"metrics": vars(reply.timings)}

    def about_audio(self, samples: int) -> Chunk:
        facts = {"format": self.call.audio_format, "sample_rate_hz": RATE, "frame_count": samples, "channels": 1}
        return {"audio_metadata": facts}

    def chunk(self, delta: Chunk, choice: int = 0, **more: Any) -> Chunk:
        # The last chunk belongs to the modality that ends last.
        spoken = (
            "audio_metadata" in more or (more.get("finish_reason") and self.call.audio_format) or not self._shows_text
        )
        return super().chunk({"content": ""} | delta, choice, **more) | {"modality": "audio" if spoken else "text"}

    def opening(self) -> Chunk:
        return {}

    def text(self, event: omni.TextDelta) -> Iterator[Chunk]:
        before = "" if self._text_kind == "delta" else self._said.get(event.choice, "")
        self._said[event.choice] = before + event.text
        if self._shows_text and self._text_kind != "final_only":
            logprobs = logprobs_of(event.logprobs) if event.logprobs else None
            yield self.chunk({"content": self._said[event.choice]}, event.choice, logprobs=logprobs)

    def speech(self, pcm: bytes) -> Iterator[Chunk]:
        if self._speech_kind == "delta":
            self._sound.clear()
        self._sound += pcm
        if self._speech_kind != "final_only":
            yield self._file()

    def closing(self, expiry: int) -> Iterator[Chunk]:
        for choice, text in self._said.items() if self._shows_text and self._text_kind == "final_only" else ():
            yield self.chunk({"content": text}, choice)
        if self._sound and self._speech_kind == "final_only":
            yield self._file()

    def _file(self) -> Chunk:
        data = voice.pcm_file(bytes(self._sound), str(self.call.audio_format))
        return self.chunk({"content": to_base64(data)}, **self.about_audio(len(self._sound) // 2))
