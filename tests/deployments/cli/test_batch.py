import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ray import serve
from typer.testing import CliRunner

import omni
from deployments.app import build
from deployments.batch.rows import read_rows
from deployments.cli import app
from tests import toys
from tests.deployments.servers import wav_samples
from tests.omni.media.files import image_file
from tests.support import eventually

TOY = ["--model", "tests.toys:with_vision", "--runtime", "local"]
ROWS = [
    {"id": "größe 大", "prompt": "3", "image": "my pictures/grey ü.png"},
    {"id": "b", "messages": [{"role": "system", "content": "Hi"}, {"role": "user", "content": "5"}], "seed": 7},
    {"prompt": "2 \u2028", "modalities": ["text"], "metadata": {"label": 1}},
]


def batch(source, folder, flags=TOY):
    return CliRunner().invoke(app, ["batch", str(source), str(folder), *flags], catch_exceptions=False)


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "my pictures").mkdir()
    (tmp_path / ROWS[0]["image"]).write_bytes(image_file(np.full((8, 8, 3), 77, np.uint8)))
    return tmp_path


def assert_answers(folder):
    table = pd.read_parquet(folder).sort_values("line")
    assert list(table.id[:2]) == ["größe 大", "b"]
    assert table.error.isna().all()
    assert table.seed.iloc[1] == "7"
    assert [text.split(", samples")[0] for text in table.text] == [
        "1 messages, shades [77]",
        "2 messages, shades []",
        "1 messages, shades []",
    ]
    assert [audio and wav_samples(audio).tolist() for audio in table.audio] == [[0, 1, 2], [0, 1, 2, 3, 4], None]
    assert pq.read_table(folder).schema.metadata[b"ray_omni.batch"] == b"2"


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n"), ("utf-16-be", "\r"), ("utf-16-le", "\n\n")],
)
def test_files_as_people_save_them(home, encoding, newline):
    (home / "in put.jsonl").write_bytes(lines(ROWS).replace("\n", newline).encode(encoding))
    assert batch(home / "in put.jsonl", home / "out put").exit_code == 0
    assert_answers(home / "out put")


def test_parquet(home):
    keys = {key for row in ROWS for key in row}
    pq.write_table(pa.table({key: [row.get(key) for row in ROWS] for key in keys}), home / "in.parquet")
    assert batch(home / "in.parquet", home / "out").exit_code == 0
    assert_answers(home / "out")


def test_bad_rows_get_their_errors_and_the_others_finish(home):
    bad = {
        b"{oops": "not valid JSON",
        b"[1]": "a JSON object",
        b'{"prompt": "\xe9"}': "not UTF-8",
        b'{"promt": "1"}': "'promt' is unknown",
        b'{"prompt": "1", "image": "gone.png"}': "is not a file",
        b'{"prompt": "1", "voice": "bob"}': "unknown voice",
        b'{"prompt": 1}': "must be text",
        b'{"id": "a", "prompt": "1"}': "already on line 1",
        b"{}": "empty",
    }
    (home / "in.jsonl").write_bytes(b"\n".join([b'{"id": "a", "prompt": "1"}', b"", *bad, b'{"prompt": "2"}']))
    for _ in range(2):
        result = batch(home / "in.jsonl", home / "out")
        assert result.exit_code == 3
        assert "11 rows" in result.output
        assert "9 failed" in result.output
    errors = pq.read_table(home / "out").sort_by("line")["error"].to_pylist()
    assert errors[0] is errors[-1] is None
    for line, (error, message) in enumerate(zip(errors[1:-1], bad.values(), strict=True), 3):
        assert error.startswith(f"line {line}: ")
        assert message in error


def test_a_folder_from_other_input_or_settings_is_refused(home):
    (home / "in.jsonl").write_text(lines(ROWS))
    batch(home / "in.jsonl", home / "out")
    assert "3 done earlier" in batch(home / "in.jsonl", home / "out", [*TOY, "--set", "codec.replicas=2"]).output
    with pytest.raises(omni.ConfigError, match="other settings"):
        batch(home / "in.jsonl", home / "out", [*TOY, "--set", "system_prompt=Hi"])
    with pytest.raises(omni.ConfigError, match="holds other files"):
        batch(home / "in.jsonl", home)
    (home / ROWS[0]["image"]).write_bytes(image_file(np.zeros((8, 8, 3), np.uint8)))
    with pytest.raises(omni.ConfigError, match="other input"):
        batch(home / "in.jsonl", home / "out")
    assert_answers(home / "out")


def test_a_killed_run_does_only_what_is_left(tmp_path):
    (tmp_path / "in.jsonl").write_text(lines({"prompt": f"{number} -10"} for number in range(1, 201)))
    eager = "from deployments.batch import parts; parts.PART_SECONDS = 0.1; from deployments.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        eager,
        "batch",
        tmp_path / "in.jsonl",
        tmp_path / "out",
        *TOY,
        "--concurrency",
        "2",
    ]
    with subprocess.Popen(command, cwd=Path(toys.__file__).parents[1]) as process:
        eventually(lambda: len(list(tmp_path.glob("out/part-*"))) > 1, 60)
        process.kill()
    before = len(pq.read_table(tmp_path / "out"))
    assert f"{200 - before} in " in batch(tmp_path / "in.jsonl", tmp_path / "out").output
    assert before < 200
    table = pq.read_table(tmp_path / "out").sort_by("line")
    assert [len(wav_samples(audio)) for audio in table["audio"].to_pylist()] == list(range(1, 201))


@pytest.mark.slow
def test_a_running_deployment_is_fed_within_its_limits_and_takes_taps(serve_url, home):
    serve.run(build({"model": "tests.toys:with_vision", "limits.max_requests": 1}), name="fed", route_prefix="/fed")
    try:
        (home / "in.jsonl").write_text(lines(ROWS))
        assert batch(home / "in.jsonl", home / "out", ["--app", "fed"]).exit_code == 0
        with omni.connect("fed") as remote:
            chunks = remote.generate("2 1", taps=["thinker->codec"]).taps["thinker->codec"]
            assert (remote.run_stage("codec", chunks).audio.samples * 32768).tolist() == [0, 1, 2]
    finally:
        serve.delete("fed")
    assert_answers(home / "out")


def test_default_ids_count_rows_and_what_cannot_be_kept_is_refused(home):
    given = [{"prompt": "1", "voice": "", "seed": np.nan}, {"id": 1.0, "prompt": "1"}, {"modalities": ["sizes"]}]
    (home / "in.jsonl").write_text("\n" + lines(given))
    batch(home / "in.jsonl", home / "out")
    rows = pq.read_table(home / "out").sort_by("line").to_pylist()
    assert [row["id"] for row in rows] == ["1", "1", "3"]
    assert rows[0]["error"] is None
    assert "already on line 2" in rows[1]["error"]
    assert "modalities" in rows[2]["error"]
    (home / "in.dat").write_text("id,prompt\n1,Hi\n")
    for source, flags, message in [
        (home, TOY, "a folder or a pipe"),
        (home / "in.dat", TOY, "no usable row; line 1"),
        (home / "in.jsonl", ["--model", "echo", "--runtime", "local"], "no column for this model's output"),
    ]:
        with pytest.raises(omni.ConfigError, match=message):
            batch(source, home / "other", flags)


@omni.controller()
async def thorough(run):
    head = "", 0
    run.send(omni.ReasoningDelta(*head, "Hm."))
    run.send(omni.ToolCall(*head, "call_1", "look_up", '{"city": "Oslo"}'))
    run.send(dataclasses.replace(await run.submit("thinker"), warnings=("it was odd",)))


def test_reasoning_tool_calls_and_warnings_are_columns(tmp_path):
    (tmp_path / "in.jsonl").write_text(lines([{"prompt": "2", "modalities": ["text"]}]))
    flags = ["--set", f"controllers.mine.use={__name__}:thorough", "--set", "controller=mine"]
    assert batch(tmp_path / "in.jsonl", tmp_path / "out", TOY + flags).exit_code == 0
    (row,) = pq.read_table(tmp_path / "out", columns=["reasoning", "tool_calls", "warnings"]).to_pylist()
    call = {"id": "call_1", "name": "look_up", "arguments": '{"city": "Oslo"}'}
    assert row == {"reasoning": "Hm.", "tool_calls": [call], "warnings": ["it was odd"]}


@pytest.mark.parametrize("setting", ["thinker.quantize=int4", "controller=short", "thinker.dtype=float16"])
def test_a_folder_does_not_go_on_under_a_setting_that_changes_replies(tmp_path, setting):
    (tmp_path / "in.jsonl").write_text(lines([{"prompt": "2"}]))
    assert batch(tmp_path / "in.jsonl", tmp_path / "out").exit_code == 0
    with pytest.raises(omni.ConfigError, match="made from other settings"):
        batch(tmp_path / "in.jsonl", tmp_path / "out", [*TOY, "--set", setting])


def test_ids_name_wav_files_within_the_folder_and_none_is_lost(tmp_path):
    ids = {"größe 大": "größe 大", "../up": "_._up", "-rf": "_rf", "a": "a~4", "A": "A~5", "é" * 300: "é" * 100}
    rows = [{"id": id, "prompt": str(count)} for count, id in enumerate(ids, 1)]
    (tmp_path / "in.jsonl").write_text(lines([*rows, {"prompt": "2", "modalities": ["text"]}]))
    assert batch(tmp_path / "in.jsonl", tmp_path / "out").exit_code == 0
    assert batch(tmp_path / "in.jsonl", tmp_path / "out", [*TOY, "--wav"]).exit_code == 0
    found = {file.stem: wav_samples(file.read_bytes()).tolist() for file in tmp_path.glob("out/_audio/*.wav")}
    assert found == {stem: list(range(count)) for count, stem in enumerate(ids.values(), 1)}
    assert len(pd.read_parquet(tmp_path / "out")) == 7


@pytest.mark.parametrize(
    ("row", "keep", "expected"),
    [
        ("Hello.,", [], {"inputs": {"text": "Hello."}, "modalities": ["audio"]}),
        ("Paris,Where?", ["Text"], {"messages": [{"role": "user", "content": ["Where?"]}]}),
        ("Paris,Where?", [], "give --keep text"),
        ("Paris,", ["text"], "the row has no prompt"),
    ],
)
def test_a_text_is_spoken_unless_it_is_kept(tmp_path, row, keep, expected):
    (tmp_path / "in.csv").write_text(f"Text,prompt\n{row}\n")
    (read,) = read_rows(tmp_path / "in.csv", keep)
    if isinstance(expected, str):
        with pytest.raises(omni.InvalidRequest, match=expected):
            read.request(tmp_path)
    else:
        assert read.request(tmp_path) == omni.Request(**expected)
