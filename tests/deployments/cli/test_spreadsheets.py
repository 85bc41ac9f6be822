"""`omni batch` on CSV and TSV, with --keep and --retry-failed."""

import csv
import io

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omni
from deployments.batch.parts import Parts
from deployments.batch.rows import read_rows
from tests.deployments.cli.test_batch import TOY, batch, lines
from tests.omni.media.files import image_file

CELLS = st.text("a7é大 ,;\t\n\"'", min_size=1).filter(str.strip)


def table(folder):
    return pq.read_table(folder).sort_by("line").to_pylist()


@given(
    st.lists(CELLS, min_size=1, max_size=3), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.booleans(),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)  # fmt: skip
def test_however_it_is_saved_the_rows_are_the_same(
    tmp_path_factory, prompts, delimiter, newline, encoding, hint, quoting
):
    text = io.StringIO()
    text.write(f"sep={delimiter}{newline}" * hint)
    rows = [[f"00{at}", prompt, "0,5", ""] for at, prompt in enumerate(prompts)]
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([["", "", "", ""], ["ID", " Prompt", "Temperature", ""], [], *rows, ["", " ", "", ""]])
    (path := tmp_path_factory.getbasetemp() / "in.CSV").write_bytes(text.getvalue().encode(encoding))
    found = [(row.line, row.id, row.data["prompt"], row.request(path).temperature) for row in read_rows(path)]
    assert found == [(at + 4, f"00{at}", prompt, 0.5) for at, prompt in enumerate(prompts)]


def test_a_lone_column_needs_no_quotes_and_a_row_with_a_cell_too_many_is_named(tmp_path):
    (path := tmp_path / "in.csv").write_text('prompt\nOne, two; three\n"Four, five"\n')
    assert [row.data["prompt"] for row in read_rows(path)] == ["One, two; three", "Four, five"]
    path.write_text(",id,prompt\n0,7,One, two\n1,1,Three\n")
    bad, good = read_rows(path)
    assert "cell 4 has no header" in bad.fault
    assert (bad.id, good.id, good.fault) == ("7", "1", None)


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("prompt\ncafé\n".encode("cp1252"), [], 'save it as "CSV UTF-8"'),
        (b'id,prompt\n1,"open\n2,b\n', [], "row 2 .* unclosed quote"),
        (b"Prompt,prompt\na,b\n", [], "twice"),
        (b"What is it?\nAnd that?\n", [], "no header"),
        (b"PK\3\4....", [], "workbook"),
        (b"prompt,label\n1,a\n", [], "'label' is unknown.*--keep"),
        (b"prompt\n1\n", ["--keep", "label"], "no row .* 'label'"),
        (b"prompt,notes\n1,\n2,a\n", [], "'notes' is unknown"),
        (b"prompt;seed\n1;12.000\n", [], "thousands or a fraction"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, data, flags, message):
    (tmp_path / "in.csv").write_bytes(data)
    with pytest.raises(omni.ConfigError, match=message):
        batch(tmp_path / "in.csv", tmp_path / "out", TOY + flags)


def test_kept_columns(tmp_path):
    (tmp_path / "in.csv").write_text("id;Prompt;Gold Label;seed\n007;3;=1+1;9\n008;2;;\n")
    assert batch(tmp_path / "in.csv", tmp_path / "a", [*TOY, "--keep", "Gold Label", "--keep", "prompt"]).exit_code == 0
    assert [(r["id"], r["prompt"], r["Gold Label"]) for r in table(tmp_path / "a")] == [
        ("007", "3", "=1+1"),
        ("008", "2", None),
    ]
    (tmp_path / "in.jsonl").write_text(lines({"prompt": "1", "text": n, "metadata": {"n": n}} for n in (1, 2.5)))
    assert batch(tmp_path / "in.jsonl", tmp_path / "b", [*TOY, "--keep", "text", "--keep", "metadata"]).exit_code == 0
    assert [(r["input_text"], r["metadata"]) for r in table(tmp_path / "b")] == [(1, '{"n": 1}'), (2.5, '{"n": 2.5}')]
    with pytest.raises(omni.ConfigError, match="give --keep for just these: metadata, text"):
        batch(tmp_path / "in.jsonl", tmp_path / "b", [*TOY, "--keep", "text"])


def test_a_retry_replaces_each_failed_row_in_one_step(tmp_path, monkeypatch):
    def draw(name, shade):
        (tmp_path / name).write_bytes(image_file(np.full((8, 8, 3), shade, np.uint8)))

    source = tmp_path / "in.csv"
    folder = tmp_path / "out"
    retry = [*TOY, "--retry-failed"]
    source.write_text("prompt,image\n1,a.png\n2,b.png\n3,c.png\n")
    draw("a.png", 1)
    assert batch(source, folder).exit_code == 3
    before = table(folder)
    write = Parts._write
    states = []
    draw("b.png", 2)
    with pytest.raises(omni.ConfigError, match="add --retry-failed"):
        batch(source, folder)
    monkeypatch.setattr(Parts, "_write", lambda *each: write(*each) or states.append([r["id"] for r in table(folder)]))
    assert batch(source, folder, retry).exit_code == 3
    after = table(folder)
    assert after[0] == before[0]
    assert "shades [2]" in after[1]["text"]
    assert "c.png" in after[2]["error"]
    draw("c.png", 3)
    assert batch(source, folder, retry).exit_code == batch(source, folder).exit_code == 0
    assert len(states) >= 4
    assert all(state == ["1", "2", "3"] for state in states)  # what a kill would have left
    draw("a.png", 9)
    with pytest.raises(omni.ConfigError, match="other input"):
        batch(source, folder, retry)
