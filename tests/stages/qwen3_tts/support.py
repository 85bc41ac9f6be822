import numpy as np

import omni

MODELS = {
    "base": ("base", "tiny"),
    "small base": ("base", "narrow"),
    "custom": ("custom_voice", "tiny"),
    "small custom": ("custom_voice", "narrow"),
    "design": ("voice_design", "tiny"),
}
TEXT = "Hello there, it's the morning and all is well."
LONG = "It's the morning, and the birds are singing in the trees. " * 12  # three pieces


def start(folder, runtime="local", **settings):
    return omni.Pipeline(folder, runtime=runtime, overrides={"talker.kv_cache_mb": 16} | settings)


def clip(seconds=2.0, seed=0):
    """Tones that come and go, with noise."""
    time = np.arange(int(seconds * 24_000)) / 24_000
    random = np.random.default_rng(seed)
    tones = sum(
        np.sin(2 * np.pi * random.uniform(100, 3000) * time) * np.sin(random.uniform(1, 9) * time) for _ in "abcd"
    )
    return omni.Audio((0.1 * tones + 0.02 * random.standard_normal(len(time))).astype(np.float32), 24_000)


def request(text=TEXT, steps=24, talker=(), **fields):
    own = {"max_tokens": steps} | dict(talker)
    usual = {"seed": 1, "modalities": ["audio"], "taps": ["talker->codec"], "sampling": {"talker": own}}
    return omni.Request(inputs={"text": text}, **usual | fields)


def codes_of(reply):
    return [frame for chunk in reply.taps["talker->codec"] for frame in np.asarray(chunk.get("codes", [])).tolist()]


def assert_same_speech(one, other):
    assert codes_of(one) == codes_of(other) != []
    assert one.finish_reason == other.finish_reason
    np.testing.assert_allclose(one.audio.samples, other.audio.samples, atol=2e-5)
