"""Streams against one decode of the whole by transformers."""

import numpy as np
import pytest
import torch

import omni
from examples import tiny_qwen as tiny
from omni.types.events import collect
from tests.support import by_name, of_kind

qwen3 = pytest.mark.parametrize("family", [tiny.Q3], indirect=True, scope="session")
qwen25 = pytest.mark.parametrize("family", [tiny.Q25], indirect=True, scope="session")


def random_codes(frames, groups, top):
    return np.random.default_rng(frames).integers(0, top, (frames, groups))


def stream(pipeline, codes, **settings):
    return pipeline.stream(inputs={"codes": codes}, seed=0, sampling={"codec": settings})


@torch.inference_mode()
def whole(oracle, codes):
    model = oracle.model
    codes = torch.from_numpy(codes.T.copy())
    if oracle.family == tiny.Q3:
        return model.code2wav(codes[None]).view(-1).numpy()
    speaker = model.speaker_map["Chelsie"]
    torch.manual_seed(0)
    return model.token2wav(codes, speaker["cond"], speaker["ref_mel"]).numpy()


@qwen3
@pytest.mark.parametrize("sizes", [[1], [4], [10], [25], [3, 1, 40]], ids=str)
def test_qwen3_is_exact_at_any_chunk_size_in_a_batch_past_300_frames(pipeline, oracle, sizes):
    all_codes = [
        random_codes(frames, 4, 128) for frames in {320, 1, max(1, sizes[-1] - 1), sizes[-1], sizes[-1] + 1, 77}
    ]
    before = by_name(pipeline.stats())["codec"]["steps"]
    streams = [list(each) for each in [stream(pipeline, codes, chunk_frames=sizes) for codes in all_codes]]
    assert by_name(pipeline.stats())["codec"]["steps"] - before < sum(len(events) - 1 for events in streams)
    for codes, events in zip(all_codes, streams, strict=True):
        np.testing.assert_allclose(collect(events).audio.samples, whole(oracle, codes), atol=1e-5, rtol=0)


@qwen3
def test_qwen3_chunks_start_at_one_frame_and_grow(pipeline):
    lengths = [len(event.samples) for event in of_kind(stream(pipeline, random_codes(36, 4, 128)), omni.AudioDelta)]
    assert lengths == [1920 - 555] + [1920 * frames for frames in (1, 1, 2, 2, 3, 4, 6, 8, 8)]


@qwen25
@pytest.mark.parametrize("count", [1, 11, 12, 13, 24, 25, 600])
@pytest.mark.slow
def test_qwen25_streams_close_to_the_reference_and_waits_for_all_to_equal_it(pipeline, oracle, count):
    codes = random_codes(count, 1, 8192)
    expected = whole(oracle, codes)
    exact = collect(list(stream(pipeline, codes, wait_for_all=True)))
    np.testing.assert_allclose(exact.audio.samples, expected, atol=1e-4, rtol=0)

    events = of_kind(stream(pipeline, codes), omni.AudioDelta)
    error = np.concatenate([event.samples for event in events]) - expected
    assert np.abs(error).max() < 0.01
    if count == 600:
        assert [len(event.samples) // (12 * 480) for event in events] == [1, 2, 4, 8, 16, 16, 3]
        steps = np.abs(np.diff(error))  # a seam would be a jump in the error, larger than those around it
        for event in events[1:]:
            assert steps[event.offset - 1] <= steps[event.offset - 200 : event.offset - 1].max()


@qwen25
def test_qwen25_windows_are_the_same_in_a_batch_and_alone(pipeline):
    all_codes = [random_codes(count, 1, 8192) for count in (40, 50, 51, 90)]
    before = by_name(pipeline.stats())["codec"]["steps"]
    streams = [list(each) for each in [stream(pipeline, codes) for codes in all_codes]]
    assert by_name(pipeline.stats())["codec"]["steps"] - before < sum(len(events) - 1 for events in streams)
    for codes, events in zip(all_codes, streams, strict=True):
        alone = collect(list(stream(pipeline, codes)))
        np.testing.assert_allclose(collect(events).audio.samples, alone.audio.samples, atol=1e-4, rtol=0)


@pytest.mark.parametrize("codes", [[[9000] * 4], [[-1]], [[0, 0]]])
def test_codes_that_the_codec_lacks_are_refused(pipeline, codes):
    with pytest.raises(omni.InvalidRequest, match="codes must be"):
        pipeline.generate(inputs={"codes": np.array(codes)})
