"""What commit 93d8c14 offered and wrote keeps working. `record.py` made the files, with that commit's code."""

import dataclasses
import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import omni
from deployments.batch.parts import Parts
from deployments.batch.survey import survey
from omni.config import load_config
from tests import toys
from tests.deployments.test_batch import batch
from tests.released import record

FILES = Path(__file__).with_name("93d8c14")
SURFACE = json.loads((FILES / "surface.json").read_text())


def test_no_name_entry_point_flag_or_route_is_gone():
    for kind, now in record.lists().items():
        assert set(SURFACE[kind]) - set(now) == set(), kind


@pytest.mark.parametrize("path", [name for name in SURFACE if ":" in name])
def test_it_is_where_it_was_and_takes_what_it_took(path):
    value, name = pkgutil.resolve_name(path), path.split(":")[1]
    assert value is getattr(omni, name, value)
    now = record.describe(value)
    for member, before in SURFACE[path].items():
        if (name, member) == ("Run", ""):  # only a pipeline can make one, from private parts
            continue
        kept, added = now[member][: len(before)], now[member][len(before) :]
        assert kept == before and all(each.endswith("?") for each in added), member


def test_a_pipeline_file_means_the_same():
    def within(old, new):
        return all(within(value, new[key]) for key, value in old.items()) if isinstance(old, dict) else old == new

    config = load_config(FILES / "pipeline.yaml")
    released = json.loads((FILES / "config.json").read_text())
    # The file leaves these two out, and their defaults have since become safer.
    released["server"].pop("require_key", None)
    for stage in released["stages"].values():
        del stage["scheduler_policy"]
    assert within(released, config.model_dump(mode="json"))
    with omni.Pipeline(config, runtime="local") as pipeline:
        assert pipeline.generate("3").text == toys.text(3)


def test_a_pickled_reply_and_a_trace_open():
    reply, request = pickle.loads((FILES / "reply.pickle").read_bytes())
    assert isinstance(reply, omni.Reply) and request.messages[0].content[0]["text"] == "2"
    assert (reply.text, reply.audio.samples.tolist()) == (toys.text(2), toys.ramp(2).tolist())
    assert omni.Trace.load(FILES / "trace.json") == reply.trace and "codec" in reply.trace.stages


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
