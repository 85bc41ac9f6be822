"""Moshi and PersonaPlex against the `moshi` package, on tiny random checkpoints."""

import contextlib
import json
from unittest import mock

import numpy as np
import pytest
import sentencepiece
import torch

import omni
from omni.media import Resampler
from omni.runtime import fit
from omni.types.events import collect
from stages.moshi.checkpoint import Checkpoint
from tests.stages.moshi import reference
from tests.stages.moshi.conftest import start
from tests.support import at_step, by_name, doom, eventually, is_idle, sent

FRAME = 1920
WANTED = {"modalities": ["text", "codes"], "temperature": 0}


def codes(frames, seed=0):
    return np.random.default_rng(seed).integers(2048, size=(frames, 8))


def noise(frames):
    return omni.Audio(np.random.default_rng(0).normal(0, 0.3, frames * FRAME).astype(np.float32), 24_000)


def assert_is(reply, expected):
    np.testing.assert_array_equal(reply.outputs["codes"], expected[:, 1:])
    assert list(reply.tokens) == [token for token in expected[:, 0] if token not in (0, 3)]


@pytest.mark.parametrize(("kernels", "stacked"), [("numba", True), ("torch", False)])
def test_greedy_text_and_codes_equal_the_packages_past_the_rings_end(tmp_path, kernels, stacked):
    folder = reference.build(tmp_path, stacked=stacked)
    expected = reference.reply(folder, codes(150))  # the context is 40, and our ring wraps at 128
    with start(folder, **{"thinker.kernels": kernels}) as pipeline:
        reply = pipeline.generate(inputs={"codes": codes(150)}, **WANTED)
    assert len(set(expected[:, 0])) > 30
    assert_is(reply, expected)


def test_callers_who_come_go_and_stall_change_nothing_for_others(moshi, moshi_folder):
    heard = [codes(frames, seed) for seed, frames in enumerate([60, 9, 30, 45])]
    starts = [0, 3, 10, 14]
    with contextlib.ExitStack() as stack:
        calls = {}
        for tick in range(60):
            for number, first in enumerate(starts):
                if tick == first:
                    calls[number] = stack.enter_context(moshi.stream(open=["codes"], **WANTED))
                if 0 <= tick - first < len(heard[number]):
                    calls[number].send(codes=heard[number][tick - first][None])
                elif tick - first == len(heard[number]) and number != 2:  # which stays, and sends nothing
                    calls[number].end()
        replies = {}
        for number in (0, 1, 3, 2):
            calls[number].end()
            replies[number] = collect(list(calls[number]))
    for number, reply in replies.items():
        assert_is(reply, reference.reply(moshi_folder, heard[number]))


def test_sound_in_and_out_equals_the_package_with_its_mimi(moshi, moshi_folder):
    audio = noise(20)
    mimi = reference.mimi(moshi_folder)
    with torch.no_grad():
        heard = mimi.encode(torch.tensor(audio.samples)[None, None])[0].T.numpy()
        expected = reference.reply(moshi_folder, heard)
        sound = mimi.decode(torch.tensor(expected[:, 1:]).T[None]).flatten().numpy()
    pieces = [omni.Audio(piece, 24_000) for piece in np.array_split(audio.samples, 7)]
    reply = collect(sent(moshi, "audio", pieces, temperature=0))
    assert len(np.unique(heard)) > 20
    np.testing.assert_allclose(reply.audio.samples, sound, atol=1e-5)
    tokenizer = sentencepiece.SentencePieceProcessor(str(moshi_folder / Checkpoint.tokenizer_name))
    ascii_only = [token for token in reply.tokens if tokenizer.decode([token]).isascii()]
    assert reply.text.encode("ascii", "ignore").decode().strip() == tokenizer.decode(ascii_only).strip()


def test_a_seed_decides_the_samples_alone_and_among_others(moshi):
    def request(seed, **sampling):
        return omni.Request(
            inputs={"codes": codes(20)}, modalities=["codes"], seed=seed, sampling={"thinker": sampling}
        )

    alone = moshi.generate(request(1)).outputs["codes"]
    others = [request(1), request(2), request(3, top_k=1, audio_top_k=1), request(4, temperature=0)]
    same, other, top, greedy = (collect(list(each)).outputs["codes"] for each in [*map(moshi.stream, others)])
    np.testing.assert_array_equal(same, alone)
    np.testing.assert_array_equal(top, greedy)
    assert (other != alone).mean() > 0.9


def test_personaplex_opens_with_its_voice_and_its_role(persona_folder):
    with start(persona_folder, system_prompt="Be a clerk.") as pipeline:
        assert pipeline.graph.voices == ("NATM1",)
        for role, sampling in [("<system> Be a clerk. <system>", {}), ("", {"instructions": ""})]:
            reply = pipeline.generate(inputs={"codes": codes(60)}, sampling={"thinker": sampling}, **WANTED)
            assert_is(reply, reference.persona_reply(persona_folder, codes(60), role))
        with pytest.raises(omni.InvalidRequest, match="shorten"):
            sent(pipeline, "audio", [], sampling={"thinker": {"instructions": "a b " * 99}})


@pytest.mark.parametrize("modalities", [["text"], ["audio"]])
def test_a_prompt_is_read_before_its_call_is_accepted_and_between_the_steps_of_others(persona_folder, modalities):
    with start(persona_folder, system_prompt="Be a clerk.") as pipeline:
        stage = pipeline._runtime._hosts["thinker", 0]._stage
        work = mock.Mock()
        with pipeline.stream(open=["codes"], **WANTED) as other:
            other.send(codes=codes(50_000))
            next(other)  # its own prompt has been read
            work.attach_mock(mock.Mock(wraps=stage.compute), "step")
            work.attach_mock(mock.Mock(wraps=stage._read_prompt), "chunk")
            stage.compute = work.step
            stage._read_prompt = work.chunk
            with pipeline.stream(open=["audio"], modalities=modalities):
                done = [name for name, *_ in work.mock_calls]
                chunks_left = list(work.chunk.call_args.args[0].prompt)
    chunks = [at for at, name in enumerate(done) if name == "chunk"]
    assert len(chunks) > 1
    assert set(np.diff(chunks)) == {5}
    assert chunks_left == []


def test_a_call_with_no_room_is_refused_at_its_start_and_whole_requests_wait(moshi_folder):
    with start(moshi_folder, **{"thinker.max_batch": 1}) as pipeline:
        with pipeline.stream(open=["audio"]) as call:
            with pytest.raises(omni.Overloaded, match="thinker has room for 1 calls"), pipeline.stream(open=["audio"]):
                pass
            whole = pipeline.stream(inputs={"audio": noise(3)})
            eventually(lambda: by_name(pipeline.stats())["thinker"]["queued"])
            call.end()
        assert len(collect(list(whole)).audio.samples) == 2 * FRAME
        eventually(lambda: is_idle(pipeline.stats()))


def test_one_whole_request_joins_a_calls_steps_and_all_run_when_it_is_quiet(moshi):
    stage = moshi._runtime._hosts["thinker", 0]._stage
    with (
        mock.patch.object(stage, "compute", wraps=stage.compute) as compute,
        moshi.stream(open=["codes"], **WANTED) as call,
    ):
        call.send(codes=codes(60))
        whole = [moshi.stream(inputs={"codes": codes(70)}, **WANTED) for _ in range(3)]
        assert [len(collect(list(each)).outputs["codes"]) for each in whole] == [69] * 3
    assert max(len(each.args[0]) for each in compute.call_args_list[:60]) <= 2


def test_whole_requests_take_turns_beside_a_call(moshi):
    stage = moshi._runtime._hosts["thinker", 0]._stage
    with moshi.stream(open=["codes"], **WANTED) as call:
        call.send(codes=codes(50_000))
        with moshi.stream(inputs={"codes": codes(40_000)}, **WANTED):
            moshi.generate(inputs={"codes": codes(3)}, **WANTED)
            assert next(iter(stage._whole)).state.position < 20_000


def test_a_long_recording_is_resampled_only_as_its_frames_are_needed(moshi):
    with (
        mock.patch.object(Resampler, "push", autospec=True, side_effect=Resampler.push) as push,
        moshi.stream(inputs={"audio": omni.Audio(np.zeros(3000 * 1000, np.float32), 1000)}) as events,
    ):
        next(events)
        assert sum(len(each.args[1]) for each in push.call_args_list) < 1000 * 1000


def test_no_sound_gives_an_empty_reply_after_a_prompt(persona_folder):
    with start(persona_folder) as pipeline:
        reply = pipeline.generate(inputs={"audio": noise(0)}, timeout=30)
    assert reply.text == ""
    assert reply.audio is None


def test_a_call_is_refused_if_the_stages_steps_together_take_too_long(moshi_folder):
    with start(moshi_folder, **{"codec.real_time": True}) as pipeline:
        for host in pipeline._runtime._hosts.values():
            host._stage._step_seconds = {1: 0.02, 4: 0.029}
        with pipeline.stream(open=["audio"]), pytest.raises(omni.Overloaded, match=r"2 call.* would take 69 ms"):
            sent(pipeline, "audio", [])


def test_a_death_ends_a_call_and_a_whole_request_resumes(moshi_folder):
    with start(moshi_folder) as pipeline:
        expected = pipeline.generate(inputs={"audio": noise(9)}, seed=1).audio.samples
        doom(pipeline, "thinker", at_step(4))
        with pytest.raises(omni.StageDied, match=r"thinker died .* begin another"):
            sent(pipeline, "audio", [noise(9)])
        eventually(lambda: pipeline.healthy)
        doom(pipeline, "thinker", at_step(4))
        np.testing.assert_array_equal(pipeline.generate(inputs={"audio": noise(9)}, seed=1).audio.samples, expected)
        assert by_name(pipeline.stats())["thinker"]["restarts"] == 2


def test_a_calls_input_is_not_kept(moshi_folder):
    with start(moshi_folder, **{"limits.max_input_mb": 0.1}) as pipeline:
        assert len(collect(sent(pipeline, "audio", [noise(5)] * 6)).audio.samples) == 29 * FRAME


def test_the_released_models_size_and_the_calls_that_a_card_holds():
    with torch.device("meta"):
        true = sum(weight.numel() for weight in reference.LMModel(**reference.loaders._lm_kwargs).parameters())
    model = "kyutai/moshiko-pytorch-bf16"
    assert Checkpoint.read(model, None).parameters == pytest.approx(true, rel=0.01)
    calls = [fit.at_once(fit.lay_out(omni.load(model), omni.Config(), 1, int(gb * fit.GB))) for gb in (24, 80)]
    assert calls == [2, 32]


@pytest.mark.parametrize("change", [{"cross_attention": True}, {"delays": [0] * 17}, {"norm": "layer_norm"}])
def test_a_config_that_changes_the_arithmetic_is_refused(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps({"dep_q": 8} | change))
    with pytest.raises(omni.ConfigError, match=next(iter(change))):
        omni.load(tmp_path)
