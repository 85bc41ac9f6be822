import pytest

from tests.stages.qwen3_asr import checkpoint


@pytest.fixture(scope="session")
def asr_folder(tmp_path_factory):
    return checkpoint.build(tmp_path_factory.mktemp("asr"))
