import pytest

import omni
from tests.stages.moshi import reference

# A timing on a busy machine must not decide a test.
UNTIMED = {stage: {"real_time": False, "max_batch": 4} for stage in ("encoder", "thinker", "codec")}


def start(folder, **settings):
    overrides = {f"{stage}.{key}": value for stage, values in UNTIMED.items() for key, value in values.items()}
    return omni.Pipeline(folder, runtime="local", overrides=overrides | settings)


@pytest.fixture(scope="session")
def moshi_folder(tmp_path_factory):
    return reference.build(tmp_path_factory.mktemp("moshi"))


@pytest.fixture(scope="session")
def persona_folder(tmp_path_factory):
    sizes = reference.TINY | {"context": 70, "text_card": 360}
    return reference.build(tmp_path_factory.mktemp("persona"), sizes, persona=True)


@pytest.fixture(scope="module")
def moshi(moshi_folder):
    with start(moshi_folder) as pipeline:
        yield pipeline
