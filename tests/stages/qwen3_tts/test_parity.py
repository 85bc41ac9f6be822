"""Greedy codes and their sound, against the makers' package."""

import numpy as np
import pytest

from examples import qwen_tts_reference
from tests.stages.qwen3_tts.support import MODELS, TEXT, clip, codes_of, request, start

pytestmark = pytest.mark.slow

WHOLE = {"non_streaming_mode": True}
STREAM = {"non_streaming_mode": False}
CLONED = {"ref_audio": clip(), "ref_text": "This is what the clip says."}
# The model, and the reference's arguments.
CASES = [
    *((model, {"speaker": "ryan"}) for model in ("custom", "small custom")),
    ("custom", {"speaker": "Vivian", "language": "German", "instruct": "Whisper, and slowly."}),
    ("custom", {"speaker": "vivian", "instruct": "Shout.", "text": "Hi"} | STREAM),
    ("custom", {"speaker": "eric"} | STREAM),
    ("custom", {"speaker": "eric", "language": "chinese", "text": "你好，世界。"}),
    ("custom", {"speaker": "eric", "language": "english"}),
    ("design", {"instruct": "A calm old man"}),
    ("design", {"instruct": "A child", "language": "english"} | STREAM),
    *((model, CLONED) for model in ("base", "small base")),
    ("base", CLONED | WHOLE | {"language": "german"}),
    ("base", {"ref_audio": clip(1.3, 1), "x_vector_only_mode": True}),
    ("base", {"ref_audio": clip(1.3, 1), "x_vector_only_mode": True} | WHOLE),
    # Past Mimi's window of 10 s, with a text that is shorter than the clip, and past the 24 s where it restarts.
    ("base", {"ref_audio": clip(21, 2), "ref_text": "Short.", "max_new_tokens": 80}),
    ("custom", {"speaker": "ryan", "max_new_tokens": 400}),
]


@pytest.fixture(scope="module")
def expected(models):
    calls = []
    for model, given in CASES:
        own = {"text": TEXT, "language": "auto", "max_new_tokens": 60} | given
        calls.append(
            (models[model], own | ({"ref_audio": (own["ref_audio"].samples, 24_000)} if "ref_audio" in own else {}))
        )
    return qwen_tts_reference.speak(calls)


def ours(text=TEXT, max_new_tokens=60, speaker=None, instruct=None, **given):
    talker = {name: given.pop(name) for name in ("language", "non_streaming_mode") if name in given}
    talker |= {"temperature": 0} | ({"instructions": instruct} if instruct else {})
    return request(text, max_new_tokens, talker, voice=speaker, **given)


@pytest.mark.parametrize("kernels", ["numba", "torch"])
@pytest.mark.parametrize("model", MODELS)
def test_codes_and_the_streamed_sound_equal_the_references(models, expected, model, kernels):
    with start(models[model], **{"talker.kernels": kernels, "codec.kernels": kernels}) as pipeline:
        for (name, given), theirs in zip(CASES, expected, strict=True):
            for _ in range(2 * (name == model)):  # the second time from the caches
                reply = pipeline.generate(ours(**given))
                assert codes_of(reply) == theirs["codes"].tolist(), given
                np.testing.assert_allclose(reply.audio.samples, theirs["samples"], atol=2e-5)
                ran_out = len(theirs["codes"]) == given.get("max_new_tokens", 60) - 1
                assert reply.finish_reason == ("length" if ran_out else "stop")


def test_the_cases_can_tell(expected):
    lengths = [len(each["codes"]) for each in expected]
    assert min(lengths) < 59
    assert lengths[-2] + 21 * 12.5 > 310
    assert len({each["codes"].tobytes() for each in expected}) == len(CASES)
    assert all(1e-3 < np.abs(each["samples"]).max() < 1 for each in expected)
