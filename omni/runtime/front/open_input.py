"""The inputs of a request that arrive while it runs: what may be sent, and how far the stages are behind."""

from collections.abc import Iterator, Mapping
from typing import Any

from omni.errors import InvalidRequest, quote
from omni.graph.ports import Port
from omni.types import payload
from omni.types.payload import Payload
from omni.types.values import Audio

# A sender waits while the stages are this far behind.
MAX_CHARACTERS = 4096
MAX_SECONDS = 30
MAX_BYTES = 4 << 20
MAX_SENDS = 4096


class OpenInput:
    def __init__(self, ports: Mapping[str, Port], max_mb: float) -> None:
        """With no `ports`, the request's input was whole from the start."""
        self.ports = ports
        self.ended = not ports
        self.max_mb = max_mb
        self.behind = 0.0  # as a part of what makes a sender wait
        self._rates: dict[str, int] = {}

    @property
    def is_full(self) -> bool:
        return self.behind >= 1

    def take(self, values: Payload, kept_bytes: int = 0) -> list[Payload]:
        """One `send`, as packed chunks. If it is refused, nothing has changed."""
        if self.ended:
            raise InvalidRequest("the request's input has ended, so nothing more can be sent", "open")
        checked = {name: self._checked(name, value) for name, value in values.items()}
        if kept_bytes + payload.size(checked) > self.max_mb * 2**20:
            problem = f"the request would keep over {self.max_mb:g} MB of input, to replay if a stage dies"
            raise InvalidRequest(f"{problem}; end it and open another, or raise limits.max_input_mb", "open")
        self._rates |= {name: value.sample_rate for name, value in checked.items() if isinstance(value, Audio)}
        self.behind += max(1 / MAX_SENDS, sum(map(_backlog, checked.values())))
        if len(checked) != 1:
            return [checked]
        return [{name: piece} for name, value in checked.items() for piece in _pieces(value)]

    def _checked(self, name: str, value: Any) -> Any:
        if name not in self.ports:
            raise InvalidRequest(f"{quote(name)} is not open; this request takes: {', '.join(self.ports)}", "open")
        try:
            value = payload.pack(self.ports[name].checked(name, value), name)
        except (TypeError, UnicodeError) as error:
            raise InvalidRequest(str(error), name) from None
        if isinstance(value, Audio) and (rate := self._rates.get(name, value.sample_rate)) != value.sample_rate:
            problem = f"{name} began at {rate} Hz, and this is at {value.sample_rate} Hz"
            raise InvalidRequest(f"{problem}; resample it, or open another request", name)
        return value


def _backlog(value: Any) -> float:
    if isinstance(value, Audio):
        return value.duration / MAX_SECONDS
    return len(value) / MAX_CHARACTERS if isinstance(value, str) else payload.size(value) / MAX_BYTES


def _pieces(value: Any) -> Iterator[Any]:
    """Long sound goes by the second, so that a restart point can lie within it."""
    if not isinstance(value, Audio):
        yield value
        return
    for start in range(0, len(value.samples), value.sample_rate):
        yield Audio(value.samples[start : start + value.sample_rate], value.sample_rate)
