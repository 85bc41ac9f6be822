"""Check a request against a pipeline, without any model, and turn it into stage inputs."""

import hashlib
import secrets
from dataclasses import replace
from typing import Any

from omni.config import Config
from omni.errors import InvalidRequest, quote
from omni.graph.chat import chat_inputs
from omni.graph.graph import Edge, Graph
from omni.graph.ports import Port
from omni.graph.protocol import StageSpec
from omni.graph.route import FRONT, Route, find_route, route_alone
from omni.graph.sampling import effective, for_speech, merge_sampling, own_sampling, plain_sampling
from omni.graph.voices import REFERENCE, check_cloning, reference_inputs, resolve_voice
from omni.models.settings import ThinkerSettings
from omni.runtime.messages import Job
from omni.types import payload
from omni.types.caller import current_caller
from omni.types.payload import Payload
from omni.types.request import ASKS_NOTHING, MEDIA_INPUTS, Request
from omni.types.sampling import TextSampling

_NEED_TOKENS = ("logprobs", "n", "beam_width", "response_format", "logit_bias", "tool_choice")


def admit(request: Request, graph: Graph, config: Config) -> tuple[Job, list[Payload]]:
    """The job, with no replicas chosen yet, and its packed inputs, chunk by chunk."""
    check_cloning(request, graph, config)
    brings_voice = request.ref_audio or request.speaker_embedding
    voice = None if brings_voice else resolve_voice(request.voice, graph, config)
    if request.stage or request.chunks:
        route, chunks = _one_stage(request, graph)
    else:
        route, chunks = _whole_graph(request, voice, graph, config)
    duplex = {name for name in route.stages if graph[name].duplex}
    if request.open:  # a later stage gets nothing to accept until the caller, who waits for that, has sent some
        route = replace(route, must_accept=frozenset(route.targets(FRONT).keys() | duplex))
    limit = config.limits.max_input_mb
    if payload.size(chunks) > limit * 2**20:
        raise InvalidRequest(f"the request is over {limit:g} MB; send less or raise limits.max_input_mb")
    job = Job(
        seed=draw_seed(request),
        seed_given=request.seed is not None,
        voice=voice,
        sampling=_sampling(request, route, graph, config),
        route=route,
        replicas={},
        taps=_taps(request, route),
        traced=request.trace,
        open=_open_ports(request, route, graph),
        cache_salt=_cache_salt(request),
        resumable=not (request.open and duplex),
    )
    return job, chunks


def draw_seed(request: Request) -> int:
    return secrets.randbits(52) if request.seed is None else request.seed  # 52 bits survive JSON


def _cache_salt(request: Request) -> bytes:
    salts = (current_caller.get().name, request.cache_salt)
    return hashlib.sha256(ascii(salts).encode()).digest() if any(salts) else b""


def _whole_graph(request: Request, voice: str | None, graph: Graph, config: Config) -> tuple[Route, list[Payload]]:
    inputs = chat_inputs(request, graph, config) if request.messages else {}
    for name, value in request.inputs.items():
        if name in inputs:
            raise InvalidRequest(f"inputs.{name} is already given by messages; send one of them", "inputs")
        if name not in graph.inputs:
            known = ", ".join(graph.inputs)
            raise InvalidRequest(f"this pipeline has no input {quote(name)}; it takes: {known}", "inputs")
        inputs[name] = value
    for name in request.open:
        if name in inputs:
            raise InvalidRequest(f"{name} is both given and open; send its first piece with the others", "open")
        if not graph.can_stay_open(name):
            known = ", ".join(filter(graph.can_stay_open, graph.inputs)) or "none"
            raise InvalidRequest(
                f"this pipeline has no input {quote(name)} that can stay open; it has: {known}", "open"
            )
    if request.tools and not request.messages:
        raise InvalidRequest("tools need messages; add those or leave out tools", "tools")
    if not (inputs or request.open):
        raise InvalidRequest("the request is empty; give it messages or inputs", "messages")

    wanted = request.modalities
    if wanted and "clips" in inputs and "transcript" in graph.outputs:
        wanted = [*wanted, "transcript"]  # it is made anyway
    if REFERENCE in graph.inputs and REFERENCE not in inputs:
        with_reference = find_route(graph, [*inputs, *request.open, REFERENCE], wanted)
        if any(REFERENCE in ports for ports in with_reference.targets(FRONT).values()):
            inputs |= reference_inputs(request, voice, graph, config)
    route = find_route(graph, [*inputs, *request.open], wanted)

    packed: Payload = {}
    for stage, ports in route.targets(FRONT).items():
        packed |= _packed(graph[stage], {port: inputs[port] for port in ports & inputs.keys()}, "inputs")
    unused = inputs.keys() - packed.keys()
    if inputs.keys() & MEDIA_INPUTS.values():
        unused.discard("messages")  # they may serve only to carry media, as when just the transcript is wanted
    if unused:
        raise InvalidRequest(f"{quote(min(unused))} plays no part in the outputs asked for; leave it out", "inputs")
    return route, [packed]


def _open_ports(request: Request, route: Route, graph: Graph) -> dict[str, Port]:
    ports = {}
    for name in request.open:
        stages = route.open_stages([name])
        if not stages:
            raise InvalidRequest(f"{quote(name)} plays no part in the outputs asked for; leave it out", "open")
        for stage in stages:
            ports[name] = graph[stage].inputs[name]
            if not ports[name].stream:
                raise InvalidRequest(f"stage {stage} needs {name} whole; give it in inputs", "open")
            if request.messages and "messages" not in graph[stage].inputs:
                raise InvalidRequest(f"open {name} would be no part of the messages; leave out one of them", "open")
    return ports


def _one_stage(request: Request, graph: Graph) -> tuple[Route, list[Payload]]:
    if not (request.stage and request.chunks) or request.messages or request.inputs or request.open:
        raise InvalidRequest("stage and chunks go together, in place of messages, inputs and open", "stage")
    route = route_alone(graph, request.stage, request.modalities)
    spec = graph[request.stage]
    given = {name for chunk in request.chunks for name in chunk}
    if unknown := given - spec.inputs.keys():
        problem = f"stage {spec.name} has no input {quote(min(unknown))}; it takes: {', '.join(spec.inputs)}"
        raise InvalidRequest(problem, "chunks")
    if missing := {name for name, port in spec.inputs.items() if not port.optional} - given:
        raise InvalidRequest(f"stage {spec.name} needs the input {quote(min(missing))}", "chunks")
    return route, [_packed(spec, chunk, "chunks") for chunk in request.chunks]


def _packed(spec: StageSpec, values: Payload, param: str) -> Payload:
    try:
        return payload.pack({port: spec.inputs[port].checked(port, value) for port, value in values.items()})
    except (TypeError, UnicodeError) as error:
        raise InvalidRequest(f"stage {spec.name}: input {error}", param) from None


def _sampling(request: Request, route: Route, graph: Graph, config: Config) -> dict[str, dict[str, Any]]:
    """By stage: the fields that the request and the config set, and those that the route implies."""
    plain = effective(plain_sampling(request))
    if plain and graph.thinker not in route.stages:
        name = min(plain)
        raise InvalidRequest(f"{name} is meant for a thinker, and this request uses none; leave it out", name)
    sampling = merge_sampling(request, graph, config)
    own = own_sampling(request, graph)
    for name in route.stages:
        _check_choices(sampling[name], own.get(name, {}), route.targets(name).keys() - {FRONT})
        if issubclass(graph[name].sampling, TextSampling) and (asked := sampling[name].get("adapter")):
            sampling[name]["adapter"] = _adapter(asked, config.settings(name, ThinkerSettings).adapters)
    if graph.thinker in route.stages:
        _check_token_settings(graph[graph.thinker], sampling[graph.thinker])
        if graph.roles["talker"] in route.stages or "audio" in route.outputs.values():
            sampling[graph.thinker] |= for_speech(graph)
    if request.timestamps:
        listener = graph.producer("transcript")
        if not (listener and graph[listener[0]].outputs["transcript"].detailed):
            problem = f"{config.served_name} does not tell when words were said; leave out timestamps"
            raise InvalidRequest(problem, "timestamps", "unsupported_parameter")
        sampling[listener[0]]["timestamps"] = True
    return sampling


def _check_choices(merged: dict[str, Any], own: dict[str, Any], downstream: set[str]) -> None:
    if merged.get("n", 1) > 1 and downstream:
        problem = f"n above 1 gives several texts, and stage {min(downstream)} takes one"
        raise InvalidRequest(f'{problem}; ask for modalities ["text"], or leave out n', "n")
    if merged.get("beam_width", 1) > 1 and own.get("temperature"):
        raise InvalidRequest("beam search does not sample; leave out temperature or beam_width", "temperature")


def _check_token_settings(thinker: StageSpec, sampling: dict[str, Any]) -> None:
    """Some settings need a thinker that reports its tokens, as the engine's do."""
    if issubclass(thinker.sampling, TextSampling) and not thinker.outputs.get("text", Port()).detailed:
        for name in _NEED_TOKENS:
            if name in sampling and sampling[name] not in ASKS_NOTHING[name]:
                problem = f"stage {thinker.name} gives plain text, so it has no {name}; leave that out"
                raise InvalidRequest(problem, name)


def _adapter(asked: str, known: dict[str, str]) -> str:
    if asked not in known:
        raise InvalidRequest(f"unknown adapter {quote(asked)}; there are: {', '.join(known) or 'none'}", "adapter")
    return known[asked]


def _taps(request: Request, route: Route) -> frozenset[Edge]:
    edges = {f"{source}->{target}": (source, target) for source, target in route.edges if FRONT not in (source, target)}
    if unknown := set(request.taps) - edges.keys():
        known = ", ".join(edges) or "none"
        raise InvalidRequest(f"this request has no edge {quote(min(unknown))}; it has: {known}", "taps")
    return frozenset(edges[name] for name in request.taps)
