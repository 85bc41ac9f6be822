"""`omni speak` and `omni chat`, on stages whose speech is the text's own characters."""

import io
import sys
from unittest import mock

import av
import numpy as np
import pytest
from typer.testing import CliRunner

import omni
from deployments.cli import speak
from deployments.cli.commands import app
from omni.client import chat
from omni.types.events import collect
from tests.support import sent

TEXT = "Caf\u00e9 \u201cone\u201d.\n\nTwo."


@omni.stage(inputs={"messages": "list"}, outputs={"text": "text"})
def thinker(messages):
    texts = [turn["content"][0]["text"] for turn in messages]
    if sum(map(len, texts)) > 40:
        raise omni.InvalidRequest("too long", code="context_length_exceeded")
    yield from ["re ", texts[-1], "\x1b"]


@omni.stage(inputs={"text": omni.Port("text", stream=True)}, outputs={"audio": "audio"}, per_chunk=True)
def talker(text):
    if "boom" in text:
        raise ValueError("boom")
    return omni.Audio(np.array([ord(c) for c in text if c != "#"], np.float32) / 32768, 24_000)


graph = omni.Graph([thinker, talker], outputs=["text", "audio"])


def run(*arguments, **options):
    common = ["--model", f"{__name__}:graph", "--runtime", "local"]
    return CliRunner().invoke(app, [*map(str, arguments), *common], **options)


def heard(path):
    with av.open(path) as file:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
        assert file.streams.audio[0].duration == len(samples)
    return "".join(map(chr, samples))


def test_the_data_of_a_picture_is_not_sent(tmp_path):
    run("speak", f"![A cat](data:image/png;base64,{'A' * 50_000})", "-o", tmp_path / "out.wav")
    assert heard(tmp_path / "out.wav") == "![A cat](data:image/png;base64,)"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    assert speak.read_text(io.BytesIO(TEXT.replace("\n", newline).encode(encoding)), "it") == TEXT


@pytest.mark.parametrize("data", [TEXT.encode("cp1252"), (TEXT + ".").encode("cp1252"), b"PK\3\4\0\0"])
def test_or_says_why_not(data):
    with pytest.raises(omni.InvalidRequest, match="save it as UTF-8"):
        speak.read_text(io.BytesIO(data), "it")


def test_a_long_text_comes_out_whole_and_in_order(tmp_path):
    book = " ".join(f"Line {number}." for number in range(900))
    (tmp_path / "book.txt").write_text(book)
    assert run("speak", "--file", tmp_path / "book.txt", "-o", tmp_path / "a:b.flac").exit_code == 0
    assert run("speak", "-o", tmp_path / "piped.wav", input=TEXT).exit_code == 0
    assert heard(tmp_path / "a:b.flac") == book
    assert heard(tmp_path / "piped.wav") == TEXT


def test_a_talker_that_needs_its_text_whole_gets_a_sentence_at_a_time():
    texts = []

    def whole(text):
        texts.append(text)
        return omni.Audio(np.ones(len(text), np.float32), 24_000)

    text = "Well, it is 2.50 now. " + "And so on. " * 500
    with omni.Pipeline(graph.replace("talker", whole), runtime="local") as pipeline:
        events = sent(pipeline, "text", [text[at : at + 7] for at in range(0, len(text), 7)], modalities=["audio"])
    assert texts == ["Well, ", "it is 2.50 now. ", *["And so on. "] * 500]
    assert len(collect(events).audio.samples) == len(text)


def test_a_text_goes_on_past_a_talkers_limit(tmp_path):
    @omni.stage(name="talker", inputs={"text": omni.Port("text", stream=True)}, outputs={"audio": "audio"})
    class Limited(omni.Stage):
        def step(self, batch):
            (task,) = batch
            text = task.inbox[0]["text"]
            for end, letter in enumerate(text[:10], 1):
                task.emit(audio=omni.Speech(np.array([ord(letter) / 32768], np.float32), 24_000, end))
            task.finish(reason="length" if len(text) > 10 else "stop")

    with omni.Pipeline(omni.Graph([Limited]), runtime="local") as pipeline:
        speak.speak_to_file(pipeline, "abcdefghijklmnopqrstuvwxyz", tmp_path / "out.wav", {})
    assert heard(tmp_path / "out.wav") == "abcdefghijjklmnopqrsstuvwxyz"


def test_a_failure_leaves_the_old_file_and_the_speech_so_far(tmp_path):
    (output := tmp_path / "out.wav").write_text("old")
    assert "nothing that this voice can say" in str(run("speak", "###", "-o", output).exception)
    assert list(tmp_path.iterdir()) == [output]
    assert "boom" in str(run("speak", "Fine so far. " * 200 + "boom", "-o", output).exception)
    assert output.read_text() == "old"
    assert heard(tmp_path / "out.unfinished.wav").startswith("Fine so far. " * 100)


@pytest.mark.parametrize("sentences", [1, 900])
def test_a_full_disk_is_one_error(tmp_path, capfd, sentences):
    (tmp_path / "out.unfinished.wav").symlink_to("/dev/full")
    result = run("speak", "Fine so far. " * sentences, "-o", tmp_path / "out.wav")
    assert "out.wav: No space left on device" in str(result.exception)
    assert "Traceback" not in result.output + capfd.readouterr().err
    assert not (tmp_path / "out.wav").exists()


def converse(monkeypatch, *lines, **fields):
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(f"{line}\n" for line in lines)))
    with omni.Pipeline(graph, runtime="local") as pipeline:
        return [turn["content"].strip("\x1b") for turn in pipeline.chat(**fields)]


def test_a_chat_keeps_what_fits_and_a_message_that_is_too_long_costs_nothing(monkeypatch, capsys):
    system = [{"role": "system", "content": "S"}]
    history = converse(
        monkeypatch, "old", "/new", "first one", "second", "x" * 50, "", "third", speak=False, messages=system
    )
    assert history == ["S", "second", "re second", "third", "re third"]
    out, errors = capsys.readouterr()
    assert "re first one\n" in out
    assert "\x1b" not in out
    assert "error: too long" in errors


def test_ctrl_c_stops_the_reply_and_not_the_chat(monkeypatch):
    def interrupt(text):
        if text == "stop":
            raise KeyboardInterrupt
        return text

    monkeypatch.setattr(chat, "printable", interrupt)
    assert converse(monkeypatch, "stop", "on", "/exit", "never", speak=False) == ["stop", "re stop", "on", "re on"]


@pytest.fixture
def sounddevice(monkeypatch):
    module = mock.Mock(PortAudioError=LookupError)
    module.query_devices.return_value = [{"max_output_channels": 2}]
    monkeypatch.setitem(sys.modules, "sounddevice", module)
    return module


def test_the_sound_device_gets_the_speech(monkeypatch, sounddevice):
    converse(monkeypatch, "hi")
    sounddevice.RawOutputStream.assert_called_once_with(24_000, channels=1, dtype="float32")
    calls = sounddevice.RawOutputStream.return_value.method_calls
    assert [name for name, _, _ in calls if name != "write"] == ["start", "stop", "close"]
    samples = np.frombuffer(b"".join(args[0] for name, args, _ in calls if name == "write"), np.float32)
    assert "".join(chr(round(sample * 32768)) for sample in samples) == "re hi\x1b"


def test_a_chat_goes_on_without_sound_and_says_what_to_do(monkeypatch, capsys, sounddevice):
    def advice():
        assert converse(monkeypatch, "hi") == ["hi", "re hi"]
        return capsys.readouterr().err

    sounddevice.RawOutputStream.side_effect = sounddevice.PortAudioError("it is busy")
    assert "could not be played (it is busy)" in advice()
    sounddevice.query_devices.return_value = []
    assert "connect a sound device" in advice()
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    assert "the extra [audio]" in advice()
