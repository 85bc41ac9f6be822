import pytest

from tests.deployments.sounds import pcm
from tests.test_recipes import serving


@pytest.fixture(scope="package")
def base_url():
    with serving("lite") as (client, _):
        yield str(client.base_url).rstrip("/")


@pytest.fixture(scope="package")
def speech(question):
    """The question as 16-bit PCM at 24 kHz."""
    return pcm(question)
