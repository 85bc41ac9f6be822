"""What a stage's code may raise, and what the caller is told of it."""

import asyncio
import logging
from typing import cast

from omni.errors import InvalidRequest, OmniError, Overloaded, RequestTimeout, StageDied, StageError
from omni.graph.protocol import Task

# These fail one request. Any other BaseException counts as the stage's death.
FAULTS = (Exception, SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError, BaseExceptionGroup)

log = logging.getLogger(__name__)


def describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:  # its own `__str__` is broken
        return type(error).__name__


def explain(task: Task, error: BaseException) -> OmniError:
    """An error that any process can unpickle, whatever the stage raised."""
    if isinstance(error, InvalidRequest):
        message = f"stage {task.stage}: {error}" if error.param == "inputs" else str(error)
        return InvalidRequest(message, error.param and str(error.param), error.code and str(error.code))
    if type(error) in (Overloaded, RequestTimeout, StageDied):  # of a service that the stage calls
        portable = cast(type[OmniError], type(error))(str(error))
    else:
        log.error("stage %s failed on request %s", task.stage, task.id, exc_info=error)
        portable = StageError(f"stage {task.stage} failed on request {task.id}: {describe(error)}")
    if isinstance(error, OmniError) and type(error) is type(portable):
        portable.retryable = bool(error.retryable)
        portable.retry_after = int(error.retry_after)
    return portable
