"""Runs a pipeline's controllers, on one event loop of their own."""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import Sequence
from functools import partial

from omni.client.stream import Stream
from omni.config import Config
from omni.control.controller import Controller
from omni.control.run import Run
from omni.errors import InvalidRequest, OmniError, StageError
from omni.graph.graph import Graph
from omni.models.settings import EngineSettings
from omni.runtime.front.active import ActiveRequest
from omni.runtime.front.router import Router
from omni.runtime.messages import Job
from omni.types.caller import current_caller
from omni.types.request import Request

STOP_SECONDS = 5

log = logging.getLogger(__name__)


def writes_reply(request: Request, job: Job, graph: Graph) -> bool:
    """Whether the thinker chooses words for it. It does not where it only reads out a text, or scores a turn's end."""
    if (thinker := job.route.thinker) not in job.route.stages:
        return False
    on_engine = issubclass(graph[thinker].settings, EngineSettings)  # another may take the field and ignore it
    if on_engine and job.sampling[thinker].get("score_turn_end"):
        return False
    dictated = "text" in request.inputs and {"text", "messages"} <= graph[thinker].inputs.keys()
    return not (dictated and request.modalities == ["audio"])


def check_steerable(request: Request, job: Job, graph: Graph) -> None:
    if any(values.get("n", 1) > 1 for values in job.sampling.values()):
        raise InvalidRequest("a controller gives one reply; set n to 1", "n")
    if others := set(request.modalities or ()) - set(graph.outputs):
        problem = f"under a controller the outputs are {', '.join(graph.outputs)}; leave out {min(others)}"
        raise InvalidRequest(problem, "modalities")
    if request.taps or request.trace or request.stage:
        problem = "under a controller, taps, trace and stage belong to its calls; give them to submit"
        raise InvalidRequest(problem, "controller")


class ControllerLoop:
    def __init__(self, router: Router, graph: Graph, config: Config) -> None:
        self._router = router
        self._graph = graph
        self.config = config
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="omni-controllers", daemon=True)
        self._thread.start()

    def start(
        self, request_id: str, request: Request, controllers: Sequence[Controller], nested: bool = False
    ) -> Stream:
        """Of several controllers, each runs within the one before: it answers that one's calls to the thinker."""
        controller, *inner = controllers
        active = self._router.open(request_id, request, nested)
        stream = Stream._of(active, self._router)
        start_inner = partial(self.start, controllers=inner, nested=True) if inner else None
        run = Run(request, controller.sampling, active, self._router, self._graph, self.config, start_inner)
        # In an empty context, so that the run is no part of the Serve request that started it.
        context = contextvars.Context()
        context.run(current_caller.set, current_caller.get())
        future = context.run(asyncio.run_coroutine_threadsafe, self._run(run, controller, active), self._loop)
        active.on_abort = future.cancel
        if active.mailbox.ended:
            future.cancel()
        return stream

    async def _run(self, run: Run, controller: Controller, active: ActiveRequest) -> None:
        async def steer() -> None:
            try:
                reason = await controller.function(run, **controller.options)
            except SystemExit as error:  # it would end the loop, and every other controller with it
                raise RuntimeError("it called exit") from error
            if not isinstance(reason, str | None):
                raise TypeError(f"it returns a finish reason or None, not {type(reason).__name__}; use run.send")
            run._end_text(reason)

        tasks = [asyncio.create_task(steer()), asyncio.create_task(run._speak())]
        try:
            await asyncio.gather(*tasks)
            active.mailbox.accept()
            self._router.finish(active, run._done())
        except OmniError as error:
            self._router.fail(active, error)
        except (Exception, asyncio.CancelledError) as error:
            if not active.mailbox.ended:
                log.exception("controller %s failed on request %s", controller.name, active.id)
            failure = f"controller {controller.name} failed on request {active.id}: {type(error).__name__}: {error}"
            self._router.fail(active, StageError(failure))
        finally:
            for task in tasks:
                task.cancel()
            run._cancel_calls()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # which cancels what is left, and closes it
            runner.get_loop().run_forever()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(STOP_SECONDS)
