"""What a request and the config may set for the endpoint thinker."""

import re
from typing import Any

from pydantic import Field, create_model, field_validator

from omni import Request, Sampling, Settings, TextSampling

# What OpenAI's chat API has of a thinker's settings, and the few that its imitators agree on.
FORWARDED = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "repetition_penalty",
             "max_tokens", "stop", "logit_bias", "response_format")  # fmt: skip
TOOL_SETTINGS = ("tool_choice", "parallel_tool_calls")
_FIELDS: dict[str, Any] = {name: (info.annotation, info) for name, info in TextSampling.model_fields.items()}
_FIELDS["reasoning"] = (Request.model_fields["reasoning"].annotation, None)  # with its levels
EndpointSampling = create_model(
    "EndpointSampling",
    __base__=Sampling,
    **{name: _FIELDS[name] for name in (*FORWARDED, *TOOL_SETTINGS, "reasoning", "spoken")},
)


class EndpointSettings(Settings):
    url: str = Field(max_length=4096)
    model: str
    api_key_env: str | None = Field(None, min_length=1, max_length=4096)

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^?#\s]*)?", url):
            raise ValueError("it is like http://127.0.0.1:11434/v1; a key goes in the variable api_key_env names")
        return url
