"""Check a request against a pipeline, without any model, and turn it into stage inputs."""

import contextlib
import json
import secrets
from dataclasses import replace
from typing import Any

from omni.config import Config
from omni.errors import InvalidRequest, quote
from omni.graph.graph import Graph
from omni.graph.ports import Port
from omni.graph.route import FRONT, Route
from omni.graph.settings import effective, for_speech, merge_sampling, own_sampling, plain_sampling
from omni.graph.voices import REFERENCE, check_cloning, reference_inputs, resolve_voice
from omni.models.settings import ThinkerSettings
from omni.runtime.messages import Job
from omni.types import payload
from omni.types.payload import Payload
from omni.types.request import ASKS_NOTHING, MEDIA_INPUTS, Request, Turn
from omni.types.sampling import TextSampling


def admit(request: Request, graph: Graph, config: Config) -> tuple[Job, list[Payload]]:
    """The job, with no replicas chosen yet, and its packed inputs, chunk by chunk."""
    check_cloning(request, graph, config)
    voice = None if request.ref_audio or request.speaker_embedding else resolve_voice(request.voice, graph, config)
    alone = request.stage or request.chunks
    route, chunks = _alone(request, graph) if alone else _through(request, voice, graph, config)
    for name in effective(plain_sampling(request)) if route.thinker not in route.stages else ():
        raise InvalidRequest(f"{name} is meant for a thinker, and this request uses none; leave it out", name)
    if payload.size(chunks) > (most := config.limits.max_input_mb) * 2**20:
        raise InvalidRequest(f"the request is over {most:g} MB; send less or raise limits.max_input_mb")
    sampling = merge_sampling(request, graph, config)
    if request.timestamps:
        sampling[_timing_stage(graph, config)]["timestamps"] = True
    for name in route.stages:
        _check_choices(sampling[name], own_sampling(request, graph).get(name, {}), route.targets(name).keys() - {FRONT})
        if issubclass(graph[name].sampling, TextSampling) and (asked := sampling[name].get("adapter")):
            sampling[name]["adapter"] = _adapter(asked, config.settings(name, ThinkerSettings).adapters)
    thinker = graph[route.thinker] if route.thinker in route.stages else None
    if thinker and issubclass(thinker.sampling, TextSampling) and not thinker.outputs.get("text", Port()).detailed:
        _check_plain_text(thinker.name, sampling[thinker.name])
    if thinker and (graph.roles["talker"] in route.stages or "audio" in route.outputs.values()):
        sampling[thinker.name] |= for_speech(graph)
    edges = {f"{source}->{target}": (source, target) for source, target in route.edges if FRONT not in (source, target)}
    for name in set(request.taps) - edges.keys():
        raise InvalidRequest(f"this request has no edge {quote(name)}; it has: {', '.join(edges) or 'none'}", "taps")
    taps = frozenset(edges[name] for name in request.taps)
    job = Job(draw_seed(request), voice, sampling, route, {}, taps=taps, traced=request.trace)
    return replace(job, seed_given=request.seed is not None), chunks


def _adapter(asked: str, known: dict[str, str]) -> str:
    if asked not in known:
        raise InvalidRequest(f"unknown adapter {quote(asked)}; there are: {', '.join(known) or 'none'}", "adapter")
    return known[asked]


def _alone(request: Request, graph: Graph) -> tuple[Route, list[Payload]]:
    if not (request.stage and request.chunks) or request.messages or request.inputs:
        raise InvalidRequest("stage and chunks go together, in place of messages and inputs", "stage")
    route = graph.route_alone(request.stage, request.modalities)
    ports = graph.stages[request.stage].inputs
    given = {name for chunk in request.chunks for name in chunk}
    for name in given - ports.keys():
        raise InvalidRequest(
            f"stage {request.stage} has no input {quote(name)}; it takes: {', '.join(ports)}", "chunks"
        )
    for name in {name for name, port in ports.items() if not port.optional} - given:
        raise InvalidRequest(f"stage {request.stage} needs the input {quote(name)}", "chunks")
    try:
        chunks = [{name: ports[name].checked(name, value) for name, value in each.items()} for each in request.chunks]
        return route, payload.pack(chunks)
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"stage {request.stage}: input {error}", "chunks") from None


def _through(request: Request, voice: str | None, graph: Graph, config: Config) -> tuple[Route, list[Payload]]:
    inputs = _chat_inputs(request, graph, config) if request.messages else {}
    for name, value in request.inputs.items():
        if name in inputs:
            raise InvalidRequest(f"inputs.{name} is already given by messages; send one of them", "inputs")
        if name not in graph.inputs:
            known = ", ".join(graph.inputs)
            raise InvalidRequest(f"this pipeline has no input {quote(name)}; it takes: {known}", "inputs")
        inputs[name] = value
    if request.tools and not request.messages:
        raise InvalidRequest("tools need messages; add those or leave out tools", "tools")
    if not inputs:
        raise InvalidRequest("the request is empty; give it messages or inputs", "messages")

    wanted = request.modalities
    if wanted and "clips" in inputs and "transcript" in graph.outputs:
        wanted = [*wanted, "transcript"]  # it is made anyway
    clones = REFERENCE in graph.inputs and REFERENCE not in inputs
    route = graph.route([*inputs, *[REFERENCE] * clones], wanted)
    if clones and any(REFERENCE in ports for ports in route.targets(FRONT).values()):
        inputs |= reference_inputs(request, voice, graph, config)
        route = graph.route(inputs, wanted)
    return route, [_checked_inputs(inputs, graph, route)]


def _timing_stage(graph: Graph, config: Config) -> str:
    makers = [spec for spec in graph.stages.values() if "transcript" in spec.outputs]
    if not (makers and makers[-1].outputs["transcript"].detailed):
        problem = f"{config.served_name} does not tell when words were said; leave out timestamps"
        raise InvalidRequest(problem, "timestamps", "unsupported_parameter")
    return makers[-1].name


def _check_plain_text(stage: str, sampling: dict[str, Any]) -> None:
    """Refuse the settings that need a thinker that tells of its tokens, as the engine's do."""
    for name in ("logprobs", "n", "beam_width", "response_format", "logit_bias", "tool_choice"):
        if name in sampling and sampling[name] not in ASKS_NOTHING[name]:
            raise InvalidRequest(f"stage {stage} gives plain text, so it has no {name}; leave that out", name)


def draw_seed(request: Request) -> int:
    return secrets.randbits(52) if request.seed is None else request.seed  # 52 bits survive JSON


def _check_choices(merged: dict[str, Any], own: dict[str, Any], followers: set[str]) -> None:
    if merged.get("n", 1) > 1 and followers:
        problem = f"n above 1 gives several texts, and stage {min(followers)} takes one"
        raise InvalidRequest(f'{problem}; ask for modalities ["text"], or leave out n', "n")
    if merged.get("beam_width", 1) > 1 and own.get("temperature"):
        raise InvalidRequest("beam search does not sample; leave out temperature or beam_width", "temperature")


def _chat_inputs(request: Request, graph: Graph, config: Config) -> Payload:
    """`messages` with a bare {"type": KIND} for each media part, and the media in lists of their own."""
    if "messages" not in graph.inputs:
        return _last_message_inputs(request.messages[-1], graph, config)
    last = request.messages[-1]
    if last.role != "tool" and not any(part["type"] != "text" or part["text"].strip() for part in last.content):
        raise InvalidRequest("the last message is empty; give it text or audio", "messages")
    inputs: Payload = {"messages": []}
    if request.tools:
        inputs["tools"] = [tool.model_dump(exclude_none=True) for tool in request.tools]
    if "tools" not in graph.inputs and (
        request.tools or any(t.tool_calls or t.role == "tool" for t in request.messages)
    ):
        raise InvalidRequest(f"{config.served_name} takes no tools; leave them out", "tools", "unsupported_parameter")
    for turn in request.messages:
        parts = []
        for part in turn.content:
            kind = part["type"]
            if kind != "text":
                _check_taken(kind, graph, config)
                if turn.role != "user":
                    raise InvalidRequest(f"{kind} belongs in a user message, not the {turn.role}'s", "messages")
                inputs.setdefault(MEDIA_INPUTS[kind], []).append(part[kind])
            if kind == "image" and "details" in graph.inputs:
                inputs.setdefault("details", []).append(part.get("detail", "auto"))
            parts.append(part if kind == "text" else {"type": kind})
        role = "system" if turn.role == "developer" else turn.role
        inputs["messages"].append({"role": role, "content": parts, **_tool_fields(turn)})
    if config.system_prompt is not None and inputs["messages"][0]["role"] != "system":
        inputs["messages"].insert(0, {"role": "system", "content": [{"type": "text", "text": config.system_prompt}]})
    return inputs


def _last_message_inputs(turn: Turn, graph: Graph, config: Config) -> Payload:
    """For a pipeline that holds no conversation. It gets the last message's media, or else says its text."""
    inputs: Payload = {}
    for part in turn.content:
        if (kind := part["type"]) != "text":
            _check_taken(kind, graph, config)
            inputs.setdefault(MEDIA_INPUTS[kind], []).append(part[kind])
    if inputs:
        return inputs
    talker = graph.stages.get(graph.roles["talker"])
    if not (talker and "text" in talker.inputs):
        wanted = "audio" if "clips" in graph.inputs else f"inputs: {', '.join(graph.signature.inputs)}"
        raise InvalidRequest(f"{config.served_name} takes no messages of text, but {wanted}", "messages")
    if not (text := "\n".join(part["text"] for part in turn.content).strip()):
        raise InvalidRequest("the last message is empty; give it a text to say", "messages")
    return {"text": text}


def _check_taken(kind: str, graph: Graph, config: Config) -> None:
    if MEDIA_INPUTS[kind] not in graph.inputs:
        taken = ["text"] if {"messages", "text"} & set(graph.inputs) else []
        taken += [each for each, port in MEDIA_INPUTS.items() if port in graph.inputs]
        wanted = " and ".join(taken) or f"the inputs {', '.join(graph.signature.inputs)}"
        problem = f"{config.served_name} does not take {kind} input; send only {wanted}"
        raise InvalidRequest(problem + graph.hint(MEDIA_INPUTS[kind]), "messages", "unsupported_modality")


def _tool_fields(turn: Turn) -> dict[str, Any]:
    fields = turn.model_dump(include={"tool_calls", "tool_call_id", "name"}, exclude_none=True)
    for call in fields["tool_calls"]:
        # Templates write arguments as JSON themselves. What is not JSON stays as the model wrote it.
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            arguments = payload.pack(json.loads(call["function"]["arguments"]), depth=8)
            json.dumps(arguments, ensure_ascii=False).encode()
            call["function"]["arguments"] = arguments
    return {key: value for key, value in fields.items() if value}


def _checked_inputs(inputs: Payload, graph: Graph, route: Route) -> Payload:
    entries = route.targets(FRONT)
    # Messages may serve only to carry media, as when just the transcript is wanted.
    carriers = {"messages"} if inputs.keys() & MEDIA_INPUTS.values() else set()
    for name in inputs.keys() - carriers - frozenset().union(*entries.values()):
        raise InvalidRequest(f"{quote(name)} plays no part in the outputs asked for; leave it out", "inputs")
    packed: Payload = {}
    for stage, ports in entries.items():
        try:
            packed |= payload.pack({port: graph[stage].inputs[port].checked(port, inputs[port]) for port in ports})
        except (TypeError, UnicodeError) as error:
            raise InvalidRequest(f"stage {stage}: input {error}", "inputs") from None
    return packed
