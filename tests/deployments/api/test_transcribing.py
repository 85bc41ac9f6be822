"""Times, subtitles and streams through the stock client and `omni transcribe`. FFmpeg reads the subtitles back."""

import io
import json
import resource
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import av
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import omni
from deployments import transcripts
from deployments.cli import transcribe
from deployments.cli.commands import app
from deployments.cli.options import PipelineOptions
from omni.media.encode import encode
from stages.whisper.settings import ListenerSampling
from tests.deployments.servers import client_of, served
from tests.stages.whisper.sounds import RATE, joined, say, silence, trimmed
from tests.support import SILENT_WAV

SAID = "What is the capital of France?"


@pytest.fixture(scope="module")
def wav():
    return encode(joined(silence(1), trimmed(say(SAID))).samples, RATE, "wav")


def cues(text):
    with av.open(io.BytesIO(text.encode())) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [(p.pts / 1000, (p.pts + p.duration) / 1000, p.decode()[0].dialogue.decode()) for p in packets]


def test_times_come_in_every_format(lite_url, wav):
    create = client_of(lite_url).audio.transcriptions.create
    given = {"model": "whisper-1", "file": wav}
    full = create(**given, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    (segment,) = openai.types.audio.TranscriptionVerbose.model_validate(full.to_dict()).segments
    assert (full.text, full.language, [each.word for each in full.words]) == (SAID, "english", SAID.split())
    assert (segment.start, segment.end) == pytest.approx((1, full.duration), abs=0.2)
    for format in ("srt", "vtt"):
        assert cues(create(**given, response_format=format)) == [(segment.start, segment.end, SAID)]


def test_a_stream_has_a_delta_for_each_window(lite_url):
    file = encode(joined(say(SAID), silence(52), say("Thank you very much.")).samples, RATE, "wav")
    *deltas, done = client_of(lite_url).audio.transcriptions.create(model="lite", file=file, stream=True)
    assert [each.delta for each in deltas] == [SAID, " Thank you very much."]
    assert (done.type, done.text) == ("transcript.text.done", f"{SAID} Thank you very much.")


def test_the_translation_route_asks_for_english_and_a_listener_with_no_times_is_named():
    @omni.stage(inputs={"clips": "list", "messages": "list"}, outputs={"transcript": "text"})
    def listener(clips, messages, task):
        return json.dumps(task.sampling)

    graph = omni.Graph([replace(listener, sampling=ListenerSampling)])
    with omni.Pipeline(graph, runtime="local") as pipeline, served(pipeline) as url:
        audio = client_of(url).audio
        given = {"model": "whisper-1", "file": SILENT_WAV}
        assert audio.translations.create(**given).text == '{"translate": true}'
        assert [each.to_dict().get("delta") for each in audio.transcriptions.create(**given, stream=True)] == [
            "{}",
            None,
        ]
        with pytest.raises(openai.BadRequestError, match="response_format srt needs timestamps"):
            audio.transcriptions.create(**given, response_format="srt")


@pytest.mark.parametrize("write", [transcripts.srt, transcripts.vtt])
def test_text_stays_text_in_a_subtitle(write):
    segment = omni.Segment("<b>a</b> &amp;\n\n00:01.000 --> b", 3599.9996, 3661.5, (), "en", (), 0, 0, 1)
    ((start, end, text),) = cues(write([segment]))
    assert (start, end, text.replace("\u2060", "")) == (3600, 3661.5, "<b>a</b> &amp; 00:01.000 --> b")


@given(st.lists(st.text("ab-", min_size=1, max_size=20), min_size=1, max_size=12))
def test_subtitles_are_wrapped_between_words(words):
    segment = omni.Segment(text := " ".join(words), 0, 1, (), "en", (), 0, 0, 1)
    for write in (transcripts.srt, transcripts.vtt):
        lines = write([segment]).partition(" --> ")[2].split("\n")[1:-2]
        assert " ".join(lines) == text
        assert max(map(len, lines)) <= 42
        assert (len(lines) == 1) == (len(text) <= 42)


def test_lines_are_even_and_a_script_with_no_spaces_is_wrapped_too():
    segments = [omni.Segment(text, 0, 1, (), "en", (), 0, 0, 1) for text in ("word " * 10, "字" * 50)]
    assert [list(map(len, text.split("\n"))) for *_, text in cues(transcripts.srt(segments))] == [[24, 24], [25, 25]]


@contextmanager
def full_disk(room):
    """No file may grow past `room` bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_found_first_and_destroys_no_earlier_result(tmp_path):
    (earlier := tmp_path / "talk.txt").write_text("earlier")
    with pytest.raises(omni.ConfigError, match="cannot write in"), full_disk(0):
        transcribe.targets([Path("talk.wav")], tmp_path, "text")
    with pytest.raises(omni.OmniError, match=f"cannot write {earlier}"), full_disk(4):
        transcribe._save("a longer result", earlier)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(earlier, "earlier")]


def test_the_command_reports_bad_files_and_does_the_others(lite, wav, tmp_path, monkeypatch):
    def run(*arguments):
        return CliRunner().invoke(app, ["transcribe", *arguments])

    monkeypatch.setattr(PipelineOptions, "open", lambda *_, **limits: nullcontext(lite))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.wav").write_bytes(wav)
    (tmp_path / "bad.wav").write_text("no sound")
    result = run("gone.wav", "bad.wav", "good.wav", "--format", "json")
    assert result.exit_code == 1
    assert "gone.wav: there is no" in result.stderr
    assert "bad.wav: audio" in result.stderr
    body = json.loads(result.stdout)
    assert (body["file"], body["text"], len(body["words"])) == ("good.wav", SAID, 6)
    assert run("good.wav", "--format", "srt", "-o", "out").exit_code == 0
    assert [text for _, _, text in cues((tmp_path / "out/good.srt").read_text())] == [SAID]
    (tmp_path / "good.mp3").touch()
    assert "would overwrite" in str(run("good.wav", "good.mp3", "-o", "out").exception)
