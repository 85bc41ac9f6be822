"""ray-omni: multistage omni models, one Ray actor per stage. Importing it loads neither torch nor Ray."""

from omni.client import Client
from omni.config import Config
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
    Done,
    Event,
    Reply,
    TensorDelta,
    TextDelta,
    Timings,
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
from omni.stream import Stream

__all__ = [
    "Audio", "AudioDelta", "Cancelled", "Client", "Config", "ConfigError", "Done", "Event", "Graph",
    "InvalidRequest", "OmniError", "Overloaded", "Pipeline", "Port", "Reply", "Request", "RequestTimeout",
    "Stage", "StageContext", "StageDied", "StageError", "StageSpec", "Stream", "Task", "TensorDelta",
    "TextDelta", "Timings", "Transcript", "Usage", "Video", "connect", "stage",
]  # fmt: skip
