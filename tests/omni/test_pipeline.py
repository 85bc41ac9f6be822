"""The design's guarantees, on both runtimes, with stages whose right output is known."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import omni
from tests import toys
from tests.support import by_name, eventually, is_idle, of_kind


@pytest.fixture(scope="module")
def shared(runtime):
    with omni.Pipeline(toys.graph, runtime=runtime) as pipeline:
        yield pipeline


@pytest.fixture
def pipeline(shared):
    yield shared
    eventually(lambda: is_idle(shared.stats()))


def local(**limits):
    return omni.Pipeline(toys.graph, runtime="local", overrides={"limits": limits})


@pytest.mark.parametrize("pause", [0, 0.5])
def test_everything_arrives_once_and_in_order_even_to_a_slow_reader(pipeline, pause):
    with pipeline.stream("300", id="mine") as stream:
        time.sleep(pause)
        events = list(stream)
    sound = of_kind(events, omni.AudioDelta)
    assert "".join(event.text for event in of_kind(events, omni.TextDelta)) == toys.text(300)
    np.testing.assert_array_equal(np.concatenate([event.samples for event in sound]), toys.ramp(300))
    assert [event.offset for event in sound] == list(range(0, 300 * toys.RUN, toys.RUN))
    assert [(event.request_id, event.index) for event in events] == [("mine", i) for i in range(601)]
    assert of_kind(events, omni.Done) == events[-1:]
    assert is_idle(pipeline.stats())


def test_a_reply_with_nothing_in_it_ends(pipeline):
    reply = pipeline.generate("0")
    assert (reply.text, reply.audio, reply.finish_reason) == ("", None, "stop")


def test_text_only_requests_cost_the_talker_nothing(pipeline):
    before = by_name(pipeline.stats())
    replies = [pipeline.generate("3", modalities=["text"]) for _ in range(100)]
    assert {(reply.text, reply.audio) for reply in replies} == {(toys.text(3), None)}
    audio_only = pipeline.generate("3", modalities=["audio"])
    assert (audio_only.text, audio_only.audio.samples.tolist()) == ("", toys.ramp(3).tolist())
    after = by_name(pipeline.stats())
    for stage, counter in [("thinker", "chunks_sent"), ("talker", "chunks_received")]:
        assert after[stage][counter] - before[stage][counter] == 4  # three numbers and an end mark


def test_one_failure_harms_no_other_request(pipeline):
    with ThreadPoolExecutor(4) as pool:
        good = [pool.submit(pipeline.generate, "40 0.002") for _ in range(3)]
        with pipeline.stream("100000 0.002 5") as stream:
            with pytest.raises(omni.StageError, match=r"talker.*poison"):
                list(stream)
            assert list(stream) == []  # one end
    for reply in good:
        np.testing.assert_array_equal(reply.result().audio.samples, toys.ramp(40))


def test_closing_or_dropping_a_stream_stops_every_stage(pipeline):
    for stop_at in [None, omni.TextDelta, omni.AudioDelta] * 30:
        stream = pipeline.stream(toys.ENDLESS, id="again")
        while stop_at and not isinstance(next(stream), stop_at):
            pass
        stream.close()
    with pytest.raises(omni.Cancelled):
        list(stream)
    assert next(pipeline.stream(toys.ENDLESS)).index == 0
    assert pipeline.generate("2", id="again").text == toys.text(2)  # nothing of the earlier ones leaks in


def test_the_async_forms_and_the_plain_forms_inside_a_running_loop(pipeline):
    async def main():
        replies = await asyncio.gather(*(pipeline.agenerate(str(n)) for n in range(1, 9)))
        assert [reply.text for reply in replies] == [toys.text(n) for n in range(1, 9)]
        assert pipeline.generate("2").text == toys.text(2)
        async with pipeline.astream(toys.ENDLESS) as events:
            assert (await anext(events)).index == 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pipeline.agenerate(toys.ENDLESS), 0.1)

    asyncio.run(main())


def test_an_id_in_use_is_refused(pipeline):
    with pipeline.stream(toys.ENDLESS, id="twin") as first:
        with pytest.raises(omni.InvalidRequest, match="'twin' is in use"):
            pipeline.generate("1", id="twin")
        assert next(first).index == 0


def test_limits():
    with local(max_requests=1) as pipeline, pipeline.stream(toys.ENDLESS), pytest.raises(omni.Overloaded):
        pipeline.generate("1")
    with local(request_timeout=0.1) as pipeline, pytest.raises(omni.RequestTimeout, match="request_timeout"):
        pipeline.generate(toys.ENDLESS)
    with local(max_input_mb=0.001) as pipeline, pytest.raises(omni.InvalidRequest, match="max_input_mb"):
        pipeline.generate("1" * 2000)
    with local(max_unread_mb=0.01) as pipeline, pipeline.stream("100000000") as unread:
        eventually(lambda: is_idle(pipeline.stats()))
        with pytest.raises(omni.Overloaded, match="unread"):
            list(unread)


def test_closing_the_pipeline_ends_its_requests():
    with local() as pipeline:
        stream = pipeline.stream(toys.ENDLESS)
    for call in (lambda: list(stream), lambda: pipeline.generate("1")):
        with pytest.raises(omni.Cancelled, match="closed"):
            call()


def test_replicas_share_the_load():
    with omni.Pipeline(toys.graph, runtime="local", overrides={"talker.replicas": 2}) as pipeline:
        streams = [pipeline.stream("5 0.02") for _ in range(2)]
        assert [len(of_kind(stream, omni.AudioDelta)) for stream in streams] == [5, 5]
        assert [s["chunks_received"] for s in pipeline.stats()["stages"] if s["name"] == "talker"] == [6, 6]


def test_a_stage_that_cannot_load_says_why(runtime):
    @omni.stage(inputs={"x": "any"}, outputs={"y": "any"})
    class Broken(omni.Stage):
        def __init__(self, context):
            raise FileNotFoundError("weights.bin")

    with pytest.raises(omni.ConfigError, match=r"stage broken could not start: FileNotFoundError: weights\.bin"):
        omni.Pipeline(omni.Graph([Broken]), runtime=runtime)


def test_the_import_the_help_and_the_local_runtime_load_neither_torch_nor_ray():
    script = """
import sys, omni, deployments.cli, omni.engine.scheduling.scheduler
deployments.cli.app(["--help"], standalone_mode=False)
with omni.Pipeline("tests.toys:graph", runtime="local") as pipeline:
    print(pipeline.generate("2").text, {"torch", "ray"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("0 1  set()\n")
