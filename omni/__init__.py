"""ray-omni: multistage omni models, one Ray actor per stage. Importing it loads neither torch nor Ray."""

from omni import controllers, engine, media, models
from omni.client.client import Client
from omni.client.driver import drive
from omni.client.remote import connect
from omni.client.stream import Stream
from omni.config import Config, Limits, Settings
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
    AudioDelta,
    Choice,
    Done,
    Event,
    ReasoningDelta,
    Reply,
    StepStats,
    Tap,
    TensorDelta,
    TextDelta,
    Timings,
    ToolCall,
    Transcript,
    TranscriptDelta,
)
from omni.types.payload import Payload
from omni.types.request import MEDIA_INPUTS, Request, transcribed
from omni.types.sampling import Sampling, TextSampling, TokenSampling
from omni.types.trace import Trace
from omni.types.values import (
    Audio,
    Completion,
    FunctionCall,
    Logprob,
    PartialTranscription,
    Segment,
    Speech,
    Transcription,
    Usage,
    Video,
    Word,
)

__all__ = [
    "MEDIA_INPUTS", "Audio", "AudioDelta", "Call", "Cancelled", "Choice", "Client", "Completion", "Config",
    "ConfigError", "Done", "Event", "FunctionCall", "Graph", "InvalidRequest", "Limits", "Logprob", "OmniError",
    "Overloaded", "PartialTranscription", "Payload", "Pipeline", "Port", "ReasoningDelta", "Reply", "Request",
    "RequestTimeout", "Run", "Sampling", "Segment", "Settings", "Speech", "Stage", "StageContext", "StageDied",
    "StageError", "StageSpec", "StepStats", "Stream", "Tap", "Task", "TensorDelta", "TextDelta", "TextSampling",
    "Timings", "TokenSampling", "ToolCall", "Trace", "Transcript", "TranscriptDelta", "Transcription", "Usage", "Video",
    "Word", "changed_tasks", "connect", "controller", "controllers", "drive", "engine", "load", "media", "models",
    "quote", "ray_cluster", "ready_tasks", "stage", "transcribed",
]  # fmt: skip
