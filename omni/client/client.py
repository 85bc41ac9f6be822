"""The calls that a pipeline of our own and a running deployment have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from omni.client import notebook
from omni.client.chat import chat
from omni.client.shaping import Shaper
from omni.client.stream import Stream
from omni.config import Config
from omni.errors import InvalidRequest
from omni.graph.graph import Signature
from omni.types.events import Reply, collect
from omni.types.request import Request, RequestLike, as_request

_PLAIN = {"stream_step": 1, "output_kind": "delta"}  # these shape the reading, and not the work


class Client(ABC):
    """Each call takes a Request, a dict of its fields or a string, and further fields by keyword."""

    config: Config

    def stream(self, request: RequestLike = None, /, **fields: Any) -> Stream:
        request = as_request(request, **fields)
        stream = self._submit(request.model_copy(update=_PLAIN))
        stream._shaper = Shaper(request.stream_step, request.output_kind == "cumulative")
        return stream

    def astream(self, request: RequestLike = None, /, **fields: Any) -> Stream:
        stream = self.stream(request, **fields)
        stream._awaited = True
        return stream

    def generate(self, request: RequestLike = None, /, **fields: Any) -> Reply:
        with self._submit_whole(as_request(request, **fields)) as events:
            return collect(list(events))

    async def agenerate(self, request: RequestLike = None, /, **fields: Any) -> Reply:
        async with self._submit_whole(as_request(request, **fields)) as events:
            return collect([event async for event in events])

    def run_stage(self, stage: str, chunks: Mapping[str, Any] | Sequence[Mapping[str, Any]], **fields: Any) -> Reply:
        """Run one stage alone, on a dict of its inputs or on a list of them such as `reply.taps[edge]`."""
        return self.generate(stage=stage, chunks=[chunks] if isinstance(chunks, Mapping) else chunks, **fields)

    def chat(self, *, speak: bool = True, **fields: Any) -> list[dict[str, Any]]:
        """Take turns in the terminal until /exit, and return the conversation. It starts with any `messages`."""
        return chat(self.stream, speak and "audio" in self.signature().outputs, fields)

    def _submit_whole(self, request: Request) -> Stream:
        if request.open:
            raise InvalidRequest("a whole reply cannot wait for open input; use stream, and its send and end", "open")
        return self._submit(request.model_copy(update=_PLAIN | {"live": bool(request.live)}), whole=True)

    def _repr_html_(self) -> str:
        return notebook.graph_html(self.signature(), self.stats())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _submit(self, request: Request, whole: bool = False) -> Stream:
        """With `whole`, no event is read before the last has come."""

    @abstractmethod
    def cancel(self, request_id: str) -> bool:
        """End a request with Cancelled. False if none with that id is running."""

    @abstractmethod
    def signature(self) -> Signature:
        """The inputs and outputs, as declared."""

    @abstractmethod
    def stats(self) -> dict[str, Any]:
        """The body of GET /stats."""

    @abstractmethod
    def close(self) -> None:
        """Cancel what is running, and give back what this object started."""
