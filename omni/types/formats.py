"""What a reply may be held to. Each form becomes the plain dict that travels with the request."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, PydanticUserError

from omni.config import Strict

MAX_FORMAT_BYTES = 1 << 18  # of one format, or of all the schemas of a request's tools
ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class _Kind(Strict):
    type: Literal["text", "json_object", "json_schema", "regex", "choice"]


class _Schema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the reply is held to the schema either way
    body: dict[str, Any] = Field(alias="schema")


class _JsonSchema(_Kind):
    json_schema: _Schema


class _Regex(_Kind):
    regex: str


class _Choice(_Kind):
    choices: list[str] = Field(min_length=1)


class _Name(Strict):
    name: ToolName


class _NamedTool(Strict):
    type: Literal["function"]
    function: _Name


_SHAPES: dict[str, type[_Kind]] = {"json_schema": _JsonSchema, "regex": _Regex, "choice": _Choice}
_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s", re.MULTILINE: "m", re.VERBOSE: "x"}


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A plain object without keys that it does not name, which a small model would invent without end."""
    plain = schema.keys() <= {"type", "properties", "required", "title", "description", "$defs", "$schema", "examples"}
    names = schema.get("properties")
    required = schema.get("required", [])
    if plain and isinstance(names, dict) and isinstance(required, list) and all(str(k) in names for k in required):
        return schema | {"additionalProperties": False}
    return schema


def _as_format(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, BaseModel):
        try:
            schema = closed(value.model_json_schema())
        except PydanticUserError as error:
            raise ValueError(f"{value.__name__} has no JSON schema: {error.message}") from None
        schema |= {"$defs": {name: closed(each) for name, each in schema["$defs"].items()}} if "$defs" in schema else {}
        return {"type": "json_schema", "json_schema": {"name": value.__name__, "schema": schema}}
    if isinstance(value, re.Pattern) and isinstance(value.pattern, str):
        flags = "".join(letter for flag, letter in _FLAGS.items() if value.flags & flag)
        return {"type": "regex", "regex": (f"(?{flags})" if flags else "") + value.pattern}
    if isinstance(value, str):
        if value in ("text", "json", "json_object", "json_schema"):
            raise ValueError('a string is read as a regex; for JSON give {"type": "json_object"} or a schema')
        return {"type": "regex", "regex": value}
    return {"type": "choice", "choices": list(value)} if isinstance(value, list | tuple) else value


def _format(value: Any) -> dict[str, Any]:
    if not isinstance(value := _as_format(value), dict):
        raise ValueError("must be OpenAI's dict, a pydantic class, a regex or a list of choices")
    kind = _Kind.model_validate({"type": value.get("type")}).type
    made = _SHAPES.get(kind, _Kind).model_validate(value).model_dump(by_alias=True, exclude_none=True)
    if (size := json_bytes(made)) > MAX_FORMAT_BYTES:
        raise ValueError(f"it has {size} bytes; make it at most {MAX_FORMAT_BYTES}")
    return made


def json_bytes(value: Any) -> int:
    try:
        return len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, RecursionError) as error:
        raise ValueError(f"must be plain JSON: {error}") from None


def _tool_choice(value: Any) -> Any:
    if isinstance(value, dict) and value.get("type") == "function":
        return _NamedTool.model_validate(value).model_dump()
    if not (isinstance(value, str) and value in ("auto", "none", "required")):
        raise ValueError('must be auto, none, required or {"type": "function", "function": {"name": NAME}}')
    return value


def _token_ids(value: Any) -> Any:
    """Keys are strings, as in OpenAI's API and in all that passes between stages."""
    return {str(token): bias for token, bias in value.items()} if isinstance(value, dict) else value


ResponseFormat = Annotated[Any, PlainValidator(_format)]
ToolChoice = Annotated[Any, PlainValidator(_tool_choice)]
LogitBias = Annotated[
    dict[Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,8})$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=1024),
    BeforeValidator(_token_ids),
]
