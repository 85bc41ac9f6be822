"""What users stored with a released version still opens. Each folder was written by the commit in its name."""

import dataclasses
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import omni
from deployments.batch.parts import Parts
from deployments.batch.survey import survey
from omni.config import load_config
from omni.models import ThinkerSettings
from tests import toys
from tests.deployments.test_batch import batch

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
