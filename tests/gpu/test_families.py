"""Every family through its CUDA graphs on the stand-in GPU, against its reply on the CPU."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch

import omni
from examples import tiny_qwen
from omni.engine.kernels.cpu import panels
from omni.engine.model.decoder import Decoder
from omni.types.events import collect
from stages.cascade import LITE
from stages.qwen.omni3 import talker
from tests import packers
from tests.gpu import device, stand_in
from tests.omni.engine import checkpoints
from tests.omni.engine.test_adapters import train
from tests.stages.moshi import reference as moshi
from tests.stages.moshi.test_moshi import noise
from tests.stages.qwen import oracle
from tests.stages.qwen.weights.test_quantized import DECODERS, widened
from tests.stages.qwen3_tts import support as tts
from tests.stages.smolvlm.pictures import MODEL, disc, user
from tests.stages.whisper.sounds import RATE, say
from tests.support import by_name, sent, spoken

SMALL = {"dtype": "float32", "max_batch": 2, "prefill_chunk": 160}
THINKERS = r"^base_model\.model\.model\.(language_model\.)?layers"
HELLO = [{"role": "user", "content": "Hello"}]


def replies(model, settings, requests):
    with omni.Pipeline(model, runtime="local", overrides=settings) as pipeline, device.counting() as counts:
        streams = [pipeline.stream(request) for request in requests]
        return [collect(list(stream)) for stream in streams], pipeline.stats()["stages"], counts


def assert_same_on_gpu(model, settings, requests):
    expected, *_ = replies(model, settings, requests)
    with stand_in.installed():
        found, stages, counts = replies(model, settings, requests)
    for stage in stages:
        assert stage.get("cuda_graphs", True), f"the {stage['name']} lacks graphs"
        assert stage.get("kernel_fallbacks", {}) == {}
        assert stage["gpu_share"]
    assert counts.replays
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.transcript, ours.tokens) == (theirs.transcript, theirs.tokens), "the tokens differ"
        if theirs.audio:
            np.testing.assert_allclose(ours.audio.samples, theirs.audio.samples, atol=2e-4, rtol=0)
    return found


def omni_settings(family):
    codec = {"max_batch": 2} | ({"dtype": "float32"} if family == tiny_qwen.Q3 else {})
    return {"thinker": SMALL, "talker": SMALL, "codec": codec}


@pytest.mark.slow
def test_qwen_omni_with_text_clips_pictures_video_beams_and_a_schema(folders, family):
    requests = [oracle.request(oracle.CASES[case]) for case in ("turns", "all", "clips", "video with sound")]
    requests.append(oracle.request(oracle.user(oracle.clip(20 * 16_000 + 77))))  # several windows
    plain = {"messages": oracle.CASES["text"], "max_tokens": 8, "modalities": ["text"]}
    requests.append(omni.Request(**plain, sampling={"thinker": {"beam_width": 2}}))
    requests.append(omni.Request(**plain, response_format={"type": "json_object"}))
    assert_same_on_gpu(folders[family], omni_settings(family), requests)


@pytest.mark.slow
def test_qwen_omni_with_quantized_weights(family, tmp_path):
    tiny_qwen.build(family, tmp_path / "plain", resize=lambda config: widened(config, kv_heads=2))
    packers.pack(tmp_path / "plain", tmp_path, ["awq"], DECODERS)
    assert_same_on_gpu(tmp_path / "awq", omni_settings(family), [oracle.request(oracle.CASES["audio"])])


@pytest.mark.slow
def test_qwen_omni_with_an_adapter(folders, family, tmp_path):
    train(oracle.Oracle(folders[family]).model.thinker, tmp_path, THINKERS, target_modules=["q_proj", "v_proj"])
    settings = omni_settings(family) | {"thinker": SMALL | {"adapters": {"tuned": tmp_path}}}
    request = oracle.request(oracle.CASES["text"]).model_copy(update={"adapter": "tuned"})
    assert_same_on_gpu(folders[family], settings, [request])


@pytest.mark.slow
def test_qwen_omni_in_the_default_bfloat16_has_all_its_graphs(folders, family):
    settings = {f"{stage}.max_batch": 2 for stage in ("thinker", "talker", "codec")} | {"thinker.prefill_chunk": 160}
    with stand_in.installed():
        (reply,), stages, _ = replies(folders[family], settings, [oracle.request(oracle.CASES["all"], min_tokens=20)])
    assert [stage["cuda_graphs"] for stage in stages] == [True] * 3
    assert 0.01 < reply.audio.samples.std() < 0.5


def test_qwen3_tts_clones_a_voice(models):
    voice = {"ref_audio": tts.clip(), "ref_text": "What it says."}
    requests = [tts.request(talker={"temperature": 0}, **voice), tts.request("Hello.", 9, {"temperature": 0}, **voice)]
    assert_same_on_gpu(models["base"], {"talker": SMALL, "codec": {"dtype": "float32", "max_batch": 2}}, requests)


def test_open_text_to_qwen3_tts(models):
    voice = {"ref_audio": tts.clip(), "ref_text": "What it says."}
    request = tts.request(talker={"temperature": 0}, **voice)
    settings = {"talker": SMALL, "codec": {"dtype": "float32", "max_batch": 2}}
    (expected,), *_ = replies(models["base"], settings, [request])
    with stand_in.installed(), omni.Pipeline(models["base"], runtime="local", overrides=settings) as pipeline:
        with device.counting() as counts:
            found = collect(sent(pipeline, "text", request.inputs["text"], request, inputs={}))
        stages = pipeline.stats()["stages"]
    assert counts.replays
    assert all(stage.get("cuda_graphs", True) for stage in stages)
    np.testing.assert_allclose(found.audio.samples, expected.audio.samples, atol=2e-4, rtol=0)


def test_a_thinker_with_adapters_by_request_and_merged_and_with_rounded_weights(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(panels, "MULTIPLIES_BYTES", False)  # a GPU does not round activations
    train(checkpoints.oracle(tiny), tmp_path / "adapter", target_modules="all-linear", r=4)
    merged = shutil.copytree(tmp_path / "adapter", shutil.copytree(tiny, tmp_path / "merged"), dirs_exist_ok=True)
    plain, adapted = (omni.Request(messages=HELLO, max_tokens=12, adapter=name) for name in (None, "tuned"))
    settings = SMALL | {"quantize": "int4", "adapters": {"tuned": tmp_path / "adapter"}}
    one, other = assert_same_on_gpu(omni.Graph([checkpoints.spec(tiny)]), {"thinker": settings}, [plain, adapted])
    assert one.tokens != other.tokens
    assert_same_on_gpu(omni.Graph([checkpoints.spec(merged)]), {"thinker": SMALL}, [plain])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral", "gemma3_text", "phi4", "qwen3_5_text"])
def test_thinkers_with_windows_longrope_and_states(tmp_path, kind):
    graph = omni.Graph([checkpoints.spec(checkpoints.build(kind, tmp_path))])
    requests = [omni.Request(messages=[{"role": "user", "content": "Hello " * n}], max_tokens=24) for n in (1, 12)]
    assert_same_on_gpu(graph, {"thinker": SMALL}, requests)


@pytest.mark.slow
def test_qwen3_asr(asr_folder):
    requests = [omni.Request(**spoken(omni.Audio(say(text), RATE))) for text in ("Hello.", "Good morning to you.")]
    assert_same_on_gpu(asr_folder, {"listener": SMALL}, requests)


@pytest.mark.slow
@pytest.mark.parametrize("persona", [False, True])
def test_moshi_between_mimis_halves(tmp_path, persona):
    folder = moshi.build(tmp_path, moshi.TINY | {"text_card": 360}, persona)
    requests = [omni.Request(inputs={"audio": noise(frames)}, temperature=0) for frames in (24, 9, 5)]
    settings = {stage: {"max_batch": 6} for stage in ("encoder", "codec")}
    assert_same_on_gpu(folder, settings | {"thinker": {"max_batch": 6, "dtype": "float32"}}, requests)


@pytest.mark.parametrize("own", [True, False])
def test_a_thinker_with_a_draft_model(tiny, tmp_path, own):
    draft = tiny if own else shutil.copytree(tiny, tmp_path / "draft")
    request = omni.Request(messages=HELLO, max_tokens=20, temperature=0)
    graph = omni.Graph([checkpoints.spec(tiny)])
    settings = {"thinker": SMALL | {"draft": draft}}
    with stand_in.installed(), omni.Pipeline(graph, runtime="local", overrides=settings) as pipeline:
        with mock.patch("torch.cuda.graph", side_effect=AssertionError("a capture after the start")):
            reply = pipeline.generate(request)
        (stats,) = pipeline.stats()["stages"]
    assert list(reply.tokens) == checkpoints.reference(tiny, "Hello", 20)
    assert stats["accepted_tokens"]
    assert stats["cuda_graphs"]


@pytest.mark.slow
def test_a_mixture_of_experts_drafts_only_if_asked(folders):
    request = omni.Request(messages=HELLO, max_tokens=12, modalities=["text"], logit_bias={"70": 100})
    drafted = {}
    for draft in ("auto", "lookup"):
        settings = omni_settings(tiny_qwen.Q3) | {"thinker": SMALL | {"draft": draft}}
        with stand_in.installed():
            _, (thinker, *_), _ = replies(folders[tiny_qwen.Q3], settings, [request])
        drafted[draft] = thinker["draft_tokens"]
    assert drafted["auto"] == 0
    assert drafted["lookup"] > 0


@pytest.mark.slow
def test_whisper_smolvlm_and_piper_on_released_weights(question):
    messages = user(disc("red"), "What color is the circle?")
    messages[0]["content"][0]["detail"] = "low"
    fields = {"max_tokens": 6, "seed": 1, "sampling": {"listener": {"exact": True}}}
    requests = [omni.Request(messages=messages, max_tokens=6, seed=1), omni.Request(**spoken(question), **fields)]
    settings = {"thinker": SMALL | {"prefill_chunk": 64}, "listener.dtype": "float32", "vision.dtype": "float32"}
    seen, heard = assert_same_on_gpu(MODEL, settings, requests)
    assert "red" in seen.text.lower()
    assert "France" in heard.transcript


@pytest.mark.slow
def test_open_audio_to_whisper(question):
    with (
        stand_in.installed(),
        omni.Pipeline(LITE.listener, runtime="local", overrides={"listener.dtype": "float32"}) as pipeline,
    ):
        reply = collect(sent(pipeline, "audio", [question]))
        assert pipeline.stats()["stages"][0]["cuda_graphs"]
    assert reply.transcript == "What is the capital of France?"


def assert_qwen3_is_the_same(folders):
    assert_same_on_gpu(folders[tiny_qwen.Q3], omni_settings(tiny_qwen.Q3), [oracle.request(oracle.CASES["text"])])


def assert_a_thinker_is_the_same(tiny):
    request = omni.Request(messages=HELLO, max_tokens=12)
    assert_same_on_gpu(omni.Graph([checkpoints.spec(tiny)]), {"thinker": SMALL}, [request])


def test_it_catches_a_tensor_left_on_the_host(folders, monkeypatch):
    monkeypatch.setattr(talker, "to_device", lambda tensor, device: tensor)
    with pytest.raises(omni.StageError, match=r"two devices, at .*stages/qwen"):
        assert_qwen3_is_the_same(folders)


def test_it_catches_a_wait_within_a_capture(tiny, monkeypatch):
    def waiting(decoder, x):
        if x.is_cuda:
            x.sum().item()
        return x

    monkeypatch.setattr(Decoder, "_summed", waiting)
    with pytest.raises(AssertionError, match="the thinker lacks graphs"):
        assert_a_thinker_is_the_same(tiny)


def test_it_catches_a_stale_graph_input(tiny, monkeypatch):
    def recorded(decoder, *arguments, plain=Decoder.recorded):
        step = plain(decoder, *arguments)
        first = {}

        def stale(x, cos, *rest):
            """Right when called, but a graph would keep reading a tensor from before its capture."""
            if not torch.cuda.is_current_stream_capturing():
                first[len(x)] = cos.clone()
            return step(x, first[len(x)], *rest)

        return stale if decoder.device.type == "cuda" else step

    monkeypatch.setattr(Decoder, "recorded", recorded)
    with pytest.raises(AssertionError, match="the tokens differ"):
        assert_a_thinker_is_the_same(tiny)


def test_qwen3s_codec_meets_all_its_shapes_at_the_start(folders):
    settings = omni_settings(tiny_qwen.Q3)
    with stand_in.installed(), omni.Pipeline(folders[tiny_qwen.Q3], runtime="local", overrides=settings) as pipeline:
        with device.counting() as counts:
            streams = [pipeline.stream(inputs={"codes": np.zeros((45, 4), np.int64)}) for _ in range(2)]
            lengths = [len(collect(list(stream)).audio.samples) for stream in streams]
        assert counts.replays == by_name(pipeline.stats())["codec"]["steps"]
    assert lengths == [45 * 1920 - 555] * 2


@pytest.mark.slow
def test_qwen25s_flow_padded_and_replayed_gives_the_same_speech(folders):
    """The last windows of these replies have no graph of their own length, and three make no whole bucket."""
    codes = np.random.default_rng(0).integers(0, 8192, (3, 41, 1))
    requests = [omni.Request(inputs={"codes": each}, seed=seed) for seed, each in enumerate(codes)]
    assert_same_on_gpu(folders[tiny_qwen.Q25], omni_settings(tiny_qwen.Q25) | {"codec": {"max_batch": 3}}, requests)
    assert not torch.backends.cuda.matmul.allow_tf32
