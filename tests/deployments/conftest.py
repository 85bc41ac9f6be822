import pytest

from tests.deployments.servers import served
from tests.support import eventually, is_idle


@pytest.fixture(scope="session")
def _lite_server(lite):
    with served(lite) as url:
        yield url


@pytest.fixture
def lite_url(_lite_server, lite):
    yield _lite_server
    eventually(lambda: is_idle(lite.stats()))
