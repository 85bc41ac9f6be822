"""Taking turns on /v1/realtime: the rules on a scripted pipeline, and the everyday cases on the real models."""

import contextlib
import time
from types import SimpleNamespace

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

import omni
from deployments.http import sockets
from deployments.openai.realtime import early_start, semantic_vad
from deployments.openai.realtime.semantic_vad import TurnEnding
from tests.deployments.servers import picked, realtime, served
from tests.deployments.sounds import cough, pcm, silence
from tests.support import eventually, is_idle

STARTED = "input_audio_buffer.speech_started"
STOPPED = "input_audio_buffer.speech_stopped"
COMMITTED = "input_audio_buffer.committed"
TEXT = "response.output_text.done"
HEARD = "conversation.item.input_audio_transcription"
KINDS = ["server_vad", "semantic_vad"]
SCRIPT = SimpleNamespace(heard="", asked=[], delay=0, hearings=0)


@omni.stage(inputs={"clips": "list"}, outputs={"transcript": "text"})
def listener(clips):
    SCRIPT.hearings += 1
    time.sleep(SCRIPT.delay)
    if SCRIPT.heard is None:
        raise omni.InvalidRequest("the listener is deaf")
    return SCRIPT.heard


class Repeater(omni.Stage):
    """Warns, and repeats all messages but its own. After `forever` it goes on until it is stopped."""

    def prepare(self, task, inputs):
        texts = [turn["content"][0].get("text", "a clip") for turn in inputs["messages"] if turn["role"] != "assistant"]
        SCRIPT.asked.append(texts[-1])
        return {"text": "|".join(texts)}

    def step(self, batch):
        (task,) = batch
        if task.inbox:
            task.state = task.inbox.popleft()["text"]
            task.emit(text=task.state)
        elif task.state.endswith("forever"):
            time.sleep(0.02)
            task.emit(text=" and ever")
        else:
            task.warn("It is only a toy.")
            task.finish()


def scripted(listens, **overrides):
    inputs = {"messages": "list"} | (
        {"transcript": omni.Port("text", optional=True)} if listens else {"clips": omni.Port("list", optional=True)}
    )
    thinker = omni.stage(name="thinker", inputs=inputs, outputs={"text": "text"})(Repeater)
    graph = omni.Graph([listener, thinker], outputs=["transcript", "text"]) if listens else omni.Graph([thinker])
    with omni.Pipeline(graph, runtime="local", overrides=overrides) as pipeline, served(pipeline) as url:
        yield SimpleNamespace(url=url, pipeline=pipeline)


@pytest.fixture(scope="module")
def toy():
    yield from scripted(listens=True)


@pytest.fixture(scope="module")
def no_listener():
    yield from scripted(listens=False)


@pytest.fixture(scope="module")
def small():
    """Its conversations hold 8 s of audio."""
    yield from scripted(True, **{"limits.max_requests": 6, "limits.max_audio_seconds": 16})


@pytest.fixture(autouse=True)
def _script():
    vars(SCRIPT).update(heard="", asked=[], delay=0, hearings=0)


@pytest.fixture(scope="module")
def speech(question):
    """With no pause in it."""
    samples = np.frombuffer(pcm(question), "<i2")
    frames = samples[: len(samples) // 480 * 480].reshape(-1, 480)
    return frames[frames.max(1) > 1000].tobytes()


def detecting(url, kind="semantic_vad", session=(), **options):
    return realtime(url, audio={"input": {"turn_detection": {"type": kind, **options}}}, **dict(session))


def hear(call, sound):
    """The events up to its end."""
    call.hear(sound, 48_000)
    call.send("session.update", session={})
    return call.until("session.updated")[:-1]


def reply_to(call, sound):
    call.hear(sound, 48_000)
    return call.until("response.done")


def begin_a_long_reply(call):
    call.say("forever")
    call.send("response.create")
    call.until("response.output_text.delta")


def but_deltas(events):
    return [event["type"] for event in events if not event["type"].endswith(".delta")]


@pytest.mark.parametrize(
    ("ending", "texts"),
    [
        (
            TurnEnding.UNFINISHED,
            ["I would like to order, um,", "Tell me the.", "So I was...", "It broke because", "Uh."],
        ),
        (TurnEnding.UNSURE, ["Send it to.", "If I leave at noon.", "Take plan A.", "Hello. My name is"]),
        (None, ["What is it for?", "Play some music.", "If it rains, stay in.", "", "[Music]", "今天天气怎么样？"]),
    ],
)
def test_how_a_sentence_ends(ending, texts):
    assert {text: semantic_vad.ending(text) for text in texts} == dict.fromkeys(texts, ending)


def test_what_interrupts_a_reply():
    listening = ["Mm-hmm.", "Mhm", "Uh-huh.", "Yeah, yeah.", "OK!", "Oh, I see.", "(coughs)", "Ahem.", "", "嗯嗯"]
    listening += ["Yay!", "M.M. him.", "Year."]  # as Whisper may mishear them
    speaking = [
        "Tell me.",
        "Louder.",
        "No.",
        "No, stop",
        "Wait",
        "Huh?",
        "Okay, but why?",
        "Yeah, 5",
        "Nein!",
        "等等",
        "Стоп",
    ]
    assert [text for text in listening + speaking if semantic_vad.is_interruption(text)] == speaking


def test_settings_switch_between_the_kinds_and_mistakes_are_named(toy):
    def update(**detection):
        return call.update(audio={"input": {"turn_detection": detection}})["audio"]["input"]["turn_detection"]

    with detecting(toy.url, "server_vad", threshold=0.7, create_response=False) as call:
        flags = {"create_response": False, "interrupt_response": True}
        assert update(type="semantic_vad") == {"type": "semantic_vad", "eagerness": "auto"} | flags
        assert update(eagerness="low") == {"type": "semantic_vad", "eagerness": "low"} | flags
        for wrong, named in [({"eagerness": "keen"}, "'low', 'medium'"), ({"threshold": 1}, "detection.threshold")]:
            call.send("session.update", session={"audio": {"input": {"turn_detection": wrong}}})
            assert named in call.next()["error"]["message"]
        assert update(type="server_vad")["threshold"] == 0.5


@pytest.mark.parametrize(
    ("eagerness", "waits"), [("high", (320, 1000, 2000)), ("auto", (500, 1500, 4000)), ("low", (1000, 3000, 8000))]
)
def test_the_wait_follows_the_words_and_the_eagerness(toy, speech, eagerness, waits):
    for SCRIPT.heard, wait in zip(["Is it far?", "Send it to.", "I would like, um,"], waits, strict=True):
        with detecting(toy.url, eagerness=eagerness, create_response=False) as call:
            (end,) = picked(hear(call, speech + silence(9000)), STOPPED, "audio_end_ms")
        assert -50 < end - len(speech) / 48 - wait < 250
    assert SCRIPT.asked == []


@pytest.mark.parametrize("heard", ["Mhm.", "Yeah, okay.", "[cough]", ""])
def test_a_listeners_sounds_leave_a_reply_alone(toy, speech, heard):
    SCRIPT.heard = heard
    with detecting(toy.url) as call:
        begin_a_long_reply(call)
        assert but_deltas(hear(call, speech + silence(5000))) == []
        call.send("response.cancel")
        call.until("response.done")
        assert hear(call, silence(1000)) == []
        assert SCRIPT.asked == ["forever"]


def test_a_sentence_stops_a_reply_before_it_is_over(toy, speech):
    SCRIPT.heard = "That is not it."
    with detecting(toy.url) as call:
        begin_a_long_reply(call)
        (done,) = picked(hear(call, speech[: 48 * 900]), "response.done", "response")
        assert done["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
        assert picked(reply_to(call, speech[48 * 900 :] + silence(800)), TEXT, "text") == ["forever|That is not it."]


def test_with_no_reply_a_yes_is_a_turn_and_a_wordless_sound_is_not(toy, speech):
    with detecting(toy.url) as call:
        assert but_deltas(hear(call, speech + silence(800))) == [STARTED, STOPPED]
        SCRIPT.heard = "Yeah."
        assert picked(reply_to(call, speech + silence(800)), TEXT, "text") == ["Yeah."]


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_begins_in_the_pause_and_is_dropped_if_the_speaker_goes_on(toy, speech, kind):
    with detecting(toy.url, kind) as call:
        SCRIPT.heard = "Count forever"
        events = hear(call, speech + silence(350))
        eventually(lambda: SCRIPT.asked == ["Count forever"])
        SCRIPT.heard = "Count to three."
        events += hear(call, speech + silence(350))
        eventually(lambda: len(SCRIPT.asked) == 2 and is_idle(toy.pipeline.stats()))
        assert but_deltas(events + hear(call, b"")) == [STARTED]
        assert len(events) == 1
        events = reply_to(call, silence(500))
        assert picked(events, TEXT, "text") == ["Count to three."]
        assert len(SCRIPT.asked) == 2
        assert events[-1]["response"]["warnings"] == ["It is only a toy."]
        call.say("Again.")
        assert picked(call.respond(), TEXT, "text") == ["Count to three.|Again."]


@pytest.mark.parametrize("kind", KINDS)
def test_the_early_start_changes_no_event(toy, speech, kind):
    def events(early):
        with detecting(toy.url, kind, {"early_start": early}) as call:
            found = hear(call, speech + silence(350))
            eventually(lambda: len(SCRIPT.asked) == early)
            found += reply_to(call, silence(500))
        SCRIPT.asked.clear()
        return [(event["type"], event.get("audio_end_ms"), event.get("delta")) for event in found]

    SCRIPT.heard = "Hello."
    assert events(True) == events(False)


def test_an_early_reply_is_not_used_once_the_call_has_changed(toy, speech):
    SCRIPT.heard = "Hello."
    with detecting(toy.url) as call:
        hear(call, speech + silence(350))
        eventually(lambda: SCRIPT.asked)
        call.update(instructions="Be brief.")
        assert picked(reply_to(call, silence(500)), TEXT, "text") == ["Be brief.|Hello."]


@pytest.mark.parametrize("how", ["clear", "hang up", "send no more"])
def test_an_early_reply_that_nobody_will_read_is_stopped(toy, speech, monkeypatch, how):
    SCRIPT.heard = "Count forever"
    monkeypatch.setattr(early_start, "HOLD_SECONDS", 0.3 if how == "send no more" else 600)
    with detecting(toy.url) as call:
        hear(call, speech + silence(350))
        eventually(lambda: SCRIPT.asked)
        if how == "clear":
            call.send("input_audio_buffer.clear")
        elif how == "hang up":
            call.connection.close()
        eventually(lambda: is_idle(toy.pipeline.stats()))


@pytest.mark.parametrize("fault", [{"heard": None}, {"heard": "Um,", "delay": 0.5}], ids=["fails", "is slow"])
def test_a_turn_ends_though_the_listener(toy, speech, monkeypatch, fault):
    vars(SCRIPT).update(fault)
    monkeypatch.setattr(early_start, "WAIT_SECONDS", 0.05)
    with detecting(toy.url, create_response=False) as call:
        assert len(picked(hear(call, speech + silence(1300)), COMMITTED, "item_id")) == 1
    eventually(lambda: is_idle(toy.pipeline.stats()))


def test_with_no_listener_the_length_of_a_sound_decides(no_listener, speech):
    with detecting(no_listener.url) as call:
        begin_a_long_reply(call)
        assert but_deltas(hear(call, speech[: 48 * 350] + silence(1500))) == []
        events = hear(call, speech + silence(800))
        assert picked(events, "response.done", "response")[0]["status"] == "cancelled"
        eventually(lambda: SCRIPT.asked == ["forever", "a clip"])
        assert STOPPED not in but_deltas(events)
        assert picked(reply_to(call, silence(500)), TEXT, "text") == ["forever|a clip"]
        assert len(SCRIPT.asked) == 2


def transcripts(call, count):
    """How each of the next ones ended."""
    endings = []
    while len(endings) < count:
        kind = call.next()["type"]
        assert kind != "error"
        if kind in (f"{HEARD}.completed", f"{HEARD}.failed"):
            endings.append(kind)
    return endings


def test_audio_sent_faster_than_it_is_heard_waits_and_leaves_room_for_others(small, speech):
    vars(SCRIPT).update(heard="Hello.", delay=0.06)
    with detecting(small.url, "server_vad", {"type": "transcription"}) as call:
        call.hear((speech[: 48 * 500] + silence(700)) * 12, 1 << 20)
        first = transcripts(call, 1)
        assert small.pipeline.stats()["requests"] <= 4
        assert small.pipeline.generate("Me too.", modalities=["text"]).text == "Me too."
        assert first + transcripts(call, 11) == [f"{HEARD}.completed"] * 12


def test_long_turns_are_transcribed_before_they_are_pushed_out(small):
    vars(SCRIPT).update(heard="Hello.", delay=0.2)
    with realtime(small.url, type="transcription", audio={"input": {"turn_detection": None}}) as call:
        for _ in range(3):
            call.hear(silence(6000), 1 << 20)
            call.send("input_audio_buffer.commit")
        assert not picked(hear(call, b""), "conversation.item.deleted", "item_id")


def test_a_dropped_sockets_backlog_is_not_worked_on(small, speech):
    vars(SCRIPT).update(heard="Hello.", delay=0.2)
    with detecting(small.url, "server_vad", {"type": "transcription"}) as call:
        call.hear((speech[: 48 * 500] + silence(700)) * 100, 48_000)
        transcripts(call, 1)
    eventually(lambda: is_idle(small.pipeline.stats()))
    time.sleep(0.3)
    assert is_idle(small.pipeline.stats())
    assert SCRIPT.hearings < 25


def test_a_client_that_is_too_far_ahead_is_told_and_sent_away(small, speech, monkeypatch):
    vars(SCRIPT).update(heard="Hello.", delay=0.3)
    monkeypatch.setattr(sockets, "MAX_BACKLOG_MB", 1)
    with detecting(small.url, "server_vad", {"type": "transcription"}) as call:
        for _ in range(3):  # what has been handled does not count
            hear(call, silence(8000))
        with contextlib.suppress(ConnectionClosed):
            call.hear((speech[: 48 * 500] + silence(700)) * 40, 48_000)
        assert "send them more slowly" in call.until("error")[-1]["error"]["message"]
    eventually(lambda: is_idle(small.pipeline.stats()))


def say(lite, text):
    return pcm(lite.generate(inputs={"text": text}, voice="john", seed=4).audio)


def test_the_real_models_wait_for_a_speaker_who_hesitates(lite_url, lite):
    first = say(lite, "I would like to order, um,")
    rest = say(lite, "a large pizza.")
    with detecting(lite_url, session={"max_output_tokens": 2}) as call:
        assert but_deltas(hear(call, first + silence(800))) == [STARTED]
        (item,) = picked(reply_to(call, rest + silence(1800)), COMMITTED, "item_id")
        words = call.item(item)["content"][0]["transcript"].lower()
    assert "like to order" in words
    assert "pizza" in words


@pytest.mark.slow
def test_the_real_models_tell_a_listener_from_an_objection(lite_url, lite):
    harmless = [cough(250, 100), say(lite, "Yeah."), say(lite, "Okay.")]
    objection = say(lite, "No, stop.")
    with detecting(lite_url, "server_vad", create_response=False) as call:
        assert but_deltas(hear(call, silence(300) + harmless[0])) == [STARTED]
    with detecting(lite_url, create_response=False) as call:
        call.update(audio={"output": {"speed": 0.25}})  # so the reply has ended, and is still playing
        call.say("Tell me about the moon.")
        call.respond(max_output_tokens=30, sampling={"thinker": {"min_tokens": 30}})
        assert hear(call, silence(800).join([*harmless, b""])) == []
        assert but_deltas(hear(call, objection + silence(300))) == [STARTED, "conversation.item.truncated"]
