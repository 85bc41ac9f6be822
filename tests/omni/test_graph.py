import numpy as np
import pytest

import omni
from omni import Graph, Port, stage
from omni.graph.route import find_route


@stage(inputs={"n": "any"}, outputs={"row": Port("float32", (-1, 2))})
def rows(n):
    for i in range(n):
        yield np.full((1, 2), i, np.float32)


@stage(inputs={"row": "float32"}, outputs={"doubled": "float32"}, per_chunk=True)
def double(row):
    return row * 2


@stage(inputs={"row": "tensor"}, outputs={"total": "any"})
def add(row):
    return float(row.sum())


@stage(inputs={"doubled": "float32", "total": "any", "shift": Port(optional=True)}, outputs={"result": "float32"})
def merge(doubled, total, shift=0):
    return doubled + np.float32(total + shift)


DIAMOND = Graph(
    [merge, rows, double, add], [("rows", "double"), ("rows", "add"), ("double", "merge"), ("add", "merge")]
)


def test_fan_out_and_fan_in(runtime):
    with omni.Pipeline(DIAMOND, runtime=runtime) as pipeline:
        assert pipeline.generate(inputs={"n": 3}).outputs["result"].tolist() == [[6, 6], [8, 8], [10, 10]]
        outputs = pipeline.generate(inputs={"n": 2, "shift": 10}, modalities=["result", "add.total"]).outputs
        assert (outputs["result"].tolist(), outputs["add.total"]) == ([[12, 12], [14, 14]], 2)


@pytest.mark.parametrize(
    ("given", "wanted", "stages"),
    [
        (["n"], ["total"], {"rows", "add"}),
        (["row"], ["doubled"], {"double"}),
        (["row"], None, {"double", "add", "merge"}),
        (["doubled", "total"], None, {"merge"}),
    ],
)
def test_a_request_takes_only_the_stages_it_needs(given, wanted, stages):
    assert set(find_route(DIAMOND, given, wanted).stages) == stages


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"inputs": {"shift": 1}}, "rows needs the input 'n'"),
        ({"inputs": {"m": 1}}, "no input 'm'"),
        ({"inputs": {"n": 1}, "modalities": ["smell"]}, "no output 'smell'"),
        ({"inputs": {"n": 1, "shift": 1}, "modalities": ["total"]}, "'shift' plays no part"),
        ({"inputs": {"row": np.zeros((1, 2))}}, r"'row' must be float32, not float64 \[1, 2\]"),
        ({"inputs": {"n": 1}, "temperature": 1}, "temperature is meant for a thinker"),
        ({"inputs": {"n": 1}, "sampling": {"add": {"top_k": 1}}}, "sampling.add.top_k is not supported"),
        ({"inputs": {"n": 1}, "sampling": {"sub": {}}}, "no stage 'sub'"),
        ({"inputs": {"n": 1}, "colour": "red"}, "colour is not supported"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "takes no messages"),
        ({}, "empty"),
    ],
)
def test_nothing_is_ignored(fields, message):
    with (
        omni.Pipeline(DIAMOND, runtime="local") as pipeline,
        pytest.raises(omni.InvalidRequest, match=message),
    ):
        pipeline.generate(fields)


def spec(name, inputs, outputs):
    return stage(name=name, inputs=inputs, outputs=outputs)(print)


@pytest.mark.parametrize(
    ("stages", "edges", "message"),
    [
        ([rows, spec("b", {"row": "int64"}, {})], None, "leaves as float32 .* arrive as int64"),
        ([rows, spec("b", {"row": Port("float32", (-1, 3))}, {})], None, r"arrive as float32 \[-1, 3\]"),
        ([rows, merge], None, "carries nothing"),
        ([rows], [("rows", "nobody")], "no stage is named 'nobody'"),
        ([rows, rows], None, "distinct names"),
        ([rows, spec("b", {"row": "any"}, {"n": "any"})], [("rows", "b"), ("b", "rows")], "cycle"),
        (
            [rows, spec("b", {}, {"row": "any"}), add],
            [("rows", "add"), ("b", "add")],
            "already comes from rows",
        ),
    ],
)
def test_edges_are_checked_when_the_graph_is_built(stages, edges, message):
    with pytest.raises(omni.ConfigError, match=message):
        Graph(stages, edges)


def test_a_chain_may_reuse_a_name():
    step = [stage(name=name, inputs={"x": "any"}, outputs={"x": "any"})(lambda x: x + 1) for name in "abc"]
    with omni.Pipeline(Graph(step), runtime="local") as pipeline:
        assert pipeline.generate(inputs={"x": 0}).outputs == {"x": 3}


def test_a_per_chunk_function_with_two_sources_gets_each_in_turn():
    @stage(inputs={"doubled": "float32", "total": "any"}, outputs={"seen": "list"}, per_chunk=True)
    def watch(doubled, total):
        return ["total" if doubled is None else "row"]

    edges = [("rows", "double"), ("rows", "add"), ("double", "watch"), ("add", "watch")]
    with omni.Pipeline(Graph([rows, double, add, watch], edges), runtime="local") as pipeline:
        assert sorted(pipeline.generate(inputs={"n": 2}).outputs["seen"]) == ["row", "row", "total"]
