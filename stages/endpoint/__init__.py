"""A thinker that asks any server with OpenAI's chat API."""

from stages.endpoint.spec import specs

__all__ = ["specs"]
