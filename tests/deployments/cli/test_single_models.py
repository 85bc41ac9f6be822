"""The commands on a listener or a voice alone, and on the part of a cascade that they need."""

import pytest
from typer.testing import CliRunner

import omni
from deployments.cli.commands import app, where_to_call
from omni.media.decode import decode_audio

WHISPER = "openai/whisper-base"
JOHN = "en_US-john-medium"
QUESTION = "What is the capital of France?"
FOR_OTHER_STAGES = ["--set", "thinker.max_batch=2", "--set", "voice=john"]


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Gives a command's standard output, and the stages that it started."""
    started = []

    class Recorded(omni.Pipeline):
        def __enter__(self):
            started.extend(self.graph.stages)
            return self

    def run(*arguments):
        result = CliRunner().invoke(app, [*arguments, "--runtime", "local"], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout, started

    monkeypatch.setattr(omni, "Pipeline", Recorded)
    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    "arguments",
    [["transcribe", *FOR_OTHER_STAGES], ["transcribe", "--model", WHISPER], ["run", "--model", WHISPER, "--audio"]],
)
def test_a_recording_needs_only_the_listener(command, question, arguments):
    question.save("question.wav")
    assert command(*arguments, "question.wav") == (f"{QUESTION}\n", ["listener"])


@pytest.mark.parametrize(
    "arguments", [["speak", *FOR_OTHER_STAGES], ["speak", "--model", JOHN], ["run", "--model", JOHN]]
)
def test_a_text_needs_only_the_voice(command, tmp_path, arguments):
    _, stages = command(*arguments, "Good morning.", "-o", "out.wav")
    assert stages == ["talker", "codec"]
    assert decode_audio((tmp_path / "out.wav").read_bytes(), 16_000, 9).std() > 0.01


def test_the_wrong_kind_of_model_is_refused_before_it_starts(command):
    with pytest.raises(omni.InvalidRequest, match="no output 'audio'"):
        command("speak", "Hi", "--model", WHISPER)


def test_omni_serve_names_the_route_that_the_model_has():
    assert where_to_call(omni.load(WHISPER), "URL") == "URL/v1/audio/transcriptions"
    assert where_to_call(omni.load(JOHN), "URL") == "URL/v1/audio/speech"
