"""The Ray Serve application. One replica is one whole pipeline."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI
from ray import serve

import omni
from deployments.web import create_app
from omni.config import load_config
from omni.request import RequestLike

# Serve lets this many calls past the pipeline's own limit, so that /health and refusals get through at full load.
_SPARE_CALLS = 64


def build(args: Mapping[str, Any] | None = None) -> serve.Application:
    """`args` holds the keys of a pipeline YAML file, or `--set` keys such as `thinker.model`."""
    return bind(load_config("lite", args), wait=True)


def bind(config: omni.Config, wait: bool) -> serve.Application:
    """With `wait`, Serve sees a replica only once it is warm, as updates and autoscaling need.

    Without, the routes answer while the stages load, and the caller awaits the handle's `started`.
    """
    deployment = serve.deployment(
        name="Omni",
        max_ongoing_requests=config.limits.max_requests + _SPARE_CALLS,
        max_queued_requests=config.limits.max_requests,
        max_constructor_retry_count=1,  # a second try would meet the same config
        graceful_shutdown_wait_loop_s=0.2,
        ray_actor_options={"num_cpus": 0},
    )(serve.ingress()(Replica))
    return deployment.bind(config, wait)


class _StartingPipeline(omni.Pipeline):
    def _start(self) -> None:
        self.started = ThreadPoolExecutor(1).submit(super()._start)


class Replica:
    def __init__(self, config: omni.Config, wait: bool) -> None:
        self._pipeline = _StartingPipeline(config)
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

    async def stats(self) -> dict[str, Any]:
        return self._pipeline.stats()

    async def check_health(self) -> None:
        """After three failures Serve replaces the replica, and with it the dead stage."""
        if self._pipeline.started.done() and not self._pipeline.healthy:
            raise omni.StageDied("a stage of the pipeline is dead")

    async def __del__(self) -> None:
        if hasattr(self, "_pipeline"):
            await asyncio.to_thread(self._pipeline.close)
