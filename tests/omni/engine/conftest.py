import pytest

from tests.omni.engine import checkpoints


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return checkpoints.build("qwen3", tmp_path_factory.mktemp("tiny"))
