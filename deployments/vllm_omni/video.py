"""/video/chat/stream: frames and sound come in, and each query is answered from them."""

import asyncio
from typing import Any, Literal

from pydantic import AliasChoices, Field

import omni
from deployments import voice
from deployments.http.bodies import Strict, validated, without_nulls
from deployments.http.responses import ending_fields, to_base64
from deployments.http.sockets import Socket, stop
from deployments.openai.schema import by_stage
from deployments.vllm_omni.chat import output_kind, with_defaults
from deployments.vllm_omni.frames import Frame, FrameBuffer, now_ms, read_frame
from omni.graph.sampling import merge_sampling
from omni.graph.voices import resolve_voice
from omni.media.decode import file_bytes
from omni.media.incremental import Encoder, decode_raw

CONFIG_SECONDS = 10
MAX_AUDIO_BYTES = 4 << 20
AUDIO_RATE = 16_000
CODEC_FRAME = 1920  # samples; Qwen3's, which vLLM-Omni trims for every model


class _Config(Strict):
    type: Literal["session.config"]
    model: str | None = None
    system_prompt: str | None = None
    sampling_params_list: list[dict[str, Any]] = Field([], max_length=16)
    modalities: list[Literal["text", "audio"]] | None = Field(None, min_length=1, max_length=2)
    voice: str | None = Field(None, validation_alias=AliasChoices("voice", "speaker"))
    num_frames: int = Field(4, ge=1, le=128, validation_alias=AliasChoices("num_frames", "num_sample_frames"))
    max_frames: int = Field(50, ge=1, le=256)
    use_audio_in_video: bool = True  # frames enter as pictures, so it changes nothing
    enable_frame_filter: bool = Field(True, validation_alias=AliasChoices("enable_frame_filter", "evs_enabled"))
    frame_filter_threshold: float = Field(
        0.95, ge=0, le=1, validation_alias=AliasChoices("frame_filter_threshold", "evs_threshold")
    )
    video_audio: Literal["chunked", "whole"]
    trim_first_chunk: bool


class VideoChat(Socket):
    async def run(self) -> None:
        self._configure(await self.receive(CONFIG_SECONDS))
        self._sound = bytearray()
        self._history: list[dict[str, Any]] = []  # the turn before, as text
        self._turn: asyncio.Task[None] | None = None
        handlers = {
            "video.frame": self._frame,
            "audio.chunk": self._audio,
            "video.query": self._query,
            "ping": lambda _: self.send("pong"),
        }
        while (message := await self.receive())["type"] != "video.done":
            await self.handle(handlers, message)
        await self.outlast(self._turn)
        await self.send("session.done")

    def _configure(self, message: dict[str, Any]) -> None:
        pipeline = self.pipeline
        graph = self.pipeline.graph
        if message["type"] != "session.config":
            raise omni.InvalidRequest("the first message must be session.config")
        defaults = pipeline.config.server.model_dump(include={"video_audio", "trim_first_chunk"})
        config = self._config = validated(_Config, defaults | without_nulls(message))
        voice.check_model(pipeline, config.model)
        if "images" not in graph.inputs:
            raise omni.InvalidRequest(f"{pipeline.config.served_name} does not take pictures{graph.hint('images')}")
        for entry in config.sampling_params_list:
            output_kind(entry.pop("output_kind", "delta"))  # checked, and then this socket sends deltas all the same
        self._modalities = config.modalities or [name for name in ("text", "audio") if name in graph.outputs]
        sampling = by_stage(config.sampling_params_list, graph)
        wanted = sorted({"text", *self._modalities})
        self._base = with_defaults(omni.Request(sampling=sampling, voice=config.voice, modalities=wanted), pipeline)
        merge_sampling(self._base, graph, pipeline.config)
        resolve_voice(config.voice, graph, pipeline.config)
        threshold = config.frame_filter_threshold if config.enable_frame_filter else None
        self._buffer = FrameBuffer(config.max_frames, pipeline.config.limits.max_input_mb * 2**19, threshold)

    async def _frame(self, message: dict[str, Any]) -> None:
        if not message.get("data"):
            return
        frame = await asyncio.to_thread(read_frame, message, self.pipeline.config.limits)
        more: dict[str, Any] = {}
        if repeat := self._buffer.is_repeat(frame):
            self._buffer.newest = frame
            more["reason"] = "filtered"
        elif (dropped := self._buffer.add(frame)) and dropped.facts["frame_id"] is not None:
            more["dropped_frame_id"] = dropped.facts["frame_id"]
        if message.get("frame_id") is not None:
            more |= {key: message.get(key) for key in ("frame_id", "pts_ms", "capture_ts_ms")}
            more |= {"accepted": not repeat, "buffered_frames": len(self._buffer.frames)}
            await self.send("video.frame.ack", **more, server_receive_ts_ms=frame.facts["receiver_received_ts_ms"])

    async def _audio(self, message: dict[str, Any]) -> None:
        self._sound += file_bytes({"base64": message.get("data") or ""}, "the audio")
        if len(self._sound) > MAX_AUDIO_BYTES:
            self._sound.clear()
            raise omni.InvalidRequest(f"Audio buffer overflow: it holds {MAX_AUDIO_BYTES} bytes, and was emptied")

    async def _query(self, message: dict[str, Any]) -> None:
        if not self._buffer.frames:
            raise omni.InvalidRequest("No frames buffered")
        await self._audio({"data": message.get("audio_data")})
        frames = self._buffer.sample(self._config.num_frames)
        text = message.get("text") or ""
        pcm = bytes(self._sound[: len(self._sound) // 2 * 2])
        self._sound = bytearray()
        parts: list[Any] = [{"type": "image", "image": frame.file} for frame in frames]
        if len(pcm) >= AUDIO_RATE // 10:  # less than 50 ms makes no token
            parts.append({"type": "audio", "audio": omni.Audio(decode_raw(pcm, "pcm"), AUDIO_RATE)})
        question = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
        system = [{"role": "system", "content": self._config.system_prompt}] * bool(self._config.system_prompt)
        request = omni.Request(**dict(self._base) | {"messages": [*system, *self._history, question]})
        await stop(self._turn)
        self._turn = self.spawn(self._answer(request, text, frames))

    async def _answer(self, request: omni.Request, question: str, frames: list[Frame]) -> None:
        await self.send("response.start")
        chunked = self._config.video_audio == "chunked"
        shown = "text" in self._modalities
        encoder = Encoder()
        held = bytearray()
        said = ""
        trims = self._config.trim_first_chunk
        try:
            async with self.pipeline.astream(request) as events:
                async for event in events:
                    if event.index == 0:
                        await self._consumed(event.request_id, frames)
                    if isinstance(event, omni.TextDelta) and event.text:
                        said += event.text
                        if chunked and shown:
                            await self.send("response.text.delta", delta=event.text)
                    elif isinstance(event, omni.AudioDelta) and len(event.samples):
                        start = CODEC_FRAME if trims and len(event.samples) > 2 * CODEC_FRAME else 0
                        trims = False
                        held += encoder.push(event.samples[start:], event.sample_rate)
                        if chunked:
                            await self._speak(held)
                    elif isinstance(event, omni.Done):
                        ending = ending_fields(event)
        except omni.OmniError as error:
            await self.send("error", message=f"Query processing failed: {error}")
            return
        self._history = [{"role": "user", "content": question}, {"role": "assistant", "content": said}]
        await self.send("response.text.done", text=said, **ending)
        if "audio" in self._modalities:
            await self._speak(held + encoder.flush())
            await self.send("response.output_audio.done")

    async def _speak(self, pcm: bytearray) -> None:
        if pcm:
            data = to_base64(voice.pcm_file(bytes(pcm), "wav"))
            pcm.clear()
            await self.send("response.output_audio.delta", data=data, format="wav")

    async def _consumed(self, request_id: str, frames: list[Frame]) -> None:
        if named := [frame.facts for frame in frames if frame.facts["frame_id"] is not None]:
            ids = {"request_id": request_id, "frame_ids": [facts["frame_id"] for facts in named]}
            times = {"model_selected_ts_ms": now_ms(), "latest_pts_ms": named[-1]["pts_ms"]}
            await self.send("video.frames.consumed", **ids, **times, frames=named)
