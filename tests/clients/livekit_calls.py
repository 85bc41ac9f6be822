"""Uses each of LiveKit's OpenAI classes, and prints what came back. It runs in LiveKit's own environment."""

import asyncio
import base64
import json
import logging
import sys
from pathlib import Path
from typing import Literal

import aiohttp
from livekit import rtc
from livekit.agents import llm, stt
from livekit.agents.utils import http_context
from livekit.plugins import openai

URL = sys.argv[1]
SPEECH = Path("speech.pcm").read_bytes()
made = {"errors": []}


class Errors(logging.Handler):
    def emit(self, record):
        made["errors"].append(self.format(record))


@llm.function_tool
async def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Tell the weather in a city."""
    return "It is snowing."


def frame(data):
    return rtc.AudioFrame(data, 24_000, 1, len(data) // 2)


def encoded(frames):
    return base64.b64encode(b"".join(each.data.tobytes() for each in frames)).decode()


async def chat(text, **options):
    context = llm.ChatContext()
    context.add_message(role="user", content=text)
    async with openai.LLM(base_url=URL).chat(chat_ctx=context, tools=[weather], **options) as stream:
        return [chunk.delta async for chunk in stream if chunk.delta]


async def converse(http):
    session = openai.realtime.RealtimeModel(base_url=URL, http_session=http).session()
    replies = asyncio.Queue()
    session.on("error", lambda event: made["errors"].append(str(event)))
    session.on("generation_created", replies.put_nowait)
    await session.update_instructions("Be brief.")
    session.push_audio(frame(SPEECH + bytes(96_000)))
    async for message in (await replies.get()).message_stream:
        made["realtime_text"] = "".join([text async for text in message.text_stream])
        made["realtime_audio"] = encoded([each async for each in message.audio_stream])
    await session.generate_reply(instructions="Say goodbye.")  # it knows its response by the metadata
    for _ in range(2):  # the second comes too late, which LiveKit forgives by the error's wording
        session.send_event({"type": "response.cancel"})
    await asyncio.sleep(1)
    await session.aclose()


async def main():
    logging.getLogger("livekit").addHandler(Errors(logging.WARNING))
    made["llm"] = "".join(delta.content or "" for delta in await chat("What is the capital of France?"))
    (call,) = (
        c for delta in await chat("What is the weather in Oslo?", tool_choice="required") for c in delta.tool_calls
    )
    made["call"] = [call.name, json.loads(call.arguments)]
    async with openai.TTS(base_url=URL).synthesize("Good morning, how are you?") as speech:
        made["tts"] = encoded([each.frame async for each in speech])
    for model in ({}, {"model": "whisper-1"}):
        made["clip"] = (await openai.STT(base_url=URL, **model).recognize(frame(SPEECH))).alternatives[0].text
    async with http_context.open(), aiohttp.ClientSession() as http:
        async with openai.STT(base_url=URL, use_realtime=True).stream() as stream:
            stream.push_frame(frame(SPEECH + bytes(96_000)))
            final = (event async for event in stream if event.type == stt.SpeechEventType.FINAL_TRANSCRIPT)
            made["stream"] = (await anext(final)).alternatives[0].text
        await converse(http)
    print(json.dumps(made))


asyncio.run(asyncio.wait_for(main(), 200))
