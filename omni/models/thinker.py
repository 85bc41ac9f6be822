"""The spec of a thinker that reads a conversation as text."""

from collections.abc import Callable
from functools import partial
from typing import Any

from omni.config import Config
from omni.graph.ports import Port
from omni.graph.protocol import Stage, StageContext, StageSpec
from omni.models import hub
from omni.models.architectures import check_supported, text_config
from omni.models.settings import THINKER_OUTPUTS, ThinkerSettings
from omni.models.sizes import Sizing, cache_bytes, language_model_parameters, max_cache_bytes
from omni.types.sampling import TextSampling

_REPLY_TOKENS = 1024  # that a prompt and a default reply reserve


def text_thinker_spec(
    config: Config,
    model: str,
    load: Callable[[StageContext], Stage],
    decoder: dict[str, Any],
    prefix: str = "",
) -> StageSpec:
    """`decoder` is the language model's section of config.json, and the names of its tensors start with `prefix`."""
    check_supported(model, decoder)
    decoder = text_config(decoder)
    settings = config.settings("thinker", ThinkerSettings)
    sizing = Sizing.read(model, settings.revision, decoder, language_model_parameters(decoder), prefix)
    optional = Port("list", optional=True)
    return StageSpec(
        name="thinker",
        load=load,
        fetch=partial(hub.fetch_checkpoint, model, settings.revision),
        inputs={"messages": Port("list"), "transcripts": optional, "tools": optional},
        outputs=THINKER_OUTPUTS,
        sampling=TextSampling,
        settings=ThinkerSettings,
        size=sizing("thinker", config.stage("thinker")).total,
        sizing=sizing,
        working=10**9,
        cache=cache_bytes(decoder, settings.max_batch * _REPLY_TOKENS, settings.dtype),
        max_cache=max_cache_bytes(decoder, settings),
    )
