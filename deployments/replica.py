"""One replica of the Serve application: a pipeline for each model, the routes, and the handle's methods."""

import asyncio
import ipaddress
import logging
import threading
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.exceptions import RayServeException

import omni
from deployments.fleet import Fleet
from deployments.http.callers import Keyring
from deployments.http.disconnect import CancelOnProxyDisconnect
from deployments.kserve.grpc import Service
from deployments.settings import model_configs, reconfigured
from deployments.web import create_app
from omni.config import ServerConfig
from omni.graph import families
from omni.graph.graph import Signature
from omni.models import hub
from omni.models.loading import settle
from omni.pipeline import usage_log
from omni.registry import registered
from omni.runtime.front.router import Runtime
from omni.runtime.ray import internals
from omni.runtime.ray.distributed import RayRuntime
from omni.runtime.ray.reservation import OwningReplica
from omni.types.caller import Caller, current_caller
from omni.types.request import RequestLike

WAITING = "waiting for the previous pipeline to finish its replies and free its GPUs and resources"
_ASK_SECONDS = 2

log = logging.getLogger("ray.serve")


def surges(config: omni.Config) -> bool:
    """Whether a redeploy starts the new pipeline first. Of several, one stops first, and the others serve meanwhile."""
    return config.server.pipelines == 1


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_guarded(host: str | None, port: int, config: omni.Config) -> None:
    """A `host` of None listens nowhere."""
    if host is None or is_loopback(host) or config.server.has_keys or config.server.require_key is False:
        return
    raise omni.ConfigError(
        f"anyone who can reach {host}:{port} could use this server. Give it a key in OMNI_API_KEY, listen on "
        "127.0.0.1, or set server.require_key: false if something else guards it"
    )


class _StartingPipeline(omni.Pipeline):
    """Starts in the background. `answering` is set when Serve should count the replica as running."""

    def _make_runtime(self, kind: str, ray_address: str | None) -> Runtime:
        self._context = serve.get_replica_context()
        actor = (str(ray.get_runtime_context().get_actor_name()), internals.get("serve_namespace"))
        owner = OwningReplica(self._context.replica_id.unique_id, actor, self._outgoing, self._on_waiting)
        return RayRuntime(self.graph, self.config, ray_address, owner)

    def _start(self) -> None:
        self.answering = threading.Event()
        self.waiting = False
        self.started = ThreadPoolExecutor(1).submit(self._start_stages)
        self.started.add_done_callback(lambda _: self.answering.set())

    def _start_stages(self) -> None:
        try:
            super()._start()
        except Exception as error:
            self._router.supervisor.mark(self._runtime.addresses, state="dead", given_up=True, error=str(error))
            raise
        finally:
            self.waiting = False

    def _outgoing(self) -> list[str]:
        application = internals.running_serve().get_serve_details()["applications"].get(self._context.app_name, {})
        deployment = application.get("deployments", {}).get(self._context.deployment, {})
        return [
            replica["replica_id"]
            for replica in deployment.get("replicas", ())
            if replica["state"] == "STOPPING"
            or (surges(self.config) and replica["version"] != deployment["target_version"])
        ]

    def _on_waiting(self) -> None:
        """Serve stops the old replica only once this one runs. So it runs, and its requests wait for the stages."""
        if not self.waiting:
            log.warning(WAITING)
            self.waiting = self._router.started = True
            self._router.supervisor.mark(self._runtime.addresses, error=WAITING)
        if surges(self.config):
            self.answering.set()


class _ServeFleet(Fleet):
    def __init__(self, pipelines: list[_StartingPipeline], keyring: Keyring) -> None:
        super().__init__(pipelines, keyring)
        self._pipelines = pipelines
        context = serve.get_replica_context()
        self._handle = serve.get_deployment_handle(context.deployment, context.app_name)

    @property
    def leaving(self) -> bool:
        """Serve tells a replica only when its last request has ended, which an open socket never does."""
        return internals.replica_is_leaving()

    @property
    def delay(self) -> str | None:
        return WAITING if any(pipeline.waiting for pipeline in self._pipelines) else None

    async def _ask_all(self, question: str, subject: Any = None) -> list[Any]:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                calls = self._handle.broadcast("answer", question, subject, current_caller.get())
                answers = await calls.results_async(return_exceptions=True)
        except (TimeoutError, RayServeException):
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]


class Replica(Service):
    def __init__(
        self, config: omni.Config, wait: bool, graph: omni.Graph | None, folders: list[str], commits: hub.Commits,
        keyring: Keyring,
    ) -> None:  # fmt: skip
        families.search_in(folders)
        hub.commits.update(commits)
        running = internals.running_serve()
        check_guarded(running.http_config.host, running.http_config.port, config)
        if (grpc := running.get_serve_details().get("grpc_options", {})).get("grpc_servicer_functions"):
            check_guarded("[::]", grpc["port"], config)
        if is_loopback(address := ray.util.get_node_ip_address()):
            internals.bind_replica_to(address)
        usage_log.parent = log  # into the replica's own log, in the format that its `logging_config` sets
        self._config = config
        self._serving = False
        first, *others = model_configs(config)
        settings = first.model_dump(exclude_unset=True)
        self._pipeline = _StartingPipeline(graph, overrides=settings) if graph else _StartingPipeline(first)
        self._pipelines = [self._pipeline]
        self._pipelines.extend(map(_StartingPipeline, others))
        self._fleet = _ServeFleet(self._pipelines, keyring)
        self._models = self._fleet.models
        self._callers = self._fleet.callers
        for pipeline in self._pipelines if wait else ():
            pipeline.answering.wait()
            if pipeline.started.done():
                pipeline.started.result()

    async def started(self) -> None:
        await asyncio.gather(*(asyncio.wrap_future(pipeline.started) for pipeline in self._pipelines))

    async def reconfigure(self, user_config: Any) -> None:
        """Serve would answer an exception by ending this replica, with its calls. So only a start fails on one."""
        try:
            configs = await asyncio.to_thread(self._checked, user_config)
            self._callers.configure(configs[0].server)
        except omni.ConfigError as error:
            if not self._serving:
                raise
            log.error("user_config was refused, and the settings stay as they were: %s", error)
            self._fleet.config_error = str(error)
            return
        for pipeline, config in zip(self._pipelines, configs, strict=True):
            pipeline.reconfigure(config)
        self._fleet.config_error = None

    def _checked(self, user_config: Any) -> list[omni.Config]:
        configs = []
        for pipeline, config in zip(
            self._pipelines, model_configs(reconfigured(self._config, user_config)), strict=True
        ):
            configs.append(settle(config, pipeline.graph))
            families.check_config(pipeline.graph, configs[-1])
            registered(configs[-1])
        return configs

    def __serve_build_asgi_app__(self) -> FastAPI:
        app = create_app(self._fleet)
        app.add_middleware(CancelOnProxyDisconnect)
        return app

    def _named(self, model: str | None) -> omni.Pipeline:
        return self._models.named(model) if model else self._pipeline

    async def generate(self, request: RequestLike = None, model: str | None = None, **fields: Any) -> omni.Reply:
        return await self._named(model).agenerate(request, **fields)

    async def stream(
        self, request: RequestLike = None, model: str | None = None, **fields: Any
    ) -> AsyncIterator[omni.Event]:
        async with self._named(model).astream(request, **fields) as events:
            async for event in events:
                yield event

    async def relay(self, request: RequestLike) -> AsyncIterator[omni.Event | omni.Usage | None]:
        """`stream` for omni.connect: None comes first, when the prompt is accepted, and the usage when it changes."""
        async with self._pipeline.astream(request) as events:
            yield None
            usage = omni.Usage()
            async for event in events:
                if events.usage != usage:
                    usage = events.usage
                    yield usage
                yield event

    async def events(self, request: RequestLike) -> list[omni.Event]:
        """`stream` for omni.connect, all at once."""
        async with self._pipeline.astream(request) as events:
            return [event async for event in events]

    async def cancel(self, request_id: str) -> bool:
        return await self._fleet.cancel(request_id)

    async def offer(self, request_id: str, values: dict[str, Any] | None) -> bool:
        """`send` for omni.connect. False if it is to be tried again."""
        return await self._fleet.offer(request_id, values)

    async def config(self) -> omni.Config:
        return self._pipeline.config.model_copy(update={"server": ServerConfig()})  # without the key

    async def signature(self) -> Signature:
        return self._pipeline.signature()

    async def stats(self) -> dict[str, Any]:
        return await self._fleet.stats()

    async def answer(self, question: str, subject: Any, caller: Caller) -> Any:
        """For the other replicas."""
        current_caller.set(caller)
        return await self._fleet.answer(question, subject)

    async def check_health(self) -> None:
        """Fails only when a pipeline cannot mend itself, since Serve then replaces the healthy stages too."""
        self._serving = True  # Serve first asks after a start's `reconfigure`
        for pipeline in self._pipelines:
            if pipeline.started.done():
                pipeline.started.result()
            if reason := pipeline.lost:
                raise omni.StageDied(reason)

    async def __del__(self) -> None:
        for pipeline in reversed(getattr(self, "_pipelines", [])):
            await asyncio.to_thread(pipeline.close)
