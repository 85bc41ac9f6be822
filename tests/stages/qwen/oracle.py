"""One request, put to our pipeline and to the reference."""

import numpy as np
import torch

import omni
from examples import tiny_qwen as tiny
from stages.qwen.omni2_5.thinker import Qwen25Thinker
from tests.stages.qwen.reference import load_model, reference

TEXT_TOKENS = 10
TALKER_STEPS = 20
_random = np.random.default_rng(0)


def clip(samples):
    return omni.Audio(_random.normal(0, 0.1, samples).astype(np.float32), 16_000)


def picture(height, width):
    return _random.integers(0, 256, (height, width, 3), dtype=np.uint8)


def video(frames, fps=2.0, samples=None, size=(64, 96)):
    return omni.Video(np.stack([picture(*size) for _ in range(frames)]), fps, clip(samples) if samples else None)


def turn(role, *parts):
    kinds = {str: "text", omni.Audio: "audio", np.ndarray: "image", omni.Video: "video"}
    return {"role": role, "content": [{"type": kinds[type(part)], kinds[type(part)]: part} for part in parts]}


def user(*parts):
    return [turn("user", *parts)]


CASES = {
    "text": user("Say hi."),
    "long text": user("Tell me all about it. " * 5),
    "turns": [turn("system", "Be kind."), *user("One?"), turn("assistant", "Yes."), *user("Two?")],
    "audio": user(clip(20_000), "What is this?"),
    "short audio": user(clip(6500)),
    "clips": user(clip(6500), "and", clip(48_123), clip(9000)),
    "image": user(picture(64, 96), "Describe."),
    "images": user(picture(300, 411), "or", picture(20, 30)),
    "video": user(video(6), "What happens?"),
    "slow video": user(video(4, fps=0.7)),
    "all": user(clip(20_000), picture(64, 96), video(4), "All of it."),
    "media over turns": [*user(picture(90, 64)), turn("assistant", "A cat."), *user(clip(17_000), video(4), "Now?")],
    "video with sound": user(video(12, samples=96_000), "Listen."),
    "sound ends early": user(video(12, samples=20_000, size=(200, 200))),
    "picture ends early": user(video(4, samples=80_000), clip(9000)),
    "sound then image": user(video(6, samples=30_000, size=(256, 256)), picture(64, 64), "Both."),
    "wide video, brief sound": user(video(4, samples=33_000, size=(32, 1900))),
    "image then sound": user(picture(64, 64), video(4, fps=0.3, samples=100_000)),
    "long audio": user(clip(17 * 16_000 + 170)),
}


def settings(family, kernels):
    """Small prefill chunks, so that they cut through media. float32 on a GPU too, where parity is proved in it."""
    engine = {"prefill_chunk": 16, "dtype": "float32", "kv_cache_mb": 64, "threads": 1, "kernels": kernels}
    codec = {} if family == tiny.Q25 else {"dtype": "float32", "kernels": kernels}
    return {"thinker": engine, "talker": engine, "codec": codec}


def start(folder, runtime="local", kernels="auto", **overrides):
    return omni.Pipeline(folder, runtime=runtime, overrides=settings(tiny.family_of(folder), kernels) | overrides)


def request(messages, seed=0, max_tokens=TEXT_TOKENS, codec=None, voice=None, **talker):
    """Greedy. The minimum lengths keep clear of the reference's crashes."""
    talker = {"temperature": 0, "max_tokens": TALKER_STEPS, "min_tokens": 3} | talker
    sampling = {"thinker": {"min_tokens": min(2, max_tokens), "temperature": 0}, "talker": talker, "codec": codec or {}}
    wanted = ["text", "tokens", "codes", "audio"]
    return omni.Request(
        messages=messages, seed=seed, max_tokens=max_tokens, sampling=sampling, modalities=wanted, voice=voice
    )


class Oracle:
    def __init__(self, folder, **options):
        self.family = tiny.family_of(folder)
        self.model = load_model(folder, **{"dtype": torch.float32} | options)
        self.processor = tiny.load_processor(folder)
        self.eos = self.processor.tokenizer.eos_token_id
        self.exact_codec = {"wait_for_all": True} if self.family == tiny.Q25 else {}

    def inputs(self, messages, speaks=True):
        if self.family == tiny.Q25 and speaks:
            if messages[0]["role"] == "system":
                (own,), first, *rest = messages[0]["content"], *messages[1:]
                messages = [first | {"content": [own | {"text": own["text"] + "\n\n"}, *first["content"]]}, *rest]
            messages = [turn("system", Qwen25Thinker.system_prompt), *messages]
        audio = []
        owners = []
        images = []
        videos = []
        for part in (part for message in messages for part in message["content"]):
            value = part[part["type"]]
            if part["type"] == "image":
                images.append(value)
            elif part["type"] == "video":
                videos.append(value)
            if sound := value if part["type"] == "audio" else getattr(value, "audio", None):
                audio.append(sound.samples)
                owners.append(None if sound is value else len(videos) - 1)
        with_sound = any(owner is not None for owner in owners)
        options = {"fps": videos[0].fps} if videos else {}
        options |= {"load_audio_from_video": True, "audio_from_video_indices": owners} if with_sound else {}
        text = self.processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        media = {"audio": audio or None, "images": images or None, "videos": [v.frames for v in videos] or None}
        inputs = self.processor(text=[text], **media, return_tensors="pt", **options).to(self.model.device)
        return dict(inputs) | {"use_audio_in_video": with_sound}

    def answer(self, messages, seed=0, max_tokens=TEXT_TOKENS, steps=TALKER_STEPS, speaks=True, **options):
        """(tokens, codes [frames, groups], samples). It never speaks its last token, so it gets one more than we do."""
        lengths = {"thinker_min_new_tokens": min(2, max_tokens), "talker_min_new_tokens": 3}
        tokens, codes, samples = reference(
            self.model, self.inputs(messages, speaks), self.eos, max_tokens + 1, steps, seed, **lengths | options
        )
        return tokens[:-1].tolist(), codes.view(-1, codes.shape[-1]).T.tolist(), samples.cpu().numpy()


def assert_equal(reply, expected, tolerance=1e-4):
    tokens, codes, samples = expected
    assert reply.outputs["tokens"] == tokens
    assert reply.outputs["codes"].tolist() == codes
    assert (reply.audio.samples.shape, reply.audio.sample_rate) == (samples.shape, 24_000)
    np.testing.assert_allclose(reply.audio.samples, samples, atol=tolerance, rtol=0)
