"""/api/chat: the socket of Moshi's and PersonaPlex's own servers. A message's first byte is its kind."""

from pydantic import BaseModel, Field, ValidationError

import omni
from deployments import voice
from deployments.http.bodies import Json
from deployments.http.models import is_duplex
from deployments.http.sockets import Socket, race
from omni.errors import explain
from omni.media import ogg
from omni.media.incremental import Encoder

HANDSHAKE, AUDIO, TEXT, ERROR = b"\x00", b"\x01", b"\x02", b"\x05"


class _Query(BaseModel):
    """Its clients send more, which their own servers ignore too."""

    model: str | None = None
    text_temperature: float | None = None
    text_topk: int | None = Field(None, ge=1, le=256)
    audio_temperature: float | None = None
    audio_topk: int | None = Field(None, ge=1, le=256)
    seed: int = -1
    text_seed: int = -1
    voice_prompt: str = ""
    text_prompt: str = ""

    def request(self, pipeline: omni.Pipeline) -> omni.Request:
        sampling = {"temperature": self.text_temperature, "top_k": self.text_topk}
        sampling |= {"audio_temperature": self.audio_temperature, "audio_top_k": self.audio_topk}
        seed = next((seed for seed in (self.seed, self.text_seed) if seed != -1), None)
        name = self.voice_prompt.removesuffix(".pt") or None
        return voice.duplex_call(pipeline, self.text_prompt, voice=name, seed=seed, sampling=sampling)


class MoshiSocket(Socket):
    max_message_bytes = 1 << 16  # which is read without a pause

    async def run(self) -> None:
        try:
            query = _Query.model_validate(dict(self.query))
        except ValidationError as error:
            raise omni.InvalidRequest(*explain(error)) from None
        pipeline = self.models.choose(query.model, is_duplex)
        if not is_duplex(pipeline.graph):
            problem = f"{pipeline.config.served_name} does not listen while it speaks"
            raise omni.InvalidRequest(f"{problem}; serve Moshi or PersonaPlex, or use /v1/live/sessions")
        self.idle_seconds = pipeline.config.limits.idle_timeout
        async with pipeline.astream(query.request(pipeline)) as call:
            await self.channel.send(HANDSHAKE)
            await race(self._listen(call), self._answer(call))

    async def _listen(self, call: omni.Stream) -> None:
        reader = ogg.OggOpusReader()
        while True:
            message = await self.receive_bytes()
            self._check_size(message, self.max_message_bytes)
            for samples in reader.push(message[1:]) if message.startswith(AUDIO) else ():
                await call.send(audio=omni.Audio(samples, ogg.RATE))

    async def _answer(self, call: omni.Stream) -> None:
        encoder = Encoder("opus")
        async for event in call:
            if isinstance(event, omni.TextDelta) and event.text:
                await self.channel.send(TEXT + event.text.encode())
            elif isinstance(event, omni.AudioDelta) and (pages := encoder.push(event.samples, event.sample_rate)):
                await self.channel.send(AUDIO + pages)

    async def report(self, error: omni.OmniError, message: Json | None = None) -> None:
        await self.channel.send(ERROR + str(error).encode(errors="replace"))
