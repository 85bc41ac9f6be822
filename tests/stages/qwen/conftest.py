import pytest

pytest.register_assert_rewrite("tests.stages.qwen.oracle")

from examples import tiny_qwen as tiny  # noqa: E402
from tests.stages.qwen.oracle import Oracle, start  # noqa: E402


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    made = {family: tmp_path_factory.mktemp(family) for family in (tiny.Q25, tiny.Q3)}
    for family, folder in made.items():
        tiny.build(family, folder)
    return made


@pytest.fixture(scope="session", params=[tiny.Q25, tiny.Q3])
def family(request):
    return request.param


@pytest.fixture(scope="session")
def oracle(folders, family):
    return Oracle(folders[family])


@pytest.fixture(scope="session")
def pipeline(folders, family):
    with start(folders[family]) as pipeline:
        yield pipeline
