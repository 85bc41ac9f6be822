"""The endpoint thinker as a graph sees it."""

from omni import Config, ConfigError, Port, Stage, StageContext, StageSpec
from stages.endpoint.settings import EndpointSampling, EndpointSettings


def specs(config: Config) -> list[StageSpec]:
    stage = config.stage("thinker")
    if not stage.model:
        raise ConfigError("thinker.url needs thinker.model, the name that the endpoint knows the model by")
    if stage.replicas > 1:
        raise ConfigError("one thinker with a url serves all requests, and alone can resume them; remove its replicas")
    optional = dict.fromkeys(["transcripts", "tools", "images", "details"], Port("list", optional=True))
    thinker = StageSpec(
        name="thinker",
        load=_load,
        inputs={"messages": Port("list")} | optional,
        outputs={"text": Port("text", detailed=True)},
        sampling=EndpointSampling,
        settings=EndpointSettings,
    )
    return [thinker]


def _load(context: StageContext) -> Stage:
    from stages.endpoint.stage import EndpointThinker

    return EndpointThinker(context)
