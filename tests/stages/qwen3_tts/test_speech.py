import numpy as np
import psutil
import pytest

import omni
from omni.engine.kernels.base import Kernels
from omni.types.events import collect
from stages.qwen.tts.talker import TTSTalker
from tests.stages.qwen3_tts.support import LONG, TEXT, assert_same_speech, clip, codes_of, request, start
from tests.support import at_step, by_name, doom, eventually, is_idle, of_kind, sent

VOICES = [
    {"ref_audio": clip(), "ref_text": "What the clip says, which fills more than a block of the cache."},
    {"ref_audio": clip(3, 1), "ref_text": "What the clip says, which fills more than a block of the cache."},
    {"ref_audio": clip(1.5, 2)},
    {"speaker_embedding": np.linspace(-1, 1, 48).tolist()},
]


def test_batched_equals_alone_with_different_voices_and_settings(base):
    asked = [request(TEXT[: 9 * n + 9], talker={"subtalker_top_p": 1 - n / 5}, **own) for n, own in enumerate(VOICES)]
    together = [collect(list(stream)) for stream in [base.stream(each) for each in asked]]
    for reply, each in zip(together, asked, strict=True):
        assert_same_speech(reply, base.generate(each))


def test_a_voice_is_encoded_once_and_its_cache_is_no_other_voices(models):
    with start(models["base"]) as pipeline, start(models["base"], **{"talker.prefix_cache": False}) as plain:
        work = []
        for voice in (VOICES[0], VOICES[0], VOICES[1]):
            before = by_name(pipeline.stats())
            assert_same_speech(pipeline.generate(request(**voice)), plain.generate(request(**voice)))
            eventually(lambda: is_idle(pipeline.stats()))
            now = by_name(pipeline.stats())
            counted = {"encoder": "voices_encoded", "talker": "tokens", "codec": "steps"}
            work.append([now[name][key] - before[name][key] for name, key in counted.items()])
    first, again, other = np.array(work)
    assert (first - again).tolist() == [1, 32, 2]
    assert other[0] == 1  # a block of tokens; 25 frames in steps of 16


def test_markup_is_not_spoken_and_text_end_counts_it(custom):
    marked = "```\nrun\n```\n<!-- A note. -->" + TEXT.replace("there", "[**there**](https://example.com)[1]")
    events = list(custom.stream(request(marked)))
    assert_same_speech(collect(events), custom.generate(request()))
    assert of_kind(events, omni.AudioDelta)[-1].text_end == len(marked)
    assert collect(events).warnings == ("a code block was not spoken",)


def test_the_predictors_settings_reach_it(custom):
    def second_codes(**talker):
        return codes_of(custom.generate(request(steps=2, talker={"top_k": 1} | talker)))

    greedy = second_codes(temperature=0)
    assert second_codes(subtalker_top_p=1e-6) == second_codes(subtalker_temperature=0.01) == greedy != second_codes()


@pytest.mark.parametrize(("stage", "step"), [("encoder", 1), ("talker", 1), ("talker", 7), ("codec", 2), ("codec", 6)])
def test_a_reply_of_several_utterances_resumes_exactly(base, stage, step, monkeypatch):
    prompts_of(base, one := request(LONG * 2, None, **VOICES[0]), monkeypatch)
    expected = base.generate(one)
    before = by_name(base.stats())[stage]["restarts"]
    for status in base._router.supervisor.replicas.values():
        status.attempts = 0  # no back-off
    doom(base, stage, at_step(step))
    assert len(codes_of(expected)) == 4 * 3
    assert_same_speech(base.generate(one), expected)
    assert by_name(base.stats())[stage]["restarts"] == before + 1


@pytest.mark.parametrize("runtime", ["ray"], indirect=True)
def test_a_reply_resumes_exactly_when_a_process_is_killed(runtime, models):
    on_cpus = {f"{name}.num_gpus": 0 for name in ("encoder", "talker", "codec")}
    with start(models["base"], "ray", **on_cpus) as pipeline:
        expected = pipeline.generate(one := request(LONG, 600, {"min_tokens": 300}, **VOICES[0]))
        for stage in ("talker", "codec"):
            stream = iter(pipeline.stream(one))
            events = []
            while not any(isinstance(each, omni.AudioDelta) for each in events):
                events.append(next(stream))
            psutil.Process(by_name(pipeline.stats())[stage]["pid"]).kill()
            assert_same_speech(collect([*events, *stream]), expected)
        assert pipeline.stats()["resumes"] == 2


def test_speech_that_never_ends_stops_in_proportion_to_its_text(custom, monkeypatch):
    draw = TTSTalker.draw
    monkeypatch.setattr(TTSTalker, "draw", lambda self, work: draw(self, work)._replace(banned=self.ends))
    reply = custom.generate(request("Hi", None))
    assert (len(codes_of(reply)), reply.finish_reason) == (round((3 + 0.8 * 2) * 12.5), "length")
    assert (lambda one: (one.audio, one.finish_reason))(custom.generate(request(steps=1))) == (None, "length")


def prompts_of(pipeline, one, monkeypatch):
    """With each utterance ended after three frames."""
    set_prompt = TTSTalker._set_prompt
    predict = TTSTalker.predict
    prompts = []

    def recording(self, task, prompt):
        prompts.append(prompt)
        set_prompt(self, task, prompt)

    def ending(self, pieces, prediction):
        made = zip(pieces, predict(self, pieces, prediction), strict=True)
        return [self.ends if len(piece.task.state.frames) == 3 else frame for piece, frame in made]

    monkeypatch.setattr(TTSTalker, "_set_prompt", recording)
    monkeypatch.setattr(TTSTalker, "predict", ending)
    return prompts, pipeline.generate(one)


def test_each_utterance_of_a_long_text_is_spoken_as_it_would_be_alone(base, monkeypatch):
    def greedy(text):
        return request(text, None, {"temperature": 0}, **VOICES[0])

    _, reply = prompts_of(base, greedy(LONG), monkeypatch)
    alone = [codes_of(base.generate(greedy(text))) for text in (LONG[:348], LONG[348:])]
    assert codes_of(reply) == alone[0] + alone[1]
    assert reply.finish_reason == "stop"


def test_a_designed_voice_goes_on_from_its_first_utterance(models, monkeypatch):
    with start(models["design"]) as pipeline:
        with pytest.raises(omni.InvalidRequest, match="VoiceDesign needs instructions"):
            pipeline.generate("Hello")
        prompts, reply = prompts_of(pipeline, request(LONG * 2, None, {"instructions": "A child"}), monkeypatch)
    assert [each[-3:, 1:].tolist() for each in prompts[1:]] == [codes_of(reply)[:3]] * 3


def test_a_message_is_said(custom):
    asked = {"seed": 1, "taps": ["talker->codec"], "sampling": {"talker": {"max_tokens": 24}}}
    assert_same_speech(custom.generate(TEXT, **asked), custom.generate(request(voice="VIVIAN")))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "speaks only in a cloned voice"),
        ({"voice": "ryan"}, "unknown voice"),
        ({"ref_text": "Words"}, "ref_text is the words of ref_audio"),
        ({"ref_audio": b"%PDF-1.7" * 99}, "ref_audio cannot be decoded"),
        ({"ref_audio": bytes(11 << 20)}, "over 10 MB"),
        ({"ref_audio": omni.Audio(np.full(48_000, 0.3, np.float32), 24_000)}, "is silent"),
        ({"ref_audio": clip(0.5)}, "lasts 0.50 s"),
        ({"ref_audio": clip(31)}, "too long; send 1 to 30 s"),
        ({"speaker_embedding": [1.0]}, "must be 48 finite numbers"),
        (VOICES[2] | VOICES[3], "not both"),
        (VOICES[2] | {"talker": {"language": "sichuan_dialect"}}, "it has: auto, english, german, chinese"),
        (VOICES[2] | {"talker": {"task_type": "CustomVoice"}}, "task_type.*'Base'"),
    ],
)
def test_what_cannot_be_spoken_is_refused(base, fields, message):
    with pytest.raises(omni.InvalidRequest, match=message):
        base.generate(request(**fields))


def test_a_model_that_does_not_clone_says_which_does(custom, models, tmp_path):
    with pytest.raises(omni.InvalidRequest, match=r"does not clone voices.*0\.6B-Base"):
        custom.generate(request(**VOICES[0]))
    with pytest.raises(omni.ConfigError, match=r"voices\.me is a clip.*does not clone"):
        omni.load(models["custom"], {"voices.me": "me.wav"})
    with pytest.raises(omni.ConfigError, match=r"cannot read the voice .*me\.wav"):
        omni.load(models["base"], {"voices.me": "me.wav"})


def test_a_last_utterance_with_no_word_is_not_spoken(custom, monkeypatch):
    prompts, reply = prompts_of(custom, request("你好" * 151 + "。”\n---", None), monkeypatch)
    assert (len(prompts), reply.finish_reason) == (1, "stop")


def test_a_gpus_padded_buckets_change_nothing(base, models, monkeypatch):
    def bucketed(self, *arguments, plain=Kernels.__init__):
        plain(self, *arguments)
        self.bucketed = True

    asked = [request(steps=12, **own) for own in VOICES[:3]]
    expected = list(map(base.generate, asked))
    monkeypatch.setattr(Kernels, "__init__", bucketed)
    with start(models["base"], **{"talker.kernels": "torch", "codec.kernels": "torch"}) as pipeline:
        for stream, reply in zip([pipeline.stream(each) for each in asked], expected, strict=True):
            assert_same_speech(collect(list(stream)), reply)


@pytest.mark.parametrize("size", [1, 37])
def test_open_text_is_spoken_as_the_whole_text_is(base, size):
    asked = request(LONG, steps=90, **VOICES[0])
    pieces = [LONG[at : at + size] for at in range(0, len(LONG), size)]
    assert_same_speech(collect(sent(base, "text", pieces, asked, inputs={})), base.generate(asked))
