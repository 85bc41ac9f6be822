"""What a controller works with: it submits calls to stages, and says what reaches the caller."""

import asyncio
import contextlib
import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from omni.client.shaping import Shaper
from omni.client.stream import Stream
from omni.config import Config
from omni.control.call import Call
from omni.control.speaker import Utterance, Utterances
from omni.errors import OmniError, Overloaded
from omni.graph.graph import Graph
from omni.graph.route import speaks_open_text
from omni.graph.sampling import for_speech, own_sampling
from omni.runtime.front.active import ActiveRequest
from omni.runtime.front.admission import admit, draw_seed
from omni.runtime.front.events import EVENT_BYTES
from omni.runtime.front.router import Router
from omni.types import payload
from omni.types.events import (
    AudioDelta,
    Choice,
    Done,
    Ending,
    Event,
    ReasoningDelta,
    Reply,
    TensorDelta,
    TextDelta,
    Timings,
    Transcript,
)
from omni.types.request import PLAIN_FIELDS, Request, as_request
from omni.types.values import Usage

MAX_CALLS_AT_ONCE = 64
MAX_CALLS = 4096


class Run:
    """One request under a controller. Text passed to `send` or `say` is spoken if the request asks for audio."""

    def __init__(
        self,
        request: Request,
        defaults: Mapping[str, Mapping[str, Any]],
        active: ActiveRequest,
        router: Router,
        graph: Graph,
        config: Config,
        start_inner: Callable[[str, Request], Stream] | None = None,
    ) -> None:
        """`start_inner` runs a call under the request's own controller, if this is the config's."""
        self.request = request
        self._defaults = defaults
        self._active = active
        self._router = router
        self._graph = graph
        self._config = config
        self._start_inner = start_inner
        self._seed = draw_seed(request)
        self._wanted = request.modalities or graph.outputs
        self._calls: list[Call] = []
        self._first: dict[type, float] = {}
        self._ending = Ending("stop")
        self._utterances = Utterances(speaks_open_text(graph))
        self._samples = 0
        self._speech_cut = False
        self._warnings: dict[str, None] = {}
        self._unsent = set(self._wanted) - {"text", "audio", "transcript"}

    def submit(self, stage: str, /, **fields: Any) -> Call:
        """Start a call that ends at a stage, or at the one with that role: the caller's request with `fields` on top.

        Give `messages` or `inputs` to replace what the caller sent. Each call gets the next seed.
        """
        if len(self._calls) >= MAX_CALLS or sum(call.running for call in self._calls) >= MAX_CALLS_AT_ONCE:
            raise Overloaded(f"a controller may run {MAX_CALLS_AT_ONCE} tasks at once, and {MAX_CALLS} in all")
        request = self._request(
            len(self._calls), {"modalities": self._graph.outputs_of(self._graph.stage_name(stage))} | fields
        )
        if self._start_inner and self._graph.stage_name(stage) == self._graph.thinker:
            stream = self._start_inner(self._new_id(), request)
        else:
            stream = self._start(request)
        stream._shaper = Shaper(request.stream_step)
        self._active.mailbox.meter.calls.append(stream._mailbox.meter)
        call = Call(stream, draw_seed(request), self._active.mailbox.accept, partial(self.submit, stage, **fields))
        self._calls.append(call)
        return call

    def send(self, output: Event | Choice) -> None:
        """Pass on one of a call's events, or a whole Reply or Choice."""
        if isinstance(output, Choice):
            if isinstance(output, Reply) and output.transcript is not None:
                timed = output.transcripts if self.request.timestamps else ()
                for transcript in timed or [Transcript("", 0, output.transcript)]:
                    self._put(transcript)
            if output.reasoning:
                self._put(ReasoningDelta("", 0, output.reasoning), len(output.reasoning))
            self._say(
                TextDelta("", 0, output.text, output.tokens, output.logprobs),
                False,
                voiced=bool(getattr(output, "audio", None)),
            )
            for call in output.tool_calls:
                self._put(replace(call, choice=0))
            if isinstance(output, Reply):
                self._warnings |= dict.fromkeys(output.warnings)
                for name, value in output.outputs.items():
                    self._put(TensorDelta("", 0, name, value))
                if output.audio:
                    self.send(AudioDelta("", 0, output.audio.samples, output.audio.sample_rate, 0, 0))
            self._ending = Ending(output.finish_reason, output.cumulative_logprob)
        elif isinstance(output, Done):
            self._warnings |= dict.fromkeys(output.warnings)
            self._ending = replace(
                output.endings[0] if output.endings else self._ending, finish_reason=output.finish_reason
            )
        elif isinstance(output, TextDelta):
            self._say(replace(output, choice=0), more=True)
        elif isinstance(output, ReasoningDelta):
            self._put(replace(output, choice=0), len(output.text))
        elif isinstance(output, AudioDelta):
            if self._active.nested and "audio" not in self._wanted:
                return  # the config's controller speaks what it lets through
            offset = self._samples
            self._samples = self._samples + len(output.samples)
            self._put(replace(output, offset=offset), output.samples.nbytes)
        elif isinstance(output, Event):
            self._put(output, payload.size(getattr(output, "value", None)))
        else:
            raise TypeError(f"send takes an event or a reply, not {type(output).__name__}; for a string use say")

    def say(self, text: str, *, more: bool = False) -> None:
        """Add text to the reply. With `more`, what follows is spoken in one breath with it."""
        self._say(TextDelta("", 0, text), more)

    def _say(self, delta: TextDelta, more: bool, voiced: bool = False) -> None:
        if (delta.text or delta.tokens) and "text" in self._wanted:
            if not own_sampling(self.request, self._graph).get(self._graph.thinker, {}).get("logprobs"):
                delta = replace(delta, logprobs=())  # the controller's own business
            self._put(delta, len(delta.text))
        if "audio" in self._wanted:
            self._utterances.add("" if voiced else delta.text, more)

    async def _say_open_text(self) -> None:
        """The controller of a request whose open text the talker cannot take as it comes."""
        pieces: asyncio.Queue[payload.Payload | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        self._active.on_input = lambda piece: loop.call_soon_threadsafe(pieces.put_nowait, piece)
        self._active.mailbox.accept()
        while (piece := await pieces.get()) is not None:
            self.say(piece["text"], more=True)
            if pieces.empty():
                await self._utterances.queue.join()
                self._active.open_input.behind = 0

    def _put(self, event: Event, size: int = 0) -> None:
        if isinstance(event, TensorDelta):
            self._unsent.discard(event.name)
        self._first.setdefault(type(event), time.monotonic() - self._active.started)
        self._active.mailbox.usage = _total(call._stream.usage for call in self._calls)
        self._active.last_event_at = time.monotonic()
        self._active.mailbox.accept()
        self._active.mailbox.put(replace(event, request_id=self._active.id), size + EVENT_BYTES)
        self._router.check_unread(self._active)

    def _request(self, number: int, fields: dict[str, Any]) -> Request:
        sampling = {self._graph.stage_name(stage): dict(values) for stage, values in self._defaults.items()}
        call = Request(**fields)
        for layer in (self.request, call):
            for stage, values in own_sampling(layer, self._graph).items():
                sampling[stage] = sampling.get(stage, {}) | values
        for stage, values in own_sampling(self.request, self._graph).items():
            if isinstance(values.get("seed"), int) and "seed" not in own_sampling(call, self._graph).get(stage, {}):
                sampling[stage]["seed"] = _later(values["seed"], number)
        if "audio" in self._wanted and (spoken := for_speech(self._graph)):
            sampling[self._graph.thinker] = sampling.get(self._graph.thinker, {}) | spoken
        base: dict[str, Any] = {"seed": _later(self._seed, number), "open": []}
        if fields.keys() & {"messages", "inputs"}:
            base |= {"messages": [], "inputs": {}, "tools": []}
        settled = dict.fromkeys([*PLAIN_FIELDS, "id", "controller"]) | {"sampling": sampling}
        return as_request(self.request, **base | fields | settled)

    def _new_id(self) -> str:
        return f"{self._active.id} {uuid.uuid4().hex[:8]}"  # no caller's id has a space

    def _start(self, request: Request) -> Stream:
        job, inputs = admit(request, self._graph, self._config)
        job = replace(job, seed_given=self.request.seed is not None)  # each call has one, drawn or not
        active = self._router.submit(self._new_id(), job, inputs, request, nested=True)
        return Stream._of(active, self._router)

    async def _speak(self) -> None:
        for number in itertools.count():
            if (utterance := await self._utterances.queue.get()) is None:
                return
            stream = self._start(await self._speech_request(number, utterance))
            stream._awaited = True
            async with stream as events:
                sending = asyncio.create_task(self._send_text(stream, utterance))
                try:
                    async for event in events:
                        if isinstance(event, AudioDelta):
                            self.send(replace(event, text_end=utterance.start + event.text_end))
                        elif isinstance(event, Done):
                            self._speech_cut |= event.finish_reason == "length"
                            self._warnings |= dict.fromkeys(event.warnings)
                finally:
                    sending.cancel()
            self._utterances.queue.task_done()

    async def _speech_request(self, number: int, utterance: Utterance) -> Request:
        fields: dict[str, Any] = {"inputs": {}, "open": ["text"], "modalities": ["audio"], "n": 1, "beam_width": 1}
        if not self._utterances.stays_open:
            fields |= {"inputs": {"text": "".join([piece async for piece in utterance.text()])}, "open": []}
        # A thinker that takes the text as its reply says the first part in the conversation's context.
        if any({"text", "messages"} <= spec.inputs.keys() for spec in self._graph.stages.values()):
            context = {} if number else {"messages": self.request.messages, "tools": self.request.tools}
            return self._request(number, fields | context)
        request = self._request(number, fields)
        rest = {name: own for name, own in request.sampling.items() if name != self._graph.thinker}
        return request.model_copy(update={"sampling": rest})

    async def _send_text(self, stream: Stream, utterance: Utterance) -> None:
        if self._utterances.stays_open:
            with contextlib.suppress(OmniError):  # the speech has ended, and its events say why
                async for piece in utterance.text():
                    await stream.send(text=piece)
                await stream.end()

    def _end_text(self, reason: str | None) -> None:
        self.say("")
        self._utterances.queue.put_nowait(None)
        self._cancel_calls()
        self._ending = replace(self._ending, finish_reason=reason or self._ending.finish_reason)

    def _cancel_calls(self) -> None:
        for call in self._calls:
            call.cancel()

    def _done(self) -> Done:
        usage = _total(call.usage for call in self._calls)
        timings = Timings(
            self._first.get(TextDelta), self._first.get(AudioDelta), time.monotonic() - self._active.started
        )
        head = (self._active.id, 0)
        reason = "length" if self._speech_cut and self._ending.finish_reason == "stop" else self._ending.finish_reason
        unsent = (f"the controller did not pass on the output {name}" for name in sorted(self._unsent))
        return Done(*head, reason, usage, timings, self._seed, (self._ending,), warnings=(*self._warnings, *unsent))


def _total(usages: Iterable[Usage]) -> Usage:
    return Usage(*map(sum, zip(*(vars(usage).values() for usage in usages), strict=True)))


def _later(seed: int, steps: int) -> int:
    return seed + steps if seed < 1 << 63 else seed - steps  # so that it stays a valid seed
