"""Taps, single stages, replacing a stage, traces, and how things show in a notebook."""

import base64
import json
import re

import numpy as np
import pytest

import omni
from omni.media.decode import decode_audio
from tests import toys
from tests.support import at_step, by_name, doom


@pytest.fixture(scope="module")
def pipeline(runtime):
    with omni.Pipeline(toys.graph, runtime=runtime) as pipeline:
        yield pipeline


def test_taps_hold_each_chunk_and_a_stage_runs_alone_on_them(pipeline):
    reply = pipeline.generate("3", taps=["thinker->talker", "talker->codec"])
    assert reply.taps["thinker->talker"] == [{"number": number} for number in range(3)]
    before = by_name(pipeline.stats())["thinker"]["steps"]
    np.testing.assert_array_equal(pipeline.run_stage("codec", reply.taps["talker->codec"]).audio.samples, toys.ramp(3))
    assert pipeline.run_stage("talker", {"number": 2}).outputs["codes"].tolist() == list(range(16, 24))
    assert by_name(pipeline.stats())["thinker"]["steps"] == before
    for call, message in [
        (lambda: pipeline.generate("3", taps=["talker->codec"], modalities=["text"]), "no edge 'talker->codec'"),
        (lambda: pipeline.run_stage("codec", {"codes": np.zeros(8)}), "'codes' must be int64"),
        (lambda: pipeline.run_stage("codec", {"code": 1}), "no input 'code'"),
        (lambda: pipeline.run_stage("codec", {}), "needs the input 'codes'"),
        (lambda: pipeline.run_stage("codex", {}), "no stage is named"),
    ]:
        with pytest.raises(omni.InvalidRequest, match=message):
            call()


def test_a_resumed_reply_taps_each_chunk_once():
    with omni.Pipeline(toys.graph, runtime="local") as pipeline:
        doom(pipeline, "codec", at_step(4))
        assert pipeline.generate("9", taps=["thinker->talker"]).taps["thinker->talker"] == [
            {"number": n} for n in range(9)
        ]


def test_a_stage_is_replaced_and_put_back_while_the_others_stay(pipeline):
    class Broken(omni.Stage):
        def __init__(self, context):
            raise OSError("no weights")

    thinker = by_name(pipeline.stats())["thinker"]
    old = pipeline.replace("talker", lambda number: np.full(toys.RUN, number), per_chunk=True)
    for stage, message in [
        (Broken, "no weights"),
        (omni.stage(inputs={"x": "any"}, outputs={"y": "any"})(abs), "carries nothing"),
    ]:
        with pytest.raises(omni.ConfigError, match=message):
            pipeline.replace("talker", stage)
    assert (pipeline.generate("2").audio.samples * 32768).tolist() == [0] * 8 + [1] * 8
    assert toys.graph.stages["talker"] is old
    pipeline.replace("talker", old)
    np.testing.assert_array_equal(pipeline.generate("2").audio.samples, toys.ramp(2))
    assert by_name(pipeline.stats())["thinker"]["steps"] == thinker["steps"] + 6


def test_a_trace_shows_the_stages_overlapping(pipeline, tmp_path):
    assert pipeline.generate("1").trace is None
    reply = pipeline.generate("4 0.05", trace=True)
    rows = reply.trace.table().to_pylist()

    def of(stage, kind):
        return [row for row in rows if (row["stage"], row["kind"]) == (stage, kind)]

    assert len(of("thinker", "step")) == 5
    assert sum(row["end"] - row["start"] for row in of("thinker", "step")) >= 0.2
    assert [row["size"] for row in of("codec", "handoff")] == [64] * 4 + [0]
    assert len(of("talker", "queue")) == 1
    assert of("talker", "handoff")[0]["start"] < of("thinker", "step")[-1]["start"]
    assert all(0 <= row["start"] <= row["end"] <= reply.timings.total + 0.01 for row in rows)
    reply.trace.save(tmp_path / "trace.json")
    assert omni.Trace.load(tmp_path / "trace.json") == reply.trace
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event["dur"] for event in events if event["ph"] == "X" and event["cat"] == "thinker") >= 200_000
    labels = [label.get_text() for label in reply.trace.plot().get_yticklabels()]
    assert labels == ["thinker", "talker", "codec", "front"]


def test_a_reply_shows_as_text_and_a_player_and_a_pipeline_as_its_graph(pipeline):
    reply = pipeline.generate("3")
    html = type(reply)(**vars(reply) | {"transcript": "<script>"})._repr_html_()
    assert "0 1 2" in html
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    played = decode_audio(base64.b64decode(re.search('base64,(.*?)"', html)[1]), 24_000, 9)
    np.testing.assert_array_equal(played, toys.ramp(3))
    shown = re.sub("<.*?>", " ", pipeline._repr_html_()).split()
    assert " ".join(shown).startswith("thinker replica 0: cpu, ready thinker: number → talker replica 0: cpu, ready")
