"""The Ray Serve application. One replica is one whole pipeline."""

import asyncio
from collections.abc import AsyncIterator, Mapping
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
    config = load_config("lite", args)
    deployment = serve.deployment(
        name="Omni",
        max_ongoing_requests=config.limits.max_requests + _SPARE_CALLS,
        max_queued_requests=config.limits.max_requests,
        max_constructor_retry_count=1,  # a second try would meet the same config
        graceful_shutdown_wait_loop_s=0.2,
        ray_actor_options={"num_cpus": 0},
    )(serve.ingress()(Replica))
    return deployment.bind(config)


class Replica:
    def __init__(self, config: omni.Config) -> None:
        self._pipeline = omni.Pipeline(config)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._pipeline)

    async def generate(self, request: RequestLike) -> omni.Reply:
        return await self._pipeline.agenerate(request)

    async def stream(self, request: RequestLike) -> AsyncIterator[omni.Event]:
        async with self._pipeline.astream(request) as events:
            async for event in events:
                yield event

    async def stats(self) -> dict[str, Any]:
        return self._pipeline.stats()

    async def check_health(self) -> None:
        """After three failures Serve replaces the replica, and with it the dead stage."""
        if not self._pipeline.healthy:
            raise omni.StageDied("a stage of the pipeline is dead")

    async def __del__(self) -> None:
        if hasattr(self, "_pipeline"):
            await asyncio.to_thread(self._pipeline.close)
