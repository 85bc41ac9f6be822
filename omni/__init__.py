"""ray-omni: multistage omni models, one Ray actor per stage. Importing it loads neither torch nor Ray."""

from omni import controllers
from omni.client.client import Client
from omni.client.driver import drive
from omni.client.remote import connect
from omni.client.stream import Stream
from omni.config import Config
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
)
from omni.graph.functions import stage
from omni.graph.graph import Graph
from omni.graph.ports import Port
from omni.graph.protocol import Stage, StageContext, StageSpec, Task
from omni.pipeline import Pipeline
from omni.runtime.ray.cluster import ray_cluster
from omni.types.events import (
    Audio,
    AudioDelta,
    Choice,
    Done,
    Event,
    Logprob,
    Reply,
    StepStats,
    Tap,
    TensorDelta,
    TextDelta,
    Timings,
    ToolCall,
    Transcript,
    Usage,
    Video,
)
from omni.types.request import Request
from omni.types.trace import Trace

__all__ = [
    "Audio", "AudioDelta", "Call", "Cancelled", "Choice", "Client", "Config", "ConfigError", "Done", "Event",
    "Graph", "InvalidRequest", "Logprob", "OmniError", "Overloaded", "Pipeline", "Port", "Reply", "Request",
    "RequestTimeout", "Run", "Stage", "StageContext", "StageDied", "StageError", "StageSpec", "StepStats",
    "Stream", "Tap", "Task", "TensorDelta", "TextDelta", "Timings", "ToolCall", "Trace", "Transcript",
    "Usage", "Video", "connect", "controller", "controllers", "drive", "ray_cluster", "stage",
]  # fmt: skip
