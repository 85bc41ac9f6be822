"""What users stored with a released version still opens. Each folder was written by the commit in its name."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import omni
from deployments.batch.parts import Parts
from deployments.batch.survey import survey
from omni.config import load_config
from omni.graph.voice_folder import VoiceFolder
from omni.models import ThinkerSettings
from tests import toys
from tests.deployments.cli.test_batch import batch

FILES = Path(__file__).with_name("93d8c14")


def test_a_pipeline_file_means_the_same():
    def within(old, new):
        return all(within(value, new[key]) for key, value in old.items()) if isinstance(old, dict) else old == new

    config = load_config(FILES / "pipeline.yaml")
    released = json.loads((FILES / "config.json").read_text())
    # The file leaves these two out, and their defaults have since become safer.
    released["server"].pop("require_key", None)
    for stage in released["stages"].values():
        del stage["scheduler_policy"]
    now = config.model_dump(mode="json")
    for name, stage in now["stages"].items():
        stage |= config.settings(name, ThinkerSettings).model_dump(mode="json")
    assert within(released, now)
    with omni.Pipeline(config, runtime="local") as pipeline:
        assert pipeline.generate("3").text == toys.text(3)


def test_a_trace_opens():
    trace = omni.Trace.load(FILES / "trace.json")
    assert set(trace.stages) >= {"thinker", "codec"}


def test_a_half_finished_batch_goes_on_also_with_a_setting_that_changes_no_reply(tmp_path):
    before = pq.read_table(folder := shutil.copytree(FILES / "batch", tmp_path / "batch")).to_pylist()
    flags = ["--model", "tests.toys:graph", "--runtime", "local", "--set", "thinker.threads=1"]
    assert batch(FILES / "rows.jsonl", folder, flags).exit_code == 0
    after = pq.read_table(folder).sort_by("line").to_pylist()
    assert [row["text"] for row in after] == [toys.text(n) for n in range(1, 5)]
    assert after[:2] == [row | dict.fromkeys(["reasoning", "tool_calls", "warnings"]) for row in before]
    assert after[2]["warnings"] == []
    assert json.loads((folder / "_omni.json").read_text())["version"] == 2


def test_a_kept_column_that_is_now_an_outputs_name_keeps_its_values(tmp_path):
    folder = shutil.copytree(FILES / "batch", tmp_path / "batch")
    for part in folder.glob("*.parquet"):
        pq.write_table(pq.ParquetFile(part).read().append_column("warnings", [["mine"]]), part)
    manifest = json.loads((folder / "_omni.json").read_text()) | {"keep": ["warnings"]}
    (folder / "_omni.json").write_text(json.dumps(manifest))
    source = dataclasses.replace(survey(FILES / "rows.jsonl"), kept={"warnings": pa.string()})
    with Parts(folder, source, manifest["settings"]):
        table = pq.read_table(folder)
    assert table["input_warnings"].to_pylist() == ["mine", "mine"]
    assert table["warnings"].to_pylist() == [None, None]


def test_bad_rows_and_files_hash_as_in_commit_1c43989(tmp_path):
    (tmp_path / "a.wav").write_text("sound")
    first = '{"id": "é", "prompt": "1", "audio": "a.wav", "ref_audio": "a.wav"}'.encode()
    rows = [first, b"{oops", b"[1]", b'{"prompt": "\xe9"}', '{"id": "é", "image": "gone.png"}'.encode()]
    (tmp_path / "in.jsonl").write_bytes(b"\n".join(rows))
    found = survey(tmp_path / "in.jsonl")
    assert found.whole.startswith("c275bae417296bf7")
    assert found.rows.startswith("6a0d0c43ee38bd33")
    assert found.files == {"1": "f5a85db860ac4246"}


def test_a_voices_folder_opens_whole():
    folder = VoiceFolder(str(FILES.with_name("1c43989") / "voices"))
    clip = {"name": "Größe 1", "consent": "form 7", "ref_text": "A square wave.", "speaker_description": "synthetic"}
    clip |= {"file_size": 48044, "mime_type": "audio/wav", "embedding_source": "audio", "embedding_dim": None}
    vector = {"name": "vector", "consent": "form 8"}
    vector |= {"file_size": 16, "mime_type": "application/json", "embedding_source": "direct", "embedding_dim": 3}
    assert folder.details() == [voice | {"created_at": 1798706406} for voice in (clip, vector)]

    reference = folder.read("größe 1")
    assert reference["text"] == "A square wave."
    assert reference["audio"]["sample_rate"] == 24_000
    np.testing.assert_array_equal(reference["audio"]["samples"], np.tile(np.repeat([0.25, -0.25], 50), 240))
    assert folder.read("vector")["embedding"].tolist() == [0.5, -1, 2]
