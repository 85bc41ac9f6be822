"""Keeps a pipeline or a deployment fed with rows, a bounded number at a time."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import tenacity

import omni
from deployments.batch.parts import Parts, kept_name
from deployments.batch.rows import Row, read_rows
from deployments.batch.survey import Survey
from omni.media.encode import encode

ROWS_PER_PIPELINE = 32
RECOUNT_SECONDS = 10
OVERLOAD_SECONDS = 600
_LOGISTICS = {"version", "served_model_name", "server", "limits"}
_STAGE_LOGISTICS = {"replicas", "num_gpus", "accelerator_type", "resources", "threads", "tensor_parallel", "kernels"}
_STAGE_LOGISTICS |= {"kv_cache_mb", "max_batch", "max_beam_width", "prefill_chunk", "scheduler_policy", "prefix_cache"}
_STAGE_LOGISTICS |= {"step_timeout", "api_key_env"}

_waiting_out_overload = tenacity.retry(
    retry=tenacity.retry_if_exception_type(omni.Overloaded),
    wait=tenacity.wait_fixed(0.5),
    stop=tenacity.stop_after_delay(OVERLOAD_SECONDS),
    reraise=True,
)


def settings_of(config: omni.Config) -> dict[str, Any]:
    """What decides the replies. That is every setting, but for those of where and how fast they are made."""
    stages = {}
    for name, stage in config.stages.items():
        given = stage.model_dump(mode="json", exclude=_STAGE_LOGISTICS, exclude_defaults=True)
        stages[name] = {key: value for key, value in given.items() if value not in (None, {})}
    shared = config.model_dump(mode="json", exclude=_LOGISTICS)
    return shared | {"stages": {name: stage for name, stage in stages.items() if stage}}


async def feed(
    client: omni.Client, parts: Parts, concurrency: int | None, report: Callable[[dict[str, Any]], object]
) -> None:
    """Without a `concurrency`, it follows how many pipelines there are."""
    rows = (row for row in read_rows(parts.source.path, list(parts.source.kept)) if row.line not in parts.done)
    running: set[asyncio.Task[dict[str, Any]]] = set()
    limit = concurrency or ROWS_PER_PIPELINE
    counted = -float("inf")
    try:
        while True:
            if not concurrency and time.monotonic() - counted > RECOUNT_SECONDS:
                with contextlib.suppress(omni.OmniError):  # the rows will tell if it is gone
                    stages = (await asyncio.to_thread(client.stats))["stages"]
                    limit = ROWS_PER_PIPELINE * len({stage["pipeline"] for stage in stages})
                counted = time.monotonic()
            while len(running) < limit and (row := next(rows, None)):
                running.add(asyncio.create_task(_answer(client, row, parts.source)))
            if not running:
                return
            ended, running = await asyncio.wait(running, timeout=1, return_when=asyncio.FIRST_COMPLETED)
            # A failure raises here, so the results that came with it are taken first.
            for task in sorted(ended, key=lambda task: task.exception() is not None):
                parts.add(task.result())
                report(task.result())
            parts.flush_if_due()
    finally:
        for task in running:
            task.cancel()


async def _answer(client: omni.Client, row: Row, source: Survey) -> dict[str, Any]:
    """A row's own fault is recorded. The pipeline's ends the run, and leaves the row for the next."""
    result: dict[str, Any] = {"id": row.id, "line": row.line}
    result |= {kept_name(column): source.cell(column, value) for column, value in row.kept.items()}
    try:
        request = await asyncio.to_thread(row.request, source.path.parent)
        reply = await _waiting_out_overload(client.agenerate)(request)
    except (omni.StageDied, omni.Cancelled, omni.Overloaded):
        raise
    except omni.OmniError as error:
        if isinstance(error, omni.RequestTimeout) and "timeout" not in row.data:  # it rests on the load, not the row
            raise omni.RequestTimeout(f"line {row.line}: {error}, or lower --concurrency") from None
        return result | {"error": f"line {row.line}: {error}".encode(errors="replace").decode()}
    return result | {
        "text": reply.text,
        "reasoning": reply.reasoning or None,
        "tool_calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in reply.tool_calls],
        "warnings": list(reply.warnings),
        "transcript": reply.transcript,
        "audio": reply.audio and encode(reply.audio.samples, reply.audio.sample_rate, "wav"),
        "finish_reason": reply.finish_reason,
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": reply.usage.completion_tokens,
        **{f"{name}_seconds": seconds for name, seconds in vars(reply.timings).items()},
        "seed": str(reply.seed),  # as text, since seeds span more than one integer type
    }
