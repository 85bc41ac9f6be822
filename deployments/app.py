"""The Ray Serve application. One replica is one whole pipeline."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI
from pydantic import SecretStr
from ray import serve
from ray.serve.config import BackpressureConfig
from ray.serve.exceptions import RayServeException

import omni
from deployments.fleet import Fleet
from deployments.kserve.grpc import Service
from deployments.kserve.model import Model
from deployments.web import create_app
from omni.config import ServerConfig, load_config
from omni.graph import families
from omni.graph.graph import Signature
from omni.models.loading import settle
from omni.runtime.ray import internals
from omni.types.request import RequestLike

# Serve lets this many calls past the pipeline's own limit, so that /health and refusals get through at full load.
_SPARE_CALLS = 64
_TARGET_REQUESTS = 8  # for each pipeline, when they scale
_ASK_SECONDS = 2


def build(args: Mapping[str, Any] | None = None) -> serve.Application:
    """`args` holds the keys of a pipeline YAML file, or `--set` keys such as `thinker.model`.

    Its `model` may also be an omni.Graph.
    """
    args = dict(args or {})
    graph = args.pop("model") if isinstance(args.get("model"), omni.Graph) else None
    config = load_config("graph" if graph else "lite", args)
    return bind(settle(config, graph) if graph else config, wait=True, graph=graph)


def with_key(config: omni.Config) -> omni.Config:
    """The config, with the key from OMNI_API_KEY if it has none."""
    key = config.server.api_key or SecretStr(os.environ.get("OMNI_API_KEY", "")) or None
    return config.model_copy(update={"server": config.server.model_copy(update={"api_key": key})})


def bind(config: omni.Config, wait: bool, graph: omni.Graph | None = None) -> serve.Application:
    """With `wait`, Serve sees a replica only once it is warm, as updates and autoscaling need.

    Without, the routes answer while the stages load, and the caller awaits the handle's `started`.
    """
    least, most = config.server.pipelines, max(config.server.pipelines, config.server.max_pipelines)
    scaling = {"min_replicas": least, "max_replicas": most, "target_ongoing_requests": _TARGET_REQUESTS}
    size: dict[str, Any] = {"autoscaling_config": scaling} if most > least else {"num_replicas": least}
    deployment = serve.deployment(
        **size,
        name="Omni",
        max_ongoing_requests=config.limits.max_requests + config.limits.max_sockets + _SPARE_CALLS,
        max_queued_requests=config.limits.max_requests,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        graceful_shutdown_timeout_s=config.limits.request_timeout + 10,  # running replies finish
        max_constructor_retry_count=1,  # a second try would meet the same config
        graceful_shutdown_wait_loop_s=0.2,
        ray_actor_options={"num_cpus": 0},
    )(serve.ingress()(Replica))
    return deployment.bind(with_key(config), wait or most > 1, graph, families.user_folders)


class _StartingPipeline(omni.Pipeline):
    def _start(self) -> None:
        self.started = ThreadPoolExecutor(1).submit(super()._start)


class _ServeFleet(Fleet):
    def __init__(self, pipeline: omni.Pipeline) -> None:
        super().__init__(pipeline)
        context = serve.get_replica_context()
        self._handle = serve.get_deployment_handle(context.deployment, context.app_name)

    @property
    def leaving(self) -> bool:
        """Serve tells a replica only when its last request has ended, which an open socket never does."""
        return internals.replica_is_leaving()

    async def _ask_all(self, question: str, subject: Any = None) -> list[Any]:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                answers = await self._handle.broadcast("answer", question, subject).results_async(
                    return_exceptions=True
                )
        except (TimeoutError, RayServeException):
            return []
        return [answer for answer in answers if not isinstance(answer, BaseException)]


class Replica(Service):
    def __init__(self, config: omni.Config, wait: bool, graph: omni.Graph | None, folders: list[str]) -> None:
        families.search_in(folders)
        settings = config.model_dump(exclude_unset=True)
        self._pipeline = _StartingPipeline(graph, overrides=settings) if graph else _StartingPipeline(config)
        self._model = Model(self._pipeline)
        self._fleet = _ServeFleet(self._pipeline)
        if wait:
            self._pipeline.started.result()

    async def started(self) -> None:
        await asyncio.wrap_future(self._pipeline.started)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._pipeline, self._fleet)

    async def generate(self, request: RequestLike = None, **fields: Any) -> omni.Reply:
        return await self._pipeline.agenerate(request, **fields)

    async def stream(self, request: RequestLike = None, **fields: Any) -> AsyncIterator[omni.Event]:
        async with self._pipeline.astream(request, **fields) as events:
            async for event in events:
                yield event

    async def relay(self, request: RequestLike) -> AsyncIterator[omni.Event | omni.Usage | None]:
        """`stream` for omni.connect: None comes first, when the prompt is accepted, and the usage when it changes."""
        async with self._pipeline.astream(request) as events:
            yield None
            usage = omni.Usage()
            async for event in events:
                if events.usage != usage:
                    yield (usage := events.usage)
                yield event

    async def events(self, request: RequestLike) -> list[omni.Event]:
        """`stream` for omni.connect, all at once."""
        async with self._pipeline.astream(request) as events:
            return [event async for event in events]

    async def cancel(self, request_id: str) -> bool:
        return await self._fleet.cancel(request_id)

    async def config(self) -> omni.Config:
        return self._pipeline.config.model_copy(update={"server": ServerConfig()})  # without the key

    async def signature(self) -> Signature:
        return self._pipeline.signature()

    async def stats(self) -> dict[str, Any]:
        return await self._fleet.stats()

    async def answer(self, question: str, subject: Any) -> Any:
        """For the other replicas."""
        return self._fleet.answer(question, subject)

    async def check_health(self) -> None:
        """Fails only when the pipeline cannot mend itself, since Serve then replaces the healthy stages too."""
        if self._pipeline.started.done():
            self._pipeline.started.result()
        if reason := self._pipeline.lost:
            raise omni.StageDied(reason)

    async def __del__(self) -> None:
        if hasattr(self, "_pipeline"):
            await asyncio.to_thread(self._pipeline.close)
