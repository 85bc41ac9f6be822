"""What a grammar costs a step, and how well a thinker chooses tools: python -m benchmarks.formats [MODEL]

The questions and their expected calls were written and labelled by a model.
"""

import json
import sys
from statistics import median
from typing import Any

import omni
from deployments.bench.command import QUESTIONS
from omni.types.events import collect

TEXT = {"type": "string"}
PERSON = {"type": "object", "properties": {"name": TEXT, "age": {"type": "integer"}, "story": TEXT}}
PEOPLE = {"type": "array", "minItems": 8, "items": PERSON | {"required": list(PERSON["properties"])}}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": about,
            "parameters": {"type": "object", "properties": {key: TEXT}, "required": [key]},
        },
    }
    for name, about, key in [
        ("get_weather", "Tell the current weather in a city.", "city"),
        ("play_music", "Play a song or an artist.", "title"),
        ("get_stock_price", "Look up the share price of a company.", "company"),
    ]
]
CALLS = [
    ("What is the weather in Oslo?", 0, "Oslo"), ("Is it raining in Lima right now?", 0, "Lima"),
    ("How warm is it in Cairo today?", 0, "Cairo"), ("Do I need a coat in Dublin?", 0, "Dublin"),
    ("Play Yesterday.", 1, "Yesterday"), ("I want to hear some Mozart.", 1, "Mozart"),
    ("Put on Jingle Bells, please.", 1, "Jingle Bells"), ("Can you play something by Queen?", 1, "Queen"),
    ("What is Nokia's share price?", 2, "Nokia"), ("How much is Toyota stock now?", 2, "Toyota"),
    ("Look up the stock of Siemens.", 2, "Siemens"), ("Are Boeing shares up today?", 2, "Boeing"),
]  # fmt: skip


def step(pipeline: omni.Pipeline, rows: int, **fields: Any) -> float:
    fields |= {"max_tokens": 64, "modalities": ["text"], "trace": True}
    streams = [pipeline.stream(f"Describe {n + 8} people at length.", **fields) for n in range(rows)]
    reply, *_ = [collect(list(each)) for each in streams]
    return median(span.end - span.start for span in reply.trace.spans if span.kind == "step" and span.size == rows)


def cost(pipeline: omni.Pipeline) -> None:
    kinds = {
        "a schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": PEOPLE}}},
        "a regex": {"response_format": "([A-Za-z,]+ ){200}"},
    }
    for name, fields in kinds.items():
        for rows in (1, 8):
            turns = [(step(pipeline, rows, **fields), step(pipeline, rows)) for _ in range(6)][1:]
            held, free = (1000 * median(each) for each in zip(*turns, strict=True))
            print(f"{name}, {rows} rows: {held:.1f} ms against {free:.1f}, {held / free:.2f}x", flush=True)


def choices(pipeline: omni.Pipeline) -> None:
    fields = {"tools": TOOLS, "modalities": ["text"], "max_tokens": 64, "temperature": 0}
    for choice in ("auto", "required"):
        called = named = right = 0
        for question, tool, value in CALLS:
            reply = pipeline.generate(question, **fields, tool_choice=choice)
            for call in reply.tool_calls[:1] if reply.finish_reason == "tool_calls" else ():
                same = call.name == TOOLS[tool]["function"]["name"]
                called = called + 1
                named = named + same
                right += same and value.lower() in str(*json.loads(call.arguments).values()).lower()
        print(f"{choice}: of {len(CALLS)} that need a tool, {called} call one, {named} the right one, {right} rightly")
    needless = sum(bool(pipeline.generate(question, **fields).tool_calls) for question in QUESTIONS)
    print(f"auto: of {len(QUESTIONS)} that need none, {needless} call one")


if __name__ == "__main__":
    graph = omni.Graph([omni.load(*sys.argv[1:2] or ["lite"])["thinker"]])
    with omni.Pipeline(graph, runtime="local", overrides={"thinker.draft": "off"}) as thinker:  # one token a step
        cost(thinker)
        choices(thinker)
