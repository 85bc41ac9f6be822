import pytest

from tests.deployments.sounds import pcm
from tests.test_recipes import serving


@pytest.fixture(scope="package")
def base_url():
    with serving("lite") as (client, _):
        yield str(client.base_url).rstrip("/")


@pytest.fixture(scope="package")
def speech(lite):
    """A question with no pause in it, as 16-bit PCM at 24 kHz."""
    return pcm(lite.generate(inputs={"text": "What is the capital of France?"}, voice="ljspeech", seed=1).audio)
