"""What every route says of a reply's end, and what OpenAI's clients may send, on stages that do as they are told."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosed

import omni
from deployments.fleet import Fleet
from deployments.kserve import grpc
from omni.types.sampling import TextSampling
from tests import toys
from tests.deployments.servers import b64, client_of, picked, realtime, served, wire
from tests.deployments.sounds import silence
from tests.omni.media.files import image_file
from tests.support import SILENT_WAV

WARNING = "It is only a toy."
PICTURE = b64(image_file(np.zeros((8, 8, 3), np.uint8)))
WHOLE = '{"city": "Oslo"}'
BROKEN = '{"city": "Os'
CUT = {"finish_reason": "length", "warnings": [WARNING]}
OPTIONAL = omni.Port("list", optional=True)


@omni.stage(
    name="thinker",
    inputs={"messages": "list", "images": OPTIONAL, "clips": OPTIONAL, "tools": OPTIONAL, "details": OPTIONAL},
    outputs={"text": omni.Port("text", detailed=True)},
    sampling=TextSampling,
)
class Thinker(omni.Stage):
    """Writes its messages and details as JSON. After `call`, it reaches its limit in the second of two calls."""

    def step(self, batch):
        (task,) = batch
        inputs = task.inbox.popleft()
        messages = inputs["messages"]
        if messages[-1]["content"][0].get("text") == "call":
            for name, arguments in {"whole": WHOLE, "broken": BROKEN}.items():
                task.emit(text=omni.Completion(call=omni.FunctionCall(name, "weather", arguments)))
        else:
            task.emit(text=omni.Completion(json.dumps(messages + inputs.get("details", []))))
        task.warn(WARNING)
        task.finish(reason="length")


@omni.stage(name="talker", inputs={"text": "text"}, outputs={"audio": "audio"})
class Talker(omni.Stage):
    """Reaches its limit unless the text is `whole`."""

    def step(self, batch):
        (task,) = batch
        text = task.inbox.popleft().get("text") if task.inbox else None
        task.emit(audio={"samples": np.zeros(4800, np.float32), "sample_rate": 24_000})
        task.warn(WARNING)
        task.finish(reason="stop" if text == "whole" else "length")


def serving(stage, **options):
    with omni.Pipeline(omni.Graph([stage], **options), runtime="local") as pipeline, served(pipeline) as url:
        yield url


@pytest.fixture(scope="module")
def url():
    yield from serving(Thinker, outputs=["text"])


@pytest.fixture(scope="module")
def talker_url():
    yield from serving(Talker)


@pytest.fixture(scope="module")
def speaking_url():
    with omni.Pipeline(toys.graph, runtime="local") as pipeline, served(pipeline) as url:
        yield url


def ending(event):
    return {key: event[key] for key in CUT}


def test_the_speech_route_says_that_speech_was_cut(talker_url):
    speech = client_of(talker_url).audio.speech
    fields = {"model": "tts-1", "voice": "alloy", "input": "Hello."}
    headers = speech.create(**fields, response_format="wav").response.headers
    assert (headers["x-finish-reason"], json.loads(headers["x-omni-warnings"])) == ("length", [WARNING])
    assert ending(json.loads(speech.create(**fields, stream_format="sse").text.split("data: ")[-1])) == CUT
    with pytest.raises(openai.APIConnectionError):
        speech.create(**fields)
    assert len(speech.create(**fields | {"input": "whole"}, response_format="pcm").read()) == 9600


@pytest.mark.parametrize("streamed", [False, True])
def test_the_speech_socket_says_that_speech_was_cut(talker_url, streamed):
    with wire(f"{talker_url}/v1/audio/speech/stream") as socket:
        socket.send("session.config", stream_audio=streamed)
        socket.send("input.text", text="Hello.")
        socket.send("input.done")
        assert ending(socket.until("audio.done")[-1]) == CUT


def test_the_video_socket_says_that_a_reply_was_cut(url):
    with wire(f"{url}/v1/video/chat/stream") as socket:
        socket.send("session.config")
        socket.send("video.frame", data=PICTURE)
        socket.send("video.query", text="Well?")
        assert ending(socket.until("response.text.done")[-1]) == CUT


def test_kserve_says_that_a_reply_was_cut(url):
    body = {"inputs": [{"name": "input_text", "datatype": "BYTES", "shape": [1], "data": ["Hello."]}]}
    parameters = httpx.post(f"{url}/v2/models/graph/infer", json=body, trust_env=False).json()["parameters"]
    assert parameters | {"warnings": json.loads(parameters["warnings"])} == CUT


def test_grpc_says_that_a_reply_was_cut():
    text = {"name": "input_text", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [b"Hello."]}}
    call = grpc.messages().ModelInferRequest(model_name="graph", inputs=[text])
    sent = asyncio.Queue()

    async def ask(fleet):
        await grpc._stream(fleet.models, fleet.callers, call.SerializeToString(), sent.put)
        *_, last = (sent.get_nowait() for _ in range(sent.qsize()))
        service = grpc.Service()
        service._models = fleet.models
        service._callers = fleet.callers
        with mock.patch.object(grpc.Service, "_authenticate"):
            whole = await service.ModelInfer(call.SerializeToString(), None)
        return whole, grpc.messages().ModelInferResponse(**last["infer_response"])

    with (
        omni.Pipeline(omni.Graph([Thinker], outputs=["text"]), runtime="local") as pipeline,
        ThreadPoolExecutor(1) as thread,
    ):
        answers = thread.submit(asyncio.run, ask(Fleet([pipeline]))).result()
    for answer in answers:
        parameters = answer.parameters
        assert parameters["finish_reason"].string_param == "length"
        assert json.loads(parameters["warnings"].string_param) == [WARNING]


def test_transcripts_say_that_they_were_cut(url):
    *_, done = client_of(url).audio.transcriptions.create(model="whisper-1", file=SILENT_WAV, stream=True)
    assert ending(done.to_dict()) == CUT
    with realtime(url, audio={"input": {"transcription": {}}}) as call:
        part = {"type": "input_audio", "audio": b64(silence(200))}
        call.send("conversation.item.create", item={"type": "message", "role": "user", "content": [part]})
        assert call.next()["item"]["content"] == [{"type": "input_audio", "transcript": None}]
        assert ending(call.until("conversation.item.input_audio_transcription.completed")[-1]) == CUT


def calls_and_outputs(text):
    turns = json.loads(text)
    calls = [call["id"] for turn in turns for call in turn.get("tool_calls", ())]
    return calls, [turn["tool_call_id"] for turn in turns if turn["role"] == "tool"]


def test_a_call_that_was_cut_off_is_incomplete_and_never_seen_again(url):
    with realtime(url) as call:
        call.say("call")
        items = picked(call.respond(), "response.output_item.done", "item")
        assert [(item["arguments"], item["status"]) for item in items] == [(WHOLE, "completed"), (BROKEN, "incomplete")]
        outputs = [{"type": "function_call_output", "call_id": item["call_id"], "output": "Snow."} for item in items]
        for output in outputs:
            call.send("conversation.item.create", item=output)
        for fields in ({}, {"input": items + outputs}):
            (text,) = picked(call.respond(**fields), "response.output_text.done", "text")
            assert calls_and_outputs(text) == (["whole"], ["whole"])
    create = client_of(url).responses.create
    first = create(input="call")
    for history in ({"previous_response_id": first.id, "input": outputs[:1]}, {"input": first.output + outputs}):
        assert calls_and_outputs(create(**history).output_text) == (["whole"], ["whole"])


def test_a_calls_picture_may_have_low_detail(url):
    with realtime(url) as call:
        part = {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}", "detail": "low"}
        call.send("conversation.item.create", item={"type": "message", "role": "user", "content": [part]})
        (text,) = picked(call.respond(), "response.output_text.done", "text")
    assert json.loads(text)[-1] == "low"


def test_a_sessions_hints_do_not_fail_its_update(url):
    truncation = {"type": "retention_ratio", "retention_ratio": 0.5, "token_limits": {"post_instructions": 500}}
    hints = {"truncation": truncation, "include": ["item.input_audio_transcription.logprobs"]}
    hints["audio"] = {"input": {"noise_reduction": {"type": "near_field", "strength": 0.5}}}
    with realtime(url) as call:
        call.send("session.update", session={"instructions": "Be brief."} | hints)
        event = call.next()
        assert event["session"]["instructions"] == "Be brief."
        assert [each.split()[0] for each in event["warnings"]] == [
            "noise_reduction",
            "truncation.token_limits",
            "include",
        ]
        call.send("session.update", session={"truncation": truncation | {"retention_ratio": 2}})
        assert call.next()["error"]["param"] == "session.truncation.retention_ratio"


def test_there_is_no_call_to_join(url):
    with wire(f"{url}/v1/realtime?call_id=rtc_1") as socket:
        assert socket.next()["error"]["param"] == "call_id"
        with pytest.raises(ConnectionClosed, match="1008"):
            socket.next()


def test_fields_that_cannot_change_a_reply_do_not(url):
    client = client_of(url)
    mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    picture = f"data:image/png;base64,{PICTURE}"
    inert = {"stream_options": {"include_obfuscation": True}}

    def chat(marked, **fields):
        parts = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": picture}}]
        messages = [{"role": "user", "content": [part | marked for part in parts]}]
        reply = client.chat.completions.create(model="graph", messages=messages, **fields)
        return reply.choices[0].message.content, reply.warnings

    def respond(marked, **fields):
        parts = [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": picture}]
        reply = client.responses.create(
            input=[{"role": "user", "content": [part | marked for part in parts]}], **fields
        )
        return reply.output_text, reply.warnings

    assert chat(mark, prediction={"type": "content", "content": "Hello"}, **inert) == chat({})
    assert respond(mark, max_tool_calls=1, reasoning={"context": "auto", "mode": "standard"}, **inert) == respond({})
    assert respond({}, reasoning={"mode": "pro"})[1][0].startswith("reasoning.mode was not followed")


def test_a_tool_may_say_that_it_is_not_deferred(url):
    create = client_of(url).responses.create
    tool = {"type": "function", "name": "weather"}
    assert create(input="Hi", tools=[tool | {"defer_loading": False}]).output_text
    with pytest.raises(openai.BadRequestError, match="defer_loading"):
        create(input="Hi", tools=[tool | {"defer_loading": True}])


@pytest.mark.parametrize(
    ("turn", "text"),
    [
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"content": "Yes.", "reasoning": "Hmm."}, "Yes."),
        ({"content": None, "reasoning": "Hmm."}, ""),
    ],
)
def test_an_earlier_reply_is_read_as_what_it_said(url, turn, text):
    messages = [{"role": "assistant"} | turn, {"role": "user", "content": "Why?"}]
    reply = client_of(url).chat.completions.create(model="graph", messages=messages)
    assert json.loads(reply.choices[0].message.content)[0]["content"] == [{"type": "text", "text": text}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_spoken_reply_is_not_kept_if_the_client_says_so(speaking_url, stream):
    create = client_of(speaking_url).chat.completions.create
    asked = {"role": "user", "content": "3"}
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    reply = create(model="graph", messages=[asked], stream=stream, store=False, **spoken)
    parts = [chunk.choices[0].delta.audio for chunk in reply] if stream else [reply.choices[0].message.audio]
    parts = [part for part in parts if part]
    assert parts[-1].expires_at <= time.time()
    with pytest.raises(openai.BadRequestError, match="send its transcript"):
        create(model="graph", messages=[{"role": "assistant", "audio": {"id": parts[0].id}}, asked])
