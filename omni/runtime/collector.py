"""Python's garbage collector, in the processes that are ours alone."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """What is made while starting lives on, so it is never scanned.

    With torch imported a full collection takes 0.3 s: several times during the start, and later inside some step.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
