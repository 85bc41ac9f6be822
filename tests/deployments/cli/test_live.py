"""The commands that take input as it comes, on the real models, with pipes and a fake sound device."""

import _thread
import contextlib
import json
import os
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from deployments.cli import options
from deployments.cli.commands import app
from omni.media import decode_audio
from omni.media.encode import pcm16, wav_header
from tests.stages.moshi import reference
from tests.stages.moshi.conftest import start as start_moshi
from tests.support import by_name, eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def run(lite, monkeypatch):
    monkeypatch.setattr(options.PipelineOptions, "open", lambda *_, **__: contextlib.nullcontext(lite))
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@contextlib.contextmanager
def piping(write):
    """The standard input is a pipe, into which `write` writes on a thread."""
    reader, writer = os.pipe()
    saved = os.dup(0)
    os.dup2(reader, 0)

    def work():
        with open(writer, "wb", buffering=0) as pipe:
            write(pipe)

    threading.Thread(target=work, daemon=True).start()
    try:
        yield
    finally:
        os.dup2(saved, 0)
        os.close(saved)
        os.close(reader)


@pytest.fixture
def sounddevice(monkeypatch, question):
    """Its microphone says the question, and is then silent until `done`, when the user presses Ctrl-C."""
    module = mock.Mock(PortAudioError=LookupError)
    device = {"max_input_channels": 1, "max_output_channels": 2, "default_samplerate": float(question.sample_rate)}
    module.query_devices = lambda kind=None: device if kind else [device]

    @contextlib.contextmanager
    def microphone(rate, size, callback, **_):
        def speak():
            blocks = np.pad(question.samples, (0, 600 * size))
            interrupted = False
            for start in range(0, len(blocks) - size, size):
                callback(blocks[start : start + size].tobytes(), size, None, None)
                if closed.wait(0.05):
                    return
                if not interrupted and start > len(question.samples) and module.done():
                    interrupted = True
                    _thread.interrupt_main()

        closed = threading.Event()
        threading.Thread(target=speak, daemon=True).start()
        try:
            yield
        finally:
            closed.set()

    module.RawInputStream = microphone
    monkeypatch.setitem(sys.modules, "sounddevice", module)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield module
    signal.signal(signal.SIGINT, before)


def test_a_pipe_is_transcribed_as_it_comes(run, lite, question):
    early = []

    def write(pipe):
        steps = by_name(lite.stats())["listener"]["steps"]
        pipe.write(wav_header(question.sample_rate, 4) + pcm16(question.samples))  # a recorder cannot know the length
        eventually(lambda: by_name(lite.stats())["listener"]["steps"] > steps + 20)
        early.append(True)

    with piping(write):
        result = run("transcribe", "--live", "--format", "json")
    assert "".join(json.loads(line)["text"] for line in result.stdout.splitlines()) == "What is the capital of France?"
    assert early


def test_a_pipe_that_holds_no_sound_is_one_error(run):
    with piping(lambda pipe: pipe.write(b"Hello\n")):
        assert "cannot be decoded as sound; send WAV" in str(run("transcribe", "--live", "-").exception)


def test_the_microphone_is_transcribed_until_ctrl_c(run, sounddevice, monkeypatch):
    monkeypatch.setattr("stat.S_IFMT", lambda mode: 0)  # a terminal
    waits = iter(range(20, -1, -1))
    sounddevice.done = lambda: not next(waits)
    result = run("transcribe", "--live")
    assert result.stdout == "What is the capital of France?\n"
    assert result.exit_code == 0


def test_a_spoken_question_is_answered_aloud(run, lite, sounddevice):
    speakers = sounddevice.RawOutputStream.return_value
    sounddevice.done = lambda: speakers.write.called and not lite.stats()["requests"]
    result = run("chat", "--talk")
    assert result.stdout.startswith("> What is the capital of France?\n  The capital of France is Paris.")
    assert sum(len(call.args[0]) for call in speakers.write.call_args_list) > 4 * 24_000 // 2
    assert result.exit_code == 0


@pytest.mark.parametrize("arguments", [["transcribe", "--live"], ["chat", "--talk"], ["speak", "Hi", "--play"]])
def test_with_no_device_the_message_says_what_to_do(run, sounddevice, monkeypatch, arguments):
    monkeypatch.setattr("stat.S_IFMT", lambda mode: 0)
    sounddevice.query_devices = list
    assert "; connect a " in str(run(*arguments).exception)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pipe_is_spoken_as_it_comes_and_as_the_whole_text_is(run, lite, sounddevice, tmp_path, encoding):
    text = "The caf\u00e9 is open. Come in.\r\n\r\nSit down."
    data = text.encode(encoding)
    speakers = sounddevice.RawOutputStream.return_value

    def write(pipe):
        for start in range(0, len(data), 7):
            if start + 7 >= len(data):
                eventually(lambda: speakers.write.called)
            pipe.write(data[start : start + 7])
            time.sleep(0.005)

    with piping(write):
        assert run("speak", "-", "--play", "--seed", 1, "-o", tmp_path / "piped.wav").exit_code == 0
    run("speak", text.replace("\r", ""), "--seed", 1, "-o", tmp_path / "whole.wav")
    piped, whole = (decode_audio((tmp_path / f"{name}.wav").read_bytes(), 24_000, 60) for name in ("piped", "whole"))
    np.testing.assert_array_equal(piped, whole)


def test_a_duplex_model_is_heard_while_the_microphone_goes_on(sounddevice, monkeypatch, tmp_path):
    speakers = sounddevice.RawOutputStream.return_value
    sounddevice.done = lambda: speakers.write.call_count > 20
    with start_moshi(reference.build(tmp_path)) as moshi:
        monkeypatch.setattr(options.PipelineOptions, "open", lambda *_, **__: contextlib.nullcontext(moshi))
        result = CliRunner().invoke(app, ["chat", "--talk"])
        eventually(lambda: not moshi.stats()["requests"])
    assert result.exit_code == 0
    assert len(result.stdout) > 10
    assert {len(call.args[0]) for call in speakers.write.call_args_list} == {4 * 1920}
