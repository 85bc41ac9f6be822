"""OpenAI's Agents SDK against `omni serve`, with its default models and settings."""

import asyncio
from typing import Literal

import agents
import numpy as np
import openai
import pydantic
import pytest
from agents import realtime, voice

from tests.deployments.servers import REALTIME_EVENTS
from tests.deployments.sounds import silence

pytestmark = pytest.mark.slow
agents.set_tracing_disabled(True)


class Forecast(pydantic.BaseModel):
    sky: Literal["sunny", "snowing"]


@pytest.fixture
def client(base_url):
    client = openai.AsyncOpenAI(base_url=base_url, api_key="unused", max_retries=0)
    agents.set_default_openai_client(client, use_for_tracing=False)
    agents.set_default_openai_api("responses")
    return client


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_a_text_agent_calls_its_tool_and_gives_its_output_type(client, api, streamed):
    asked = []

    @agents.function_tool
    def weather(city: Literal["Oslo", "Rome"]) -> str:
        """Tell the weather in a city."""
        asked.append(city)
        return "It is snowing."

    async def run():
        if not streamed:
            return await agents.Runner.run(agent, "What is the weather in Oslo?")
        result = agents.Runner.run_streamed(agent, "What is the weather in Oslo?")
        assert [event async for event in result.stream_events()]
        return result

    agents.set_default_openai_api(api)
    agent = agents.Agent("Forecaster", tools=[weather], output_type=Forecast)
    agent.model_settings.tool_choice = "required"  # the SDK drops it after the first call
    assert (asyncio.run(run()).final_output, asked) == (Forecast(sky="snowing"), ["Oslo"])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_voice_pipeline(client, speech, streamed):
    heard = []

    class Noting(voice.SingleAgentWorkflowCallbacks):
        def on_run(self, workflow, transcription):
            heard.append(transcription)

    async def run():
        samples = np.frombuffer(speech + silence(2000), np.int16)
        given = voice.StreamedAudioInput() if streamed else voice.AudioInput(samples)
        provider = voice.OpenAIVoiceModelProvider(openai_client=client)
        pipeline = voice.VoicePipeline(
            workflow=voice.SingleAgentVoiceWorkflow(agents.Agent("Helper"), Noting()),
            tts_model="gpt-4o-mini-tts",
            config=voice.VoicePipelineConfig(model_provider=provider, tracing_disabled=True),
        )
        result = await pipeline.run(given)
        for piece in [samples, None] * streamed:
            await given.add_audio(piece)
        sound = b"".join([event.data.tobytes() async for event in result.stream() if hasattr(event, "data")])
        return (await client.audio.transcriptions.create(model="lite", file=wav(sound))).text

    assert "Paris" in asyncio.run(run())
    assert heard == ["What is the capital of France?"]


def wav(sound):
    return voice.AudioInput(np.frombuffer(sound, np.int16)).to_audio_file()[1].read()


def test_a_realtime_agent_keeps_its_instructions_and_is_interrupted(base_url, speech):
    instructions = "You are a patient teacher."
    sent = []
    seen = []

    async def run():
        runner = realtime.RealtimeRunner(realtime.RealtimeAgent("Teacher", instructions=instructions))
        config = {"url": base_url.replace("http", "ws") + "/realtime", "api_key": "unused"}
        async with asyncio.timeout(120), await runner.run(model_config=config) as session:
            await session.send_message("Why is the sky blue?")
            async for event in session:
                if event.type == "raw_model_event" and event.data.type == "raw_server_event":
                    sent.append(REALTIME_EVENTS[event.data.data["type"]].model_validate(event.data.data))
                if event.type == "audio" and "audio" not in seen:
                    await session.send_audio(speech + silence(2000))
                seen.append(event.type)
                if "error" in seen or seen.count("agent_end") == 2:
                    return

    asyncio.run(run())
    assert "audio_interrupted" in seen
    assert not [each for each in sent if each.type == "error"]
    session = [each.session for each in sent if each.type == "session.updated"][-1]
    assert (session.instructions, session.audio.input.turn_detection.type) == (instructions, "semantic_vad")
    first, second = (each.response for each in sent if each.type == "response.done")
    assert first.status == "cancelled"
    assert "Paris" in second.output[0].content[0].transcript
