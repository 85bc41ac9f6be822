"""The models at one address, and which of them a request means."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import omni
from deployments.http.errors import unknown_model

OPENAI_MODELS = re.compile(r"(tts|whisper|gpt|chatgpt)-[\w.-]+|o[134](-[\w.-]+)?")


def chats(graph: omni.Graph) -> bool:
    return "messages" in graph.inputs


def speaks(graph: omni.Graph) -> bool:
    return "text" in graph.inputs and "audio" in graph.outputs


def hears(graph: omni.Graph) -> bool:
    return "clips" in graph.inputs


def is_duplex(graph: omni.Graph) -> bool:
    """Whether it listens while it speaks, with no turns."""
    return graph.can_stay_open("audio") and {"text", "audio"} <= set(graph.outputs) and not chats(graph)


def converses(graph: omni.Graph) -> bool:
    return is_duplex(graph) or (chats(graph) and hears(graph) and "audio" in graph.outputs)


def sees(graph: omni.Graph) -> bool:
    return "images" in graph.inputs


class Models:
    def __init__(self, pipelines: Sequence[omni.Pipeline]) -> None:
        self.first = pipelines[0]
        self._pipelines = pipelines

    def __iter__(self) -> Iterator[omni.Pipeline]:
        return iter(self._pipelines)

    @property
    def config(self) -> omni.Config:
        """For the server's own settings and limits."""
        return self.first.config

    @property
    def names(self) -> list[str]:
        return [pipeline.config.served_name for pipeline in self]

    @property
    def healthy(self) -> bool:
        return all(pipeline.healthy for pipeline in self)

    def named(self, name: Any) -> omni.Pipeline:
        for pipeline in self:
            if name == pipeline.config.served_name:
                return pipeline
        raise unknown_model(name, *self.names)

    def choose(self, name: Any, fits: Callable[[omni.Graph], bool]) -> omni.Pipeline:
        """With no name it is the first that fits. So it is with one of OpenAI's, which clients often have built in."""
        if name and isinstance(name, str):  # the route reports any other type
            if name in self.names:
                return self.named(name)
            for pipeline in self:
                if name in pipeline.adapters:
                    return pipeline
            if not OPENAI_MODELS.fullmatch(name):
                raise unknown_model(name, *self.names)
        return next((pipeline for pipeline in self if fits(pipeline.graph)), self.first)
