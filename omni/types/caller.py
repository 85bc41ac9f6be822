"""Whom a request is for. A server sets it once for a connection, and all that is submitted there belongs to it."""

from contextvars import ContextVar
from typing import NamedTuple


class Caller(NamedTuple):
    name: str | None = None  # in `server.api_keys`; None is the operator, as in Python and through a handle
    route: str = "python"
    metered: bool = True  # False where one reply takes several requests, and its route records the usage


current_caller: ContextVar[Caller] = ContextVar("caller", default=Caller())  # noqa: B039


def scoped_id(request_id: str) -> str:
    """So that two callers may choose the same id. None that is chosen has a space."""
    name = current_caller.get().name
    return f"{request_id} of {name}" if name else request_id
