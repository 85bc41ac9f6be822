import pytest

from examples import tiny_qwen_tts
from tests.stages.qwen3_tts.support import MODELS, start


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("tts")
    return {name: tiny_qwen_tts.build(root / name, *shape) for name, shape in MODELS.items()}


@pytest.fixture(scope="module")
def base(models):
    with start(models["base"], **{"limits.max_restarts": 99}) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def custom(models):
    with start(models["custom"]) as pipeline:
        yield pipeline
