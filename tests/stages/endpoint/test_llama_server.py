"""`thinker.url` against a real llama-server. transformers, on the same weights and chat template, is the oracle."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import omni
from stages.cascade import LITE
from stages.endpoint.turns import CONTINUE, NO_RESULT
from tests.deployments.servers import client_of, served
from tests.stages.endpoint import llama_server
from tests.stages.endpoint.test_endpoint import KEY, calling, chat_turn, proxy_to, result, voiced
from tests.support import program

pytestmark = pytest.mark.slow

CONTEXT = 256
QUESTION = "What is the capital of France?"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
CITY |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "clock")]
# The model's own template knows neither tools nor thinking. This one has them in Qwen3's form.
TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}{{ ' ' + tool.function.name }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- (call.function.arguments | tojson) + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    command = program("llama-server")
    path = tmp_path_factory.mktemp("llama") / "model.gguf"
    torch.set_num_threads(1)  # the server needs a core too
    model = AutoModelForCausalLM.from_pretrained(LITE.thinker, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(LITE.thinker, chat_template=TEMPLATE)

    def expected(messages, count, repetition_penalty=1.0, **options):
        """The text, and the tokens of the prompt and of the reply."""
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", **options)
        made = model.generate(**prompt, max_new_tokens=count, do_sample=False, repetition_penalty=repetition_penalty)
        reply = made[0, (length := prompt["input_ids"].shape[1]) :]
        return tokenizer.decode(reply, skip_special_tokens=True), length, len(reply)

    llama_server.write_gguf(model, tokenizer, path)
    with llama_server.running(command, path, CONTEXT, KEY) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMA_KEY", KEY)
        with proxy_to(url, api_key_env="LLAMA_KEY", sampling={"temperature": 0}) as pipeline:
            yield SimpleNamespace(
                url=url,
                pipeline=pipeline,
                generate=pipeline.generate,
                expected=expected,
                end_token=tokenizer.eos_token_id,
            )
    path.unlink()


def facts(reply):
    return reply.text, reply.usage.prompt_tokens, reply.usage.completion_tokens


def test_a_spoken_reply_and_its_usage(real):
    reply = real.generate(QUESTION, max_tokens=8)
    assert facts(reply) == real.expected([chat_turn("user", QUESTION)], 8)
    assert "Paris" in voiced(reply)
    assert (reply.finish_reason, reply.warnings) == ("length", ())
    assert real.generate(QUESTION, max_tokens=1).usage.cached_tokens == reply.usage.prompt_tokens - 1


def test_the_repetition_penalty_arrives(real):
    messages = [chat_turn("user", QUESTION)]
    penalised = facts(real.generate(QUESTION, max_tokens=6, repetition_penalty=2))
    assert penalised == real.expected(messages, 6, repetition_penalty=2.0)
    assert penalised != real.expected(messages, 6)


def test_thinking_can_be_turned_off(real):
    reply = real.generate(QUESTION, max_tokens=4, reasoning=False)
    assert facts(reply) == real.expected([chat_turn("user", QUESTION)], 4, enable_thinking=False)


def test_only_a_given_seed_repeats_a_reply(real):
    def sample(**seed):
        return real.generate("Say a word.", temperature=5, max_tokens=6, **seed).text

    assert sample(seed=1) == sample(seed=1)
    assert sample() != sample()


def test_a_conversation_that_ends_with_two_turns_of_the_assistant(real):
    messages = [chat_turn("user", "Hi"), calling("a"), chat_turn("assistant", "Hello.")]
    call = {"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    whole = [messages[0], messages[1] | call, result("a", NO_RESULT), messages[2], chat_turn("user", CONTINUE)]
    assert facts(real.generate(messages=messages, max_tokens=4)) == real.expected(whole, 4)


def test_a_named_tool_is_called_and_none_is_with_none(real):
    # llama.cpp lets text come before a required call, and so small a model needs an example to begin one.
    example = {"id": "a", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    question = chat_turn("user", "Weather in Oslo?")
    messages = [question, chat_turn("assistant", "") | {"tool_calls": [example]}, result("a", "Snow"), question]
    named = {"type": "function", "function": {"name": "clock"}}
    reply = real.generate(messages=messages, tools=TOOLS, tool_choice=named, parallel_tool_calls=False, max_tokens=60)
    assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("clock", {"city": "Oslo"})], (
        reply
    )
    assert reply.finish_reason == "tool_calls"
    reply = real.generate(messages=[question], tools=TOOLS, tool_choice="none", max_tokens=4)
    assert facts(reply) == real.expected([question], 4)


def test_a_schema_with_no_name(real):
    format = {"type": "json_schema", "json_schema": {"schema": CITY}}
    reply = real.generate("Name a city in Italy.", response_format=format, max_tokens=40)
    jsonschema.validate(json.loads(reply.text), CITY)


def test_the_end_of_its_context(real):
    with pytest.raises(omni.InvalidRequest) as refusal:
        real.generate("word " * CONTEXT)
    assert refusal.value.code == "context_length_exceeded"
    endless = {"sampling": {"thinker": {"logit_bias": {real.end_token: -100}}}}
    with served(real.pipeline) as url:
        cut = client_of(url).responses.create(input="word " * (CONTEXT - 20), extra_body=endless)
    assert (cut.status, cut.usage.total_tokens) == ("incomplete", CONTEXT)


def test_a_missing_key(real):
    with (
        proxy_to(real.url) as pipeline,
        pytest.raises(omni.StageError, match="answered 401; check the key"),
    ):
        pipeline.generate("Hi")
