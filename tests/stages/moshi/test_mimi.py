"""Mimi on its released weights, against one whole pass of transformers'."""

import numpy as np
import pytest
import torch
import transformers

import omni
from omni.media import decode_audio
from omni.models import hub
from omni.types.events import collect
from tests.stages.lite.test_open_input import SENTENCES, pieces
from tests.stages.whisper import sounds
from tests.support import sent

pytestmark = pytest.mark.slow
MODEL = "kyutai/mimi"
RATE = 24_000
FRAMES = 170  # its window is 125, and our ring wraps at 144


@pytest.fixture(scope="module")
def mimi():
    settings = {"real_time": False, "max_batch": 4}
    with omni.Pipeline(MODEL, runtime="local", overrides={"encoder": settings, "codec": settings}) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def speech():
    said = omni.Audio(np.concatenate([sounds.say(text) for text in SENTENCES * 2]), sounds.RATE)
    return decode_audio(said, RATE, 60, "it")[: FRAMES * 1920]


@pytest.fixture(scope="module")
def oracle(mimi):
    return transformers.MimiModel.from_pretrained(hub.fetch_file(MODEL, "config.json").parent).eval()


@torch.no_grad()
def whole_pass(oracle, samples, codebooks):
    codes = oracle.encode(torch.tensor(samples)[None, None], num_quantizers=codebooks).audio_codes
    return codes[0].T.numpy(), oracle.decode(codes).audio_values.flatten().numpy()


def test_codes_and_sound_in_any_pieces_and_among_others_equal_one_whole_pass(mimi, oracle, speech):
    codes, sound = whole_pass(oracle, speech, 8)
    short = speech[9600 : 9600 + 25 * 1920]
    other = mimi.stream(inputs={"audio": omni.Audio(short, RATE)}, sampling={"encoder": {"codebooks": 32}})
    reply = collect(sent(mimi, "audio", pieces(speech, 777, RATE)))
    np.testing.assert_array_equal(reply.outputs["codes"], codes)
    np.testing.assert_allclose(reply.audio.samples, sound, atol=1e-4)
    codes, sound = whole_pass(oracle, short, 32)
    reply = collect(list(other))
    np.testing.assert_array_equal(reply.outputs["codes"], codes)
    np.testing.assert_allclose(reply.audio.samples, sound, atol=1e-4)


def test_another_rate_and_a_last_part_of_a_frame(mimi):
    said = sounds.say("Good morning.")
    whole = mimi.generate(inputs={"audio": omni.Audio(said, sounds.RATE)})
    assert len(whole.outputs["codes"]) == -(-len(said) // 1280)
    np.testing.assert_array_equal(collect(sent(mimi, "audio", pieces(said, 501))).audio.samples, whole.audio.samples)
    decoded = mimi.generate(inputs={"codes": whole.outputs["codes"]}, modalities=["audio"])
    np.testing.assert_array_equal(decoded.audio.samples, whole.audio.samples)


@pytest.mark.parametrize(
    "inputs",
    [
        {"codes": np.array([[2048]])},
        {"codes": np.zeros((1, 33), np.int64)},
        {"audio": omni.Audio(np.full(9, np.nan, np.float32), RATE)},
    ],
)
def test_bad_input_is_refused(mimi, inputs):
    with pytest.raises(omni.InvalidRequest, match="must be"):
        mimi.generate(inputs=inputs, modalities=["audio"])
