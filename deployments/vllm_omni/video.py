"""/video/chat/stream: frames and sound come in, and each query is answered from them."""

import asyncio
from typing import Any, Literal

from pydantic import AliasChoices, Field

import omni
from deployments import voice
from deployments.http.bodies import Json, Strict, validated, without_nulls
from deployments.http.models import sees
from deployments.http.responses import finish_fields, to_base64
from deployments.http.sockets import Handlers, Socket, stop
from deployments.openai.schema import by_stage
from deployments.vllm_omni.chat import pop_output_kind, with_defaults
from deployments.vllm_omni.frames import Frame, FrameBuffer, now_ms, read_frame
from omni.graph.sampling import merge_sampling
from omni.graph.voices import resolve_voice
from omni.media.decode import file_bytes
from omni.media.incremental import Encoder, decode_raw
from omni.types.request import as_request

CONFIG_SECONDS = 10
MAX_AUDIO_BYTES = 4 << 20
AUDIO_RATE = 16_000
CODEC_FRAME = 1920  # samples; Qwen3's, which vLLM-Omni trims for every model


class _VideoConfig(Strict):
    type: Literal["session.config"]
    model: str | None = None
    system_prompt: str | None = None
    sampling_params_list: list[Json] = Field([], max_length=16)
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


async def receive_config(socket: Socket) -> Json:
    message = await socket.receive(CONFIG_SECONDS)
    if message["type"] != "session.config":
        raise omni.InvalidRequest("the first message must be session.config")
    return message


class VideoChat(Socket):
    async def run(self) -> None:
        self._configure(await receive_config(self))
        self._pcm = bytearray()
        self._history: list[Json] = []  # the turn before, as text
        self._answering: asyncio.Task[None] | None = None
        handlers: Handlers = {
            "video.frame": self._frame,
            "audio.chunk": self._audio,
            "video.query": self._query,
            "ping": lambda _: self.send("pong"),
        }
        while (message := await self.receive())["type"] != "video.done":
            await self.handle(handlers, message)
        await self.drain(self._answering)
        await self.send("session.done")

    def _configure(self, message: Json) -> None:
        pipeline = self.pipeline = self.models.choose(message.get("model"), sees)
        graph = pipeline.graph
        defaults = pipeline.config.server.model_dump(include={"video_audio", "trim_first_chunk"})
        config = validated(_VideoConfig, defaults | without_nulls(message))
        self._config = config
        voice.require_input(pipeline, "images", "pictures")
        for entry in config.sampling_params_list:
            pop_output_kind(entry)  # checked, and then this socket sends deltas all the same
        self._modalities = config.modalities or voice.output_modalities(pipeline)
        sampling = by_stage(config.sampling_params_list, graph)
        wanted = sorted({"text", *self._modalities})
        self._base = with_defaults(omni.Request(sampling=sampling, voice=config.voice, modalities=wanted), pipeline)
        merge_sampling(self._base, graph, pipeline.config)
        resolve_voice(config.voice, graph, pipeline.config)
        threshold = config.frame_filter_threshold if config.enable_frame_filter else None
        self._buffer = FrameBuffer(config.max_frames, pipeline.config.limits.max_input_mb * 2**19, threshold)

    async def _frame(self, message: Json) -> None:
        if not message.get("data"):
            return
        frame = await asyncio.to_thread(read_frame, message, self.pipeline.config.limits)
        ack: Json = {}
        repeat = self._buffer.is_repeat(frame)
        if repeat:
            self._buffer.newest = frame
            ack["reason"] = "filtered"
        elif (dropped := self._buffer.add(frame)) and dropped.metadata["frame_id"] is not None:
            ack["dropped_frame_id"] = dropped.metadata["frame_id"]
        if message.get("frame_id") is not None:
            ack |= {key: message.get(key) for key in ("frame_id", "pts_ms", "capture_ts_ms")}
            ack |= {"accepted": not repeat, "buffered_frames": len(self._buffer.frames)}
            await self.send("video.frame.ack", **ack, server_receive_ts_ms=frame.metadata["receiver_received_ts_ms"])

    async def _audio(self, message: Json) -> None:
        self._pcm += file_bytes({"base64": message.get("data") or ""}, "the audio")
        if len(self._pcm) > MAX_AUDIO_BYTES:
            self._pcm.clear()
            raise omni.InvalidRequest(f"Audio buffer overflow: it holds {MAX_AUDIO_BYTES} bytes, and was emptied")

    async def _query(self, message: Json) -> None:
        if not self._buffer.frames:
            raise omni.InvalidRequest("No frames buffered")
        await self._audio({"data": message.get("audio_data")})
        frames = self._buffer.sample(self._config.num_frames)
        text = message.get("text") or ""
        pcm = bytes(self._pcm[: len(self._pcm) // 2 * 2])
        self._pcm = bytearray()
        parts: list[Any] = [{"type": "image", "image": frame.file} for frame in frames]
        if len(pcm) >= AUDIO_RATE // 10:  # less than 50 ms makes no token
            parts.append({"type": "audio", "audio": omni.Audio(decode_raw(pcm, "pcm"), AUDIO_RATE)})
        question = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
        system = [{"role": "system", "content": self._config.system_prompt}] if self._config.system_prompt else []
        request = as_request(self._base, messages=[*system, *self._history, question])
        await stop(self._answering)
        self._answering = self.spawn(self._answer(request, text, frames))

    async def _answer(self, request: omni.Request, question: str, frames: list[Frame]) -> None:
        await self.send("response.start")
        chunked = self._config.video_audio == "chunked"
        shows_text = "text" in self._modalities
        encoder = Encoder()
        pcm = bytearray()
        text = ""
        trims = self._config.trim_first_chunk
        try:
            async with self.pipeline.astream(request) as events:
                async for event in events:
                    if event.index == 0:
                        await self._send_consumed(event.request_id, frames)
                    if isinstance(event, omni.TextDelta) and event.text:
                        text += event.text
                        if chunked and shows_text:
                            await self.send("response.text.delta", delta=event.text)
                    elif isinstance(event, omni.AudioDelta) and len(event.samples):
                        start = CODEC_FRAME if trims and len(event.samples) > 2 * CODEC_FRAME else 0
                        trims = False
                        pcm += encoder.push(event.samples[start:], event.sample_rate)
                        if chunked:
                            await self._send_audio(pcm)
                    elif isinstance(event, omni.Done):
                        ending = finish_fields(event)
        except omni.OmniError as error:
            await self.send("error", message=f"Query processing failed: {error}")
            return
        self._history = [{"role": "user", "content": question}, {"role": "assistant", "content": text}]
        await self.send("response.text.done", text=text, **ending)
        if "audio" in self._modalities:
            await self._send_audio(pcm + encoder.flush())
            await self.send("response.output_audio.done")

    async def _send_audio(self, pcm: bytearray) -> None:
        if pcm:
            data = to_base64(voice.pcm_file(bytes(pcm), "wav"))
            pcm.clear()
            await self.send("response.output_audio.delta", data=data, format="wav")

    async def _send_consumed(self, request_id: str, frames: list[Frame]) -> None:
        if with_ids := [frame.metadata for frame in frames if frame.metadata["frame_id"] is not None]:
            ids = {"request_id": request_id, "frame_ids": [metadata["frame_id"] for metadata in with_ids]}
            times = {"model_selected_ts_ms": now_ms(), "latest_pts_ms": with_ids[-1]["pts_ms"]}
            await self.send("video.frames.consumed", **ids, **times, frames=with_ids)
