"""A text-only language model as the thinker. The engine runs it as it is."""

from functools import partial

from omni import Config, Stage, StageContext, StageSpec
from omni.models import hub, text_thinker_spec


def specs(config: Config, model: str) -> list[StageSpec]:
    revision = config.stage("thinker").revision
    load = partial(_load, model, revision, config.system_prompt)
    return [text_thinker_spec(config, model, load, hub.read_config(model, revision))]


def _load(model: str, revision: str | None, system_prompt: str | None, context: StageContext) -> Stage:
    from omni.engine import ChatThinker

    return ChatThinker(context, hub.fetch_checkpoint(model, revision), system_prompt)
