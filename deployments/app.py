"""The Ray Serve application. One replica is one whole pipeline."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI
from pydantic import SecretStr
from ray import serve

import omni
from deployments.kserve.grpc import Service
from deployments.kserve.model import Model
from deployments.web import create_app
from omni import families
from omni.config import load_config
from omni.graph import Signature
from omni.request import RequestLike

# Serve lets this many calls past the pipeline's own limit, so that /health and refusals get through at full load.
_SPARE_CALLS = 64


def build(args: Mapping[str, Any] | None = None) -> serve.Application:
    """`args` holds the keys of a pipeline YAML file, or `--set` keys such as `thinker.model`.

    Its `model` may also be an omni.Graph.
    """
    args = dict(args or {})
    graph = args.pop("model") if isinstance(args.get("model"), omni.Graph) else None
    return bind(load_config("graph" if graph else "lite", args), wait=True, graph=graph)


def with_key(config: omni.Config) -> omni.Config:
    """The config, with the key from OMNI_API_KEY if it has none."""
    key = config.server.api_key or SecretStr(os.environ.get("OMNI_API_KEY", "")) or None
    return config.model_copy(update={"server": config.server.model_copy(update={"api_key": key})})


def bind(config: omni.Config, wait: bool, graph: omni.Graph | None = None) -> serve.Application:
    """With `wait`, Serve sees a replica only once it is warm, as updates and autoscaling need.

    Without, the routes answer while the stages load, and the caller awaits the handle's `started`.
    """
    deployment = serve.deployment(
        name="Omni",
        max_ongoing_requests=config.limits.max_requests + config.limits.max_sockets + _SPARE_CALLS,
        max_queued_requests=config.limits.max_requests,
        max_constructor_retry_count=1,  # a second try would meet the same config
        graceful_shutdown_wait_loop_s=0.2,
        ray_actor_options={"num_cpus": 0},
    )(serve.ingress()(Replica))
    return deployment.bind(with_key(config), wait, graph, families.user_folders)


class _StartingPipeline(omni.Pipeline):
    def _start(self) -> None:
        self.started = ThreadPoolExecutor(1).submit(super()._start)


class Replica(Service):
    def __init__(self, config: omni.Config, wait: bool, graph: omni.Graph | None, folders: list[str]) -> None:
        families.search_in(folders)
        settings = config.model_dump(exclude_unset=True)
        self._pipeline = _StartingPipeline(graph, overrides=settings) if graph else _StartingPipeline(config)
        self._model = Model(self._pipeline)
        if wait:
            self._pipeline.started.result()

    async def started(self) -> None:
        await asyncio.wrap_future(self._pipeline.started)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._pipeline)

    async def generate(self, request: RequestLike) -> omni.Reply:
        return await self._pipeline.agenerate(request)

    async def stream(self, request: RequestLike) -> AsyncIterator[omni.Event]:
        async with self._pipeline.astream(request) as events:
            async for event in events:
                yield event

    async def relay(self, request: RequestLike) -> AsyncIterator[omni.Event | None]:
        """`stream` for omni.connect: None comes first, when the prompt is accepted."""
        async with self._pipeline.astream(request) as events:
            yield None
            async for event in events:
                yield event

    async def cancel(self, request_id: str) -> bool:
        return self._pipeline.cancel(request_id)

    async def signature(self) -> Signature:
        return self._pipeline.signature()

    async def stats(self) -> dict[str, Any]:
        return self._pipeline.stats()

    async def check_health(self) -> None:
        """After three failures Serve replaces the replica, and with it the dead stage."""
        if self._pipeline.started.done() and not self._pipeline.healthy:
            raise omni.StageDied("a stage of the pipeline is dead")

    async def __del__(self) -> None:
        if hasattr(self, "_pipeline"):
            await asyncio.to_thread(self._pipeline.close)
