"""Tool calls as each family writes them, and the turns that their templates take."""

import json

import pytest

from omni.engine.text.detokenizer import Release
from omni.engine.text.tool_calls import GRANITE, HERMES, MISTRAL, PHI, CallSplitter, ParsedCall
from omni.engine.text.turns import alternating, for_trained

PARAMETERS = {"properties": {"city": {"$ref": "#/$defs/City"}, "days": {"type": "integer"}}}
PARAMETERS["$defs"] = {"City": {"enum": ["10"]}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
LIST = '[{"name": "weather", "arguments": {"city": "10", "days": 2}}, {"name": "time", "arguments": {}}]'
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\n10\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>"
)


def split(format, reply, size):
    splitter = CallSplitter(format=format, tools=TOOLS)
    pieces = [Release([at], reply[at : at + size]) for at in range(0, len(reply), size)]
    out = [*(each for piece in pieces for each in splitter.push(piece)), *splitter.flush()]
    text = "".join(each.text for each in out if isinstance(each, Release))
    return text, [each for each in out if isinstance(each, ParsedCall)]


@pytest.mark.parametrize("size", [1, 7, 999])
@pytest.mark.parametrize(
    ("format", "calls"),
    [
        (MISTRAL, f"[TOOL_CALLS] {LIST}"),
        (MISTRAL, '[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{"city": "10", "days": 2}[TOOL_CALLS]time[ARGS]{}'),
        (PHI, f"<|tool_call|>{LIST}<|/tool_call|>"),
        (PHI, f"<|tool_call|>{LIST}<|/tool_call|>".replace("}}, ", "}}]<|/tool_call|><|tool_call|>[")),
        (GRANITE, f"<|tool_call|>{LIST}"),
        (HERMES, XML),
    ],
)
def test_two_calls_are_taken_out_of_a_reply(format, calls, size):
    text, found = split(format, f"One moment.{calls}", size)
    assert text == "One moment."
    assert [{"name": call.name, "arguments": json.loads(call.arguments)} for call in found] == json.loads(LIST)


@pytest.mark.parametrize(("format", "reply"), [(GRANITE, f"<|tool_call|>{LIST[:50]}"), (HERMES, XML[:80])])
def test_a_call_that_is_cut_off_does_not_pass_for_a_whole_one(format, reply):
    _, (call,) = split(format, reply, 3)
    assert call.name == "weather"
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)


def test_mistral_gets_ids_of_nine_characters_that_still_match():
    call = {"id": "call_0123456789abcdef", "function": {"name": "time", "arguments": {}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "Noon", "tool_call_id": call["id"]})
    asked, answered = for_trained(turns, TOOLS, MISTRAL, "tool_calls")
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert len(answered["tool_call_id"]) == 9


def test_phi_reads_its_tools_in_the_system_turn():
    system, _ = for_trained([{"role": "user", "content": "Hi"}], TOOLS, PHI, "")
    assert json.loads(system["tools"]) == [TOOLS[0]["function"]]


def test_a_strict_template_gets_turns_that_alternate():
    turns = [("system", "a"), ("assistant", "b"), ("user", "c"), ("system", "d"), ("user", "e")]
    mended = alternating([{"role": role, "content": content} for role, content in turns])
    expected = [("system", "a"), ("user", ""), ("assistant", "b"), ("user", "c\n\nd\n\ne")]
    assert [(turn["role"], turn["content"]) for turn in mended] == expected


def test_a_question_right_after_a_tools_result_gets_a_turn_between():
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "tool", "user")]
    assert [turn["role"] for turn in alternating(turns)] == ["user", "assistant", "tool", "assistant", "user"]


def test_mistral_nemo_keeps_its_system_prompt_when_it_answers_a_result():
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant", "tool")]
    question, *_ = for_trained(turns, TOOLS, MISTRAL, "tool_calls {% if loop.last and system_message is defined %}")
    assert question == {"role": "user", "content": "system\n\nuser"}
