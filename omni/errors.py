"""Every error that the library raises on purpose.

OmniError
├── ConfigError      a pipeline cannot be built or started as described
├── InvalidRequest   the caller's mistake (HTTP 400)
├── Overloaded       too many requests, or too much unread output (HTTP 429)
├── RequestTimeout   the request outlived its deadline (HTTP 504)
├── Cancelled        the stream or the pipeline was closed
└── StageError       a stage raised while working on the request (HTTP 500)
    └── StageDied    a stage that the request needs is gone (HTTP 503)
"""

from pydantic import ValidationError


class OmniError(Exception):
    retryable = False  # whether the same request may succeed if it is sent again
    retry_after = 1  # seconds to wait before that

    def __init_subclass__(cls) -> None:
        """Through a handle, Ray raises a subclass of its own making, whose text would be a coloured traceback."""
        super().__init_subclass__()
        if cls.__module__ == "ray.exceptions":
            cls.__str__ = lambda self: str(self.cause)  # type: ignore[method-assign, attr-defined]


class ConfigError(OmniError):
    pass


class DoesNotFit(ConfigError):
    memory = 0  # the bytes of the GPU that was too small


class RanksLost(BaseException):
    """A stage's ranks may be out of step. It is no Exception, so that it ends the stage rather than one request."""


class InvalidRequest(OmniError):
    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class Overloaded(OmniError):
    retryable = True


class RequestTimeout(OmniError):
    pass


class Cancelled(OmniError):
    pass


class StageError(OmniError):
    pass


class StageDied(StageError):
    retryable = True


def interrupted(message: str) -> Cancelled:
    """Cancelled by the server's closing and not by a caller, so that another pipeline may take the request."""
    error = Cancelled(message)
    error.retryable = True
    return error


def outcome_of(error: OmniError | None) -> str:
    """For logs and metrics. It is only the error's kind, since a message may quote a prompt."""
    return type(error).__name__ if error else "ok"


def quote(value: object) -> str:
    """A user's value, escaped and short enough for a message or a log line."""
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def printable(text: str) -> str:
    """A model can be made to write control characters, which a terminal would obey."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c < "\xa0"))


def explain(error: ValidationError, prefix: str = "") -> tuple[str, str]:
    """The first problem that pydantic found, as (message, name of the field)."""
    first = error.errors(include_input=False)[0]
    field = prefix + ".".join(quote(part).strip("'") for part in first["loc"])
    if first["type"] == "extra_forbidden":
        return f"{field} is not supported; remove it or check its spelling", field
    reason = first["msg"].removeprefix("Value error, ")
    return (f"{field}: {reason}" if field else reason), field
