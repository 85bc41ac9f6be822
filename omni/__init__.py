"""ray-omni: multistage omni models, one Ray actor per stage. Importing it loads neither torch nor Ray."""

from omni import controllers
from omni.client import Client
from omni.config import Config
from omni.control.call import Call
from omni.control.controller import controller
from omni.control.run import Run
from omni.driver import drive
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
from omni.events import (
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
from omni.functions import stage
from omni.graph import Graph
from omni.pipeline import Pipeline
from omni.ports import Port
from omni.protocol import Stage, StageContext, StageSpec, Task
from omni.remote import connect
from omni.request import Request
from omni.runtime.cluster import ray_cluster
from omni.stream import Stream
from omni.trace import Trace

__all__ = [
    "Audio", "AudioDelta", "Call", "Cancelled", "Choice", "Client", "Config", "ConfigError", "Done", "Event",
    "Graph", "InvalidRequest", "Logprob", "OmniError", "Overloaded", "Pipeline", "Port", "Reply", "Request",
    "RequestTimeout", "Run", "Stage", "StageContext", "StageDied", "StageError", "StageSpec", "StepStats",
    "Stream", "Tap", "Task", "TensorDelta", "TextDelta", "Timings", "ToolCall", "Trace", "Transcript",
    "Usage", "Video", "connect", "controller", "controllers", "drive", "ray_cluster", "stage",
]  # fmt: skip
