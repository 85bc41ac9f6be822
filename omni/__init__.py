"""ray-omni: multistage omni models, one Ray actor per stage. Importing it loads neither torch nor Ray."""

import sys

from omni import controllers, engine, media, models
from omni.client.client import Client
from omni.client.driver import drive
from omni.client.remote import connect
from omni.client.stream import Stream
from omni.config import Config, Limits
from omni.control.call import Call
from omni.control.controller import controller
from omni.control.run import Run
from omni.errors import (
    Cancelled,
    ConfigError,
    InvalidRequest,
    OmniError,
    Overloaded,
    RequestTimeout,
    StageDied,
    StageError,
    quote,
)
from omni.graph.functions import stage
from omni.graph.graph import Graph
from omni.graph.ports import Port
from omni.graph.protocol import Stage, StageContext, StageSpec, Task
from omni.graph.queues import changed_tasks, ready_tasks
from omni.models.loading import load
from omni.pipeline import Pipeline
from omni.runtime.ray.cluster import ray_cluster
from omni.types.events import (
    Audio,
    AudioDelta,
    Choice,
    Done,
    Event,
    Logprob,
    ReasoningDelta,
    Reply,
    Segment,
    StepStats,
    Tap,
    TensorDelta,
    TextDelta,
    Timings,
    ToolCall,
    Transcript,
    Usage,
    Video,
    Word,
)
from omni.types.payload import Payload
from omni.types.request import MEDIA_INPUTS, Request, transcribed
from omni.types.sampling import Sampling, TextSampling, TokenSampling
from omni.types.trace import Trace

__all__ = [
    "MEDIA_INPUTS", "Audio", "AudioDelta", "Call", "Cancelled", "Choice", "Client", "Config", "ConfigError", "Done",
    "Event", "Graph", "InvalidRequest", "Limits", "Logprob", "OmniError", "Overloaded", "Payload", "Pipeline", "Port",
    "ReasoningDelta", "Reply", "Request", "RequestTimeout", "Run", "Sampling", "Segment", "Stage", "StageContext",
    "StageDied", "StageError", "StageSpec", "StepStats", "Stream", "Tap", "Task", "TensorDelta", "TextDelta",
    "TextSampling", "Timings", "TokenSampling", "ToolCall", "Trace", "Transcript", "Usage", "Video", "Word",
    "changed_tasks", "connect", "controller", "controllers", "drive", "engine", "load", "media", "models", "quote",
    "ray_cluster", "ready_tasks", "stage", "transcribed",
]  # fmt: skip

# Where released modules lay. Programs import from there, and pickles name them.
_MOVED = {
    "client": ["driver", "remote", "stream"],
    "graph": ["functions", "ports", "protocol"],
    "models": ["hub"],
    "runtime.ray": ["runtime.cluster"],
    "types": ["events", "payload", "request", "sampling", "trace"],
}
for _package, _paths in _MOVED.items():
    for _path in _paths:
        _parent, _, _name = f"omni.{_path}".rpartition(".")
        sys.modules[f"omni.{_path}"] = sys.modules[f"omni.{_package}.{_name}"]
        setattr(sys.modules[_parent], _name, sys.modules[f"omni.{_path}"])
