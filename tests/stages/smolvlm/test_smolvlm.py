"""SmolVLM on released weights."""

import numpy as np
import pytest

import omni
from tests.deployments.servers import b64, client_of, picked, served, wire
from tests.omni.media.files import image_file, video_file
from tests.stages.smolvlm.pictures import MODEL, Reference, disc, user
from tests.stages.whisper.sounds import RATE, say
from tests.support import by_name, spoken

pytestmark = pytest.mark.slow
RED = disc("red")
BLUE = disc("blue")
COLOUR = "What color is the circle?"


@pytest.fixture(scope="module")
def vlm():
    with omni.Pipeline(MODEL, runtime="local") as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def reference():
    return Reference()


def encoded(pipeline):
    return by_name(pipeline.stats())["vision"]["tiles_encoded"]


def ask(pipeline, messages, **fields):
    reply = pipeline.generate(messages=messages, max_tokens=12, modalities=["text"], **fields)
    return reply.usage.prompt_tokens, list(reply.tokens)


def test_tokens_equal_transformers_and_a_picture_is_encoded_once(vlm, reference):
    for messages in (user(RED, COLOUR), user(BLUE, COLOUR), user("Compare", RED, "with", BLUE, "in words.")):
        assert ask(vlm, messages) == reference.generate(messages, 12)
    assert encoded(vlm) == 2
    again = vlm.generate(messages=user(RED, "What shape is it?"), max_tokens=2, modalities=["text"])
    assert again.usage.cached_tokens == 64
    assert encoded(vlm) == 2


def test_high_detail_equals_transformers_own_tiles(vlm, reference):
    messages = user(disc("green", (900, 200)), COLOUR)
    expected = reference.generate(messages, 12, split=True)
    messages[0]["content"][0]["detail"] = "high"
    assert ask(vlm, messages) == expected
    assert expected[0] > 5 * 64


def test_a_spoken_question_about_a_picture_is_answered_aloud(vlm, reference):
    speech = vlm.generate(inputs={"text": COLOUR}, seed=0).audio
    content = [*user(RED)[0]["content"], {"type": "audio", "audio": speech}]
    reply = vlm.generate(messages=[{"role": "user", "content": content}], max_tokens=12)
    assert list(reply.tokens) == reference.generate(user(RED, reply.transcript), 12)[1]
    assert "red" in reply.text.lower()
    assert reply.audio.duration > 0.2


def test_a_video_is_its_frames_in_their_place_and_typed_markup_is_text(vlm):
    video = {"type": "video", "video": video_file(np.stack([RED, RED, BLUE, BLUE]), 2)}
    content = [video, *user(RED, COLOUR + "<image>")[0]["content"]]
    assert ask(vlm, [{"role": "user", "content": content}]) == ask(vlm, user(RED, BLUE, RED, COLOUR + "<image>"))


def test_what_is_said_in_a_video_reaches_the_thinker(vlm):
    sound = say("The secret word is yellow.")
    transcript = vlm.generate(spoken(omni.Audio(sound, RATE)), modalities=["transcript"]).transcript
    video = {"type": "video", "video": video_file(np.stack([RED, RED]), 2, sound)}
    mute = {"type": "video", "video": omni.Video(np.stack([BLUE, BLUE]), 2)}
    question = {"type": "audio", "audio": omni.Audio(say("What is the secret word?"), RATE)}
    messages = [{"role": "user", "content": [mute, video, question]}]
    reply = vlm.generate(messages=messages, max_tokens=12, modalities=["text"])
    typed = user(BLUE, RED, f'In the video, someone says: "{transcript}"\nWhat is the secret word?')
    assert (reply.usage.prompt_tokens, list(reply.tokens)) == ask(vlm, typed)
    assert "yellow" in transcript.lower()
    assert (reply.transcript, reply.warnings) == ("What is the secret word?", ())
    with pytest.raises(omni.InvalidRequest, match="send the video as one"):
        vlm.generate(messages=[{"role": "user", "content": [video]}], modalities=["transcript"])


def test_replies_start_with_no_space_turn_after_turn(vlm):
    messages = user(RED, COLOUR)
    for _ in range(3):
        text = vlm.generate(messages=messages, max_tokens=6, modalities=["text"]).text
        assert text[0] != " "
        messages += [{"role": "assistant", "content": text}, *user("And its shape?")]


def test_chat_and_the_video_socket(vlm):
    with served(vlm) as url:
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(image_file(BLUE))}"}}
        messages = [{"role": "user", "content": [picture, {"type": "text", "text": COLOUR}]}]
        assert (
            "blue"
            in client_of(url).chat.completions.create(model=MODEL, messages=messages).choices[0].message.content.lower()
        )
        with wire(f"{url}/v1/video/chat/stream") as socket:
            socket.send("session.config")
            socket.send("video.frame", data=b64(image_file(RED)))
            socket.send("video.query", text=COLOUR)
            events = socket.until("response.output_audio.done")
    assert "red" in picked(events, "response.text.done", "text")[0].lower()


def test_too_many_tiles_are_refused_before_any_is_encoded(vlm):
    before = encoded(vlm)
    with pytest.raises(omni.InvalidRequest, match="set detail to low"):
        ask(vlm, user(*[disc("pink", (64, 64))] * 8, COLOUR), sampling={"vision": {"detail": "high"}})
    assert encoded(vlm) == before
