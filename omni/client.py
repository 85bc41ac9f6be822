"""The calls that a pipeline of our own and a running deployment have in common."""

from abc import ABC, abstractmethod
from typing import Any, Self

from omni.events import Reply, collect
from omni.request import Request, RequestLike, as_request
from omni.stream import Stream


class Client(ABC):
    """Each call takes a Request, a dict of its fields or a string, and further fields by keyword."""

    def stream(self, request: RequestLike = None, /, **fields: Any) -> Stream:
        return self._submit(as_request(request, **fields))

    def astream(self, request: RequestLike = None, /, **fields: Any) -> Stream:
        return self.stream(request, **fields)

    def generate(self, request: RequestLike = None, /, **fields: Any) -> Reply:
        with self.stream(request, **fields) as events:
            return collect(list(events))

    async def agenerate(self, request: RequestLike = None, /, **fields: Any) -> Reply:
        async with self.astream(request, **fields) as events:
            return collect([event async for event in events])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _submit(self, request: Request) -> Stream: ...

    @abstractmethod
    def stats(self) -> dict[str, Any]:
        """The body of GET /stats."""

    @abstractmethod
    def close(self) -> None:
        """Cancel what is running, and give back what this object started."""
