"""All that is known of a model before torch is imported: its files, its size, and whether the engine can run it."""

from omni.models import hub
from omni.models.architectures import ENGINE_SETTINGS, THINKER_OUTPUTS, THINKER_SETTINGS, check_supported
from omni.models.sizes import (
    Sizing,
    cache_bytes,
    decoder_parameters,
    language_model_parameters,
    max_cache_bytes,
    weight_bytes,
)
from omni.models.threads import wait_passively

__all__ = [
    "ENGINE_SETTINGS", "THINKER_OUTPUTS", "THINKER_SETTINGS", "Sizing", "cache_bytes", "check_supported",
    "decoder_parameters", "hub", "language_model_parameters", "max_cache_bytes", "wait_passively", "weight_bytes",
]  # fmt: skip
