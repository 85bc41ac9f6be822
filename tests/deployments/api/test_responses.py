"""/v1/responses with the stock client. Chat is the oracle for the words, and the SDK's types for the shapes."""

import json
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import omni
from deployments.openai.responses import route
from omni.types.sampling import TextSampling
from tests.deployments.servers import client_of, served

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": True}
QUESTION = "What is the capital of France?"


def streamed(url, **body):
    text = httpx.post(f"{url}/v1/responses", json=body | {"stream": True}, timeout=60, trust_env=False).text
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    assert [EVENT.validate_python(each).sequence_number for each in events] == list(range(len(events)))
    return events


def kinds(events):
    return [each["type"].removeprefix("response.") for each in events if each["type"] != "response.output_text.delta"]


def test_text_equals_chats_whole_streamed_and_continued(lite_url):
    client = client_of(lite_url)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    chat = client.chat.completions.create(model="gpt-4.1", messages=messages)
    fields = {"model": "gpt-5", "instructions": "Be brief.", "reasoning": {"effort": "none"}}
    whole = client.responses.create(**fields, input=QUESTION, text={"verbosity": "low"})
    Response.model_validate(whole.to_dict())
    assert (whole.output_text, whole.status) == (chat.choices[0].message.content, "completed")
    assert whole.usage.total_tokens == chat.usage.total_tokens
    assert [each.split()[0] for each in whole.warnings] == ["text.verbosity"]

    events = streamed(lite_url, **fields, input=QUESTION, include=["message.output_text.logprobs"])
    assert "".join(each.get("delta", "") for each in events) == whole.output_text == events[-4]["text"]
    assert "".join(each["token"] for each in events[-4]["logprobs"]) == whole.output_text
    assert kinds(events) == [
        "created", "in_progress", "output_item.added", "content_part.added", "output_text.done", "content_part.done",
        "output_item.done", "completed",
    ]  # fmt: skip

    more = {"role": "user", "content": "And of Spain?"}
    chat = client.chat.completions.create(
        model="lite", messages=[*messages, chat.choices[0].message, more], max_tokens=4
    )
    for history in (
        {"previous_response_id": events[-1]["response"]["id"], "input": [more]},
        {"input": [messages[1], *whole.output, more]},
    ):
        again = client.responses.create(**fields, **history, max_output_tokens=4)
        assert (again.output_text, again.usage.input_tokens) == (
            chat.choices[0].message.content,
            chat.usage.prompt_tokens,
        )
        assert (again.status, again.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_call_its_output_and_a_parsed_answer_on_a_thinker_with_no_tools_of_its_own(lite_url):
    class Answer(pydantic.BaseModel):
        sky: Literal["sunny", "snowing"]

    choice = {"type": "function", "name": "weather"}
    events = streamed(lite_url, input="What is the weather in Oslo?", tools=[WEATHER], tool_choice=choice)
    assert kinds(events)[2:5] == ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done"]
    (call,) = (first := events[-1]["response"])["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "It is snowing."}
    parse = client_of(lite_url).responses.parse
    answer = parse(model="lite", previous_response_id=first["id"], input=[result], text_format=Answer)
    assert answer.output_parsed == Answer(sky="snowing")


def test_thinking_is_an_item_of_its_own(lite_url, lite):
    from transformers import AutoTokenizer

    from stages.cascade import LITE

    forced = AutoTokenizer.from_pretrained(LITE.thinker).encode("<think>\nHmm.\n</think>\n\nYes.<|im_end|>")
    events = streamed(
        lite_url, input="Hi", reasoning={"effort": "low"}, sampling={"thinker": {"forced_tokens": forced}}
    )
    done = events[-1]["response"]
    assert [(item["type"], item["content"][0]["text"].strip()) for item in done["output"]] == [
        ("reasoning", "Hmm."),
        ("message", "Yes."),
    ]
    assert "reasoning.effort" in done["warnings"][0]
    assert done["usage"]["output_tokens_details"]["reasoning_tokens"]


@omni.stage(
    inputs={"messages": "list", "images": omni.Port("list", optional=True)},
    outputs={"text": "text"},
    sampling=TextSampling,
)
def thinker(messages, task, images=()):
    yield json.dumps([[part.get("text", part["type"]) for part in turn["content"]] for turn in messages] + list(images))
    if "fail" in str(messages):
        raise ValueError("as asked")


@pytest.fixture(scope="module")
def url():
    with omni.Pipeline(omni.Graph([thinker]), runtime="local") as pipeline, served(pipeline) as address:
        yield address


def test_pictures_arrive_and_only_what_is_stored_can_be_continued(url, monkeypatch):
    create = client_of(url).responses.create
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
    first = create(
        input=[{"role": "user", "content": [{"type": "input_text", "text": "See"}, picture]}], instructions="I"
    )
    assert json.loads(first.output_text) == [["I"], ["See", "image"], {"base64": "AAAA"}]
    second = json.loads(create(input="Again", previous_response_id=first.id).output_text)
    assert second == [["See", "image"], [first.output_text], ["Again"], {"base64": "AAAA"}]
    monkeypatch.setattr(route, "MAX_HISTORY", 1000)
    large = create(input="a" * 1000)
    assert "not stored" in large.warnings[0]
    for lost in (large.id, create(input="Hi", store=False).id):
        with pytest.raises(openai.BadRequestError, match="whole conversation") as refusal:
            create(input="Hi", previous_response_id=lost)
        assert refusal.value.code == "previous_response_not_found"


def test_a_failure_ends_the_stream_with_its_cause(url):
    failed = streamed(url, input="fail")[-1]
    assert failed["type"] == "response.failed"
    assert "as asked" in failed["response"]["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"tools": [{"type": "web_search"}]}, 400, "'web_search' are not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, 400, "'item_reference' are not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, 400, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "/etc/hosts"}]}]}, 400, "URL"),
        ({"input": [{"type": "function_call", "name": "f"}]}, 400, "needs call_id"),
        ({"metadata": {"a": "b" * 513}}, 400, "metadata"),
        ({"sampling": {"thinker": {"n": 2}}}, 400, "one reply"),
        ({"input": []}, 400, "input is empty"),
        ({"background": True}, 400, "background is not supported"),
        ({"text": {"format": {"type": "json_object"}}}, 400, "has no text.format"),
        ({"model": "llama"}, 404, "unknown model"),
    ],
)
def test_refusals(url, fields, status, message):
    answer = httpx.post(f"{url}/v1/responses", json={"input": "Hi", "stream": True} | fields, trust_env=False)
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]
