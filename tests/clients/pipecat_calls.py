"""Uses each of Pipecat's OpenAI services, and prints what came back. It runs in Pipecat's own environment."""

import asyncio
import base64
import json
import sys
from pathlib import Path

from pipecat.adapters.schemas.function_schema import FunctionSchema
from pipecat.adapters.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames as f
from pipecat.observers.base_observer import BaseObserver
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService, OpenAISTTService
from pipecat.services.openai.tts import OpenAITTSService
from pipecat.workers.runner import WorkerRunner

HTTP = {"api_key": "unused", "base_url": sys.argv[1]}
SOCKET = {"api_key": "unused", "base_url": sys.argv[1].replace("http", "ws") + "/realtime"}
SPEECH = Path("speech.pcm").read_bytes() + bytes(96_000)
WEATHER = FunctionSchema("weather", "Tell the weather in a city.", {"city": {"enum": ["Oslo", "Rome"]}}, ["city"])
made = {"errors": []}


async def through(service, given, last, then=()):
    """The frames that a service sends, up to one of the type `last`."""
    sent = []
    ended = asyncio.Event()

    class Noting(BaseObserver):
        async def on_push_frame(self, data):
            if data.source is service:
                sent.append(data.frame)
                if isinstance(data.frame, last | f.ErrorFrame):
                    ended.set()

    async def feed():
        await asyncio.sleep(1)  # for a socket's session to be set up
        await worker.queue_frames(given)
        if then:
            await asyncio.sleep(1)  # it drops audio until its session has started
            await worker.queue_frames(then)
        await ended.wait()
        await worker.cancel()

    params = PipelineParams(audio_in_sample_rate=24_000)
    worker = PipelineWorker(Pipeline([service]), params=params, observers=[Noting()], enable_rtvi=False)
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await asyncio.gather(runner.run(), feed())
    made["errors"] += [each.error for each in sent if isinstance(each, f.ErrorFrame)]
    return sent


def text_of(frames, kind):
    return "".join(each.text for each in frames if isinstance(each, kind)).strip()


def sound_of(frames, kind=f.TTSAudioRawFrame):
    return base64.b64encode(b"".join(e.audio for e in frames if isinstance(e, kind))).decode()


def asking(text, **options):
    return [f.LLMContextFrame(LLMContext([{"role": "user", "content": text}], ToolsSchema([WEATHER]), **options))]


def microphone():
    return [f.InputAudioRawFrame(SPEECH[at : at + 4800], 24_000, 1) for at in range(0, len(SPEECH), 4800)]


async def main():
    sent = await through(OpenAILLMService(**HTTP), asking("What is the capital of France?"), f.LLMFullResponseEndFrame)
    made["llm"] = text_of(sent, f.LLMTextFrame)
    forced = asking("What is the weather in Oslo?", tool_choice="required")
    service = OpenAILLMService(**HTTP)
    service.register_function("weather", lambda params: params.result_callback("It is snowing."))
    sent = await through(service, forced, f.FunctionCallsStartedFrame)
    call = next(each for each in sent if isinstance(each, f.FunctionCallsStartedFrame)).function_calls[0]
    made["call"] = [call.function_name, call.arguments]
    speak = [f.TTSSpeakFrame("Good morning, how are you?")]
    made["tts"] = sound_of(await through(OpenAITTSService(**HTTP), speak, f.TTSStoppedFrame))
    for name, service in [("clip", OpenAISTTService(**HTTP)), ("stream", OpenAIRealtimeSTTService(**SOCKET))]:
        turn = [f.VADUserStartedSpeakingFrame(), *microphone(), f.VADUserStoppedSpeakingFrame()]
        made[name] = text_of(await through(service, turn, f.TranscriptionFrame), f.TranscriptionFrame)
    sent = await through(OpenAIRealtimeLLMService(**SOCKET), microphone(), f.LLMFullResponseEndFrame)
    made["realtime_text"] = text_of(sent, f.TTSTextFrame)
    made["realtime_audio"] = sound_of(sent)
    live = OpenAILiveLLMService(api_key="unused", base_url=SOCKET["base_url"].replace("realtime", "live/sessions"))
    sent = await through(live, [f.LLMContextFrame(LLMContext())], f.LLMFullResponseEndFrame, then=microphone())
    made["live_text"] = text_of(sent, f.TTSTextFrame)
    made["live_audio"] = sound_of(sent, f.SpeechOutputAudioRawFrame)
    print(json.dumps(made))


asyncio.run(asyncio.wait_for(main(), 200))
