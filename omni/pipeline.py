"""A running pipeline."""

import atexit
import contextlib
import copy
import dataclasses
import json
import logging
import os
import threading
import uuid
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from omni.client import notebook
from omni.client.client import Client
from omni.client.stream import Stream
from omni.config import DEFAULT_MODEL, Config, load_config
from omni.control.controller import Controller
from omni.control.run import Run
from omni.control.runner import ControllerLoop, check_steerable, writes_reply
from omni.errors import ConfigError, InvalidRequest, OmniError, outcome_of, quote
from omni.graph import functions
from omni.graph.families import check_config
from omni.graph.graph import Graph, Signature
from omni.graph.protocol import StageSpec
from omni.graph.route import speaks_open_text
from omni.models.loading import build_graph, settle
from omni.models.settings import MAX_ADAPTERS, EngineSettings, ThinkerSettings
from omni.registry import choose, registered
from omni.runtime.front.active import ActiveRequest
from omni.runtime.front.admission import admit
from omni.runtime.front.meter import Meter
from omni.runtime.front.router import Router, Runtime
from omni.runtime.local import LocalRuntime, prefetch
from omni.runtime.messages import Reconfigured
from omni.runtime.watch import watching
from omni.types.caller import scoped_id
from omni.types.events import StepStats
from omni.types.request import Request

if TYPE_CHECKING:
    from omni.runtime.ray.metrics import Metrics

usage_log = logging.getLogger("omni.usage")


class Pipeline(Client):
    """Starts every stage and returns when all are warm.

    `model` is a family's name, a hub id or folder, a pipeline YAML file, `module:attribute` or a Graph.
    `overrides` holds what `--set` would: {"thinker.model": ..., "voice": ...}.
    The `ray` runtime uses the cluster that this process is connected to, or `ray_address`, or starts one.
    `on_exit` says what leaving the `with` block does to running requests; an exception always cancels them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Graph | Config = DEFAULT_MODEL,
        *,
        runtime: Literal["ray", "local"] = "ray",
        overrides: Mapping[str, Any] | None = None,
        ray_address: str | None = None,
        on_exit: Literal["cancel", "finish"] = "cancel",
    ) -> None:
        self._on_exit = _checked_choice("on_exit", on_exit)
        if runtime not in ("ray", "local"):
            raise ConfigError(f"runtime is 'ray' or 'local', not {quote(runtime)}")
        if runtime == "local" and ray_address:
            raise ConfigError("the local runtime uses no cluster; leave out ray_address")
        if isinstance(model, Config):
            overrides = model.model_dump(exclude_unset=True) | dict(overrides or {})
            model = model.model
        if isinstance(model, Graph):
            config = load_config("graph", overrides)
            self.graph = copy.copy(model)  # `replace` changes it
        else:
            config = load_config(model, overrides)
            self.graph = copy.copy(build_graph(config))
        self.config = settle(config, self.graph)
        check_config(self.graph, self.config)

        self._controllers = registered(self.config)
        notebook.close_with_cell(self)
        self._undo = contextlib.ExitStack()
        self._adapting = threading.Lock()
        self._id = uuid.uuid4().hex[:8]
        self.metrics: Metrics | None = None
        with contextlib.ExitStack() as undo:
            self._runtime = self._make_runtime(runtime, ray_address)
            undo.callback(self._runtime.close)
            caching = [name for name, spec in self.graph.stages.items() if issubclass(spec.settings, EngineSettings)]
            caching = [name for name in caching if self.config.settings(name, EngineSettings).prefix_cache]
            self._router = Router(self._runtime, self.config.limits, caching)
            self._runner = ControllerLoop(self._router, self.graph, self.config)
            undo.callback(self._runner.close)
            undo.callback(self._router.close)
            if runtime == "ray":
                from omni.runtime.ray import metrics

                self.metrics = metrics.Metrics(self.config.served_name, self._id, self.stats)
                undo.callback(self.metrics.close)
            self._router.on_end = self._on_end
            self._start()
            self._undo = undo.pop_all()
        atexit.register(self.close)

    def _start(self) -> None:
        if self._runtime.on_this_machine:  # elsewhere, each actor downloads its own files
            prefetch(self.graph, self.config)
        self._runtime.start(self._router)
        self._router.supervisor.started()
        self._router.started = True

    def _make_runtime(self, kind: str, ray_address: str | None) -> Runtime:
        if kind == "local":
            return LocalRuntime(self.graph, self.config)
        from omni.runtime.ray.distributed import RayRuntime

        return RayRuntime(self.graph, self.config, ray_address)

    def _submit(self, request: Request, whole: bool = False) -> Stream:
        request_id = scoped_id(request.id or uuid.uuid4().hex)
        # Where a thinker reads the text to its talker, a controller cuts an open one into whole ones.
        dictated = request.open == ["text"] and request.modalities == ["audio"] and not speaks_open_text(self.graph)
        whole_text = {"open": [], "inputs": request.inputs | {"text": "Test."}}
        checked = request.model_copy(update=whole_text) if dictated else request
        job, inputs = admit(checked, self.graph, self.config)  # what is wrong without a controller is wrong with one
        names = [request.controller] if request.controller not in (None, self.config.controller) else []
        if self.config.controller and writes_reply(checked, job, self.graph):
            names.insert(0, self.config.controller)
        if names and request.open:
            raise InvalidRequest("a controller needs its request whole; give the open inputs in inputs", "open")
        if names or dictated:
            check_steerable(request, job, self.graph)
            controllers = [choose(name, self._controllers) for name in names] or [Controller(Run._say_open_text)]
            return self._runner.start(request_id, request, controllers)
        return Stream._of(self._router.submit(request_id, job, inputs, request), self._router)

    def _on_end(self, active: ActiveRequest, error: OmniError | None) -> None:
        if self.metrics:
            self.metrics.ended(active, error)
        if active.mailbox.meter.caller.metered and not active.nested:
            self.record_usage(active.id.partition(" ")[0], active.mailbox.meter, outcome_of(error))

    def record_usage(self, reply_id: str, meter: Meter, outcome: str) -> None:
        record = {"id": reply_id, "model": self.config.served_name} | meter.record(outcome)
        usage_log.info("usage %s", json.dumps(record))
        if self.metrics:
            self.metrics.used(record)

    def reconfigure(self, config: Config) -> None:
        """Follow the settings of `config` that no stage has read. Running requests keep their controllers."""
        self._controllers = registered(config)
        self.config = config.model_copy(update={"stages": self.config.stages})  # the runtime shares that dict
        self._runner.config = self.config
        self._router.limits = config.limits

    def offer(self, request_id: str, values: dict[str, Any] | None) -> bool | None:
        """A stream's `send` or, with None, its `end`, at once. False if it must wait, and None if it is not here."""
        return self._router.offer(request_id, values)

    def cancel(self, request_id: str) -> bool:
        return self._router.cancel(request_id)

    def signature(self) -> Signature:
        return self.graph.signature

    def replace(self, name: str, stage: StageSpec | Callable[..., Any], *, per_chunk: bool = False) -> StageSpec:
        """Put another stage in the place of one, and keep the rest warm. Returns the old one, to put back.

        A plain function or Stage subclass takes over the old one's ports. If it cannot start, the old one returns.
        """
        old = self.graph[name]
        new = dataclasses.replace(functions.in_place_of([old], stage, per_chunk), name=name)
        copy.copy(self.graph).put(new)  # if it does not fit, nothing is stopped
        try:
            self._router.reload(name, lambda: self.graph.put(new))
        except BaseException:
            if self.graph[name] is not old or self._router.supervisor.lost(name):
                self._router.reload(name, lambda: self.graph.put(old))
            raise
        return old

    @property
    def adapters(self) -> dict[str, str]:
        """The hub id or folder of each LoRA adapter that a request may name."""
        return self.config.settings(self.graph.thinker, ThinkerSettings).adapters

    def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Let requests name a LoRA adapter, given as a hub id or a folder. It is tried first, on one token."""
        thinker = self.graph[self.graph.thinker]
        if not issubclass(thinker.settings, ThinkerSettings):
            raise ConfigError(f"stage {thinker.name} takes no adapters; it must run on the engine")
        given = load_config(overrides={f"{thinker.name}.adapters": {name: source}})  # makes a folder's path absolute
        ((name, source),) = given.settings(thinker.name, ThinkerSettings).adapters.items()
        trial = f"trial-{uuid.uuid4().hex}"
        with self._adapting:
            known = self.adapters
            if len(known.keys() | {name}) > MAX_ADAPTERS:
                raise ConfigError(f"there are {MAX_ADAPTERS} adapters already; remove one")
            try:
                self._set_adapters(known | {trial: source})
                self.generate("Hello", adapter=trial, max_tokens=1, modalities=self.graph.outputs_of(thinker.name))
                known = known | {name: source}
            except InvalidRequest as error:
                raise ConfigError(str(error)) from None
            finally:
                self._set_adapters(known)

    def remove_adapter(self, name: str) -> None:
        """Requests that are using it finish with it."""
        with self._adapting:
            known = self.adapters
            if name not in known:
                raise ConfigError(f"no adapter is named {quote(name)}; there are: {', '.join(known) or 'none'}")
            self._set_adapters({each: source for each, source in known.items() if each != name})

    def _set_adapters(self, adapters: dict[str, str]) -> None:
        """In the config, which admission reads for each request, and the runtime for each stage that it starts."""
        thinker = self.graph.thinker
        self.config.stages[thinker] = self.config.stage(thinker).model_copy(update={"adapters": adapters})
        self._router.broadcast(thinker, Reconfigured("", 0, self.config.stages[thinker]))

    def watch(self, callback: Callable[[StepStats], object]) -> contextlib.AbstractContextManager[None]:
        """Within the block, `callback` hears of every step that works on a request submitted in it."""
        return watching(self._router, callback)

    def stats(self) -> dict[str, Any]:
        stages = []
        for address, status in self._router.supervisor.replicas.items():
            state = {"state": self._router.state(address), "restarts": status.restarts, "error": status.error}
            place = {
                "name": address.stage,
                "model": self.config.served_name,
                "pipeline": self._id,
                "replica": address.replica,
            }
            stages.append(place | self._runtime.stats(address) | state)
        return {
            "requests": self._router.running,
            "waiting": self._router.waiting,
            "resumes": self._router.resumes,
            "stages": stages,
        }

    @property
    def healthy(self) -> bool:
        """Whether every stage has a replica that is ready."""
        ready = {address.stage for address in self._runtime.addresses if self._router.state(address) == "ready"}
        return ready == self.graph.stages.keys()

    @property
    def lost(self) -> str | None:
        """Why the pipeline will not recover, if a stage has used up its restarts."""
        supervisor = self._router.supervisor
        stage = next(filter(supervisor.lost, self.graph.stages), None)
        return stage and f"stage {stage} has used up limits.max_restarts: {supervisor.error(stage)}"

    def close(self) -> None:
        atexit.unregister(self.close)
        self._undo.close()

    def shutdown(self, running: Literal["cancel", "finish"] = "finish", timeout: float | None = None) -> None:
        """Refuse new requests, let the running ones finish or cancel them, and stop the stages.

        What is left after `timeout` seconds, by default `limits.request_timeout`, is cancelled.
        Replies that have finished can still be read afterwards.
        """
        waits = _checked_choice("running", running) == "finish"
        try:
            if waits:
                self._router.drain(self.config.limits.request_timeout if timeout is None else timeout)
        finally:
            self.close()

    def __exit__(self, *failure: object) -> None:
        self.shutdown("cancel" if any(failure) else self._on_exit)


def _checked_choice(name: str, value: Literal["cancel", "finish"]) -> Literal["cancel", "finish"]:
    if value not in ("cancel", "finish"):
        raise ConfigError(f"{name} is 'cancel' or 'finish', not {quote(value)}")
    return value
