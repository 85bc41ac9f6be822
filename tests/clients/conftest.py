import pytest

from tests.deployments.sounds import pcm
from tests.test_recipes import serving


@pytest.fixture(scope="package")
def base_url():
    """These clients send no seed, and with the voice's own noise Whisper sometimes mishears the reply."""
    with serving("lite", "--set", "talker.sampling.temperature=0") as (client, _):
        yield str(client.base_url).rstrip("/")


@pytest.fixture(scope="package")
def speech(lite):
    """A question with no pause in it, as 16-bit PCM at 24 kHz."""
    return pcm(lite.generate(inputs={"text": "What is the capital of France?"}, voice="ljspeech", seed=1).audio)
