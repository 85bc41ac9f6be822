"""Deaths injected into the local runtime, with stages whose every sample is known."""

import dataclasses
import itertools
import threading
import time
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import omni
from omni.runtime.front import router, supervisor
from omni.runtime.front.balance import Balancer, prefix_hashes
from omni.runtime.front.delivered import Delivered
from omni.runtime.front.suspects import Suspects
from omni.runtime.messages import Address
from omni.types.events import collect
from tests import toys
from tests.omni.engine import checkpoints
from tests.support import at_step, by_name, doom, eventually, is_idle, of_kind


def toy(**overrides):
    return omni.Pipeline(toys.graph, runtime="local", overrides=overrides)


def assert_counts(events, count):
    reply = collect(events)
    assert reply.text == toys.text(count)
    assert [event.index for event in events] == list(range(len(events)))
    np.testing.assert_array_equal(reply.audio.samples, toys.ramp(count))
    assert [event.offset for event in of_kind(events, omni.AudioDelta)] == list(range(0, count * toys.RUN, toys.RUN))


@settings(max_examples=25)
@given(
    st.dictionaries(st.sampled_from(["thinker", "talker", "codec"]), st.integers(1, 40), min_size=1), st.integers(1, 2)
)
def test_whichever_stages_die_and_whenever_nothing_is_lost_or_repeated(deaths, replicas):
    with toy(**{f"{name}.replicas": replicas for name in deaths}) as pipeline:
        for name, step in deaths.items():
            doom(pipeline, name, at_step(step))
        for stream in [pipeline.stream("14 0.0005") for _ in range(3)]:
            assert_counts(list(stream), 14)
        eventually(
            lambda: (
                pipeline.healthy
                and is_idle(pipeline.stats())
                and all(s["state"] == "ready" for s in pipeline.stats()["stages"])
            )
        )
        assert sum(stage["restarts"] for stage in pipeline.stats()["stages"]) == len(deaths)


@pytest.mark.parametrize(("mates", "culprits"), [(0, 1), (15, 1), (6, 2)])
def test_a_request_that_keeps_killing_a_stage_fails_and_its_mates_do_not(mates, culprits):
    with toy(limits={"max_restarts": 1}) as pipeline:
        doom(pipeline, "talker", lambda batch: batch[0].id.startswith("bad"), times=99)
        for round in range(2):  # and it uses up no restarts
            streams = [pipeline.stream("20 0.002") for _ in range(mates)]
            for name, stream in {n: pipeline.stream("20", id=f"bad{round}{n}") for n in range(culprits)}.items():
                with pytest.raises(omni.StageError, match=f"talker died during request bad{round}{name} three times"):
                    list(stream)
            for stream in streams:
                assert_counts(list(stream), 20)
        assert_counts(list(pipeline.stream("20")), 20)
        assert by_name(pipeline.stats())["talker"]["restarts"] <= 2 * culprits * (3 + mates.bit_length())


def test_after_two_deaths_the_suspects_go_in_halves_and_new_requests_do_not_wait():
    """The replies end only when all are running together again, which requests in single file never would."""
    end = threading.Event()

    @omni.stage(inputs={"n": "any"}, outputs={"number": "any"})
    def patient(n):
        while n and not end.wait(0.001):
            yield
        yield n

    with omni.Pipeline(omni.Graph([patient]), runtime="local") as pipeline:
        streams = [pipeline.stream(inputs={"n": n}) for n in range(1, 9)]
        for restarts in (1, 2):
            eventually(lambda: pipeline.stats()["stages"][0]["active"] == 8)
            time.sleep(0.5)
            doom(pipeline, "patient", at_step(1))
            eventually(lambda: pipeline.healthy and pipeline.stats()["stages"][0]["restarts"] == restarts)  # noqa: B023
        eventually(lambda: pipeline.stats()["waiting"] == 4)
        assert pipeline.generate(inputs={"n": 0}).outputs == {"number": 0}
        assert pipeline.stats()["waiting"] == 4
        eventually(lambda: pipeline.stats()["stages"][0]["active"] == 8)
        end.set()
        assert [collect(list(stream)).outputs["number"] for stream in streams] == list(range(1, 9))


def test_a_long_reply_outlives_many_culprits_and_holds_up_nobody():
    end = threading.Event()

    @omni.stage(inputs={"n": "any"}, outputs={"number": "any"})
    def patient(n):
        while n and not end.wait(0.001):
            yield
        yield n

    with omni.Pipeline(omni.Graph([patient]), runtime="local") as pipeline:
        doom(pipeline, "patient", lambda batch: batch[0].id == "bad", times=99)
        long = pipeline.stream(inputs={"n": 1})
        while pipeline.stats()["resumes"] < 2 * router.MAX_RESUMES:
            with pytest.raises(omni.StageError, match="at last alone"):
                pipeline.generate(inputs={"n": 0}, id="bad", timeout=20)
            assert pipeline.generate(inputs={"n": 0}, timeout=20).outputs == {"number": 0}
        end.set()
        assert next(long).value == 1


@given(st.integers(1, 200), st.sets(st.integers(0, 199), min_size=1, max_size=3))
def test_halving_finds_each_culprit_and_nobody_else(count, bad):
    suspects = Suspects()
    found = set()
    deaths = 0
    running = [Suspect(number) for number in range(count)]
    while running:
        suspects.review(running)
        lone = [each for each in running if each is suspects.isolated_in("talker")]
        inside = lone or [each for each in running if not suspects.must_wait(each)]
        if any(each.number in bad for each in inside):
            deaths += 1
            inside = list(filter(None, [suspects.died("talker", inside)]))
            found |= {each.number for each in inside}
        running = [each for each in running if each not in inside]
    assert found == bad & set(range(count))
    assert deaths <= len(found) * (3 + count.bit_length())


@dataclasses.dataclass(eq=False)
class Suspect:
    number: int
    attempt_started = 0
    attempt = -1


def test_a_hung_step_is_noticed():
    release = threading.Event()
    first = at_step(3)
    with toy(talker={"step_timeout": 0.3}) as pipeline:
        doom(pipeline, "talker", lambda batch: first(batch) and release.wait(30) and False)
        assert_counts(list(pipeline.stream("9")), 9)
        assert "talker.step_timeout" in by_name(pipeline.stats())["talker"]["error"]
    release.set()


def test_a_stage_that_cannot_start_says_why_and_the_wait_is_bounded():
    loads = []
    gate = threading.Event()

    def load(context):
        loads.append(time.monotonic())
        if len(loads) > 1 and gate.wait(30):
            raise OSError("the weights are gone")
        return toys.talker.load(context)

    graph = omni.Graph([toys.thinker, dataclasses.replace(toys.talker, load=load), toys.codec])
    with omni.Pipeline(
        graph, runtime="local", overrides={"limits": {"max_restarts": 3, "recovery_timeout": 0.3}}
    ) as pipeline:
        doom(pipeline, "talker", at_step(2))
        with pytest.raises(omni.StageDied, match=r"not back after 0\.3 s"):
            pipeline.generate("9")
        assert (by_name(pipeline.stats())["talker"]["state"], pipeline.healthy, pipeline.lost) == (
            "starting",
            False,
            None,
        )
        assert pipeline.generate("2", modalities=["text"]).text == toys.text(2)
        gate.set()
        assert "the weights are gone" in eventually(lambda: pipeline.lost)
        with pytest.raises(omni.StageDied, match=r"weights are gone.*max_restarts"):
            pipeline.generate("2")
    assert len(loads) == 4
    assert loads[3] - loads[2] >= 1  # it backs off


def test_running_out_of_memory_fails_one_request():
    @omni.stage(inputs={"n": "any"}, outputs={"size": "any"})
    def greedy(n):
        return np.empty(n, np.uint8).size

    with omni.Pipeline(omni.Graph([greedy]), runtime="local") as pipeline:
        with pytest.raises(omni.StageError, match="MemoryError"):
            pipeline.generate(inputs={"n": 1 << 60})
        assert pipeline.generate(inputs={"n": 3}).outputs == {"size": 3}
        assert not pipeline.stats()["stages"][0]["restarts"]


def test_a_request_has_its_own_deadline():
    with toy() as pipeline, pytest.raises(omni.RequestTimeout, match=r"took over 0\.2 s"):
        pipeline.generate(toys.ENDLESS, timeout=0.2)


@pytest.mark.parametrize(
    "fields", [{}, {"n": 3}, {"beam_width": 3, "temperature": 0}, {"logprobs": True, "stop": "zz"}]
)
def test_a_thinker_resumes_from_its_journal_and_not_by_drawing_again(tmp_path, fields, monkeypatch):
    fields = {"temperature": 1, "seed": 1, "max_tokens": 40, "sampling": {"thinker": {"min_tokens": 40}}} | fields
    with checkpoints.thinker(checkpoints.build("qwen3", tmp_path)) as pipeline:
        expected = pipeline.generate("Hi", **fields)
        doom(pipeline, "thinker", at_step(20))
        assert [c.tokens for c in pipeline.generate("Hi", **fields).choices] == [c.tokens for c in expected.choices]
        if "beam_width" in fields:
            return

        def other_noise_after(batch, due=at_step(20)):  # noqa: B008
            if now := due(batch):
                monkeypatch.setattr(omni.Task, "seed_at", lambda task, *position: sum(position))
            return now

        doom(pipeline, "thinker", other_noise_after)
        resumed = pipeline.generate("Hi", **fields | {"logprobs": True})
        assert resumed.tokens[:15] == expected.tokens[:15]
        assert resumed.tokens != expected.tokens
        scored = pipeline.generate(
            "Hi", logprobs=True, max_tokens=40, sampling={"thinker": {"forced_tokens": resumed.tokens}}
        )
        assert resumed.cumulative_logprob == pytest.approx(scored.cumulative_logprob, abs=1e-2)


def test_routing_prefers_a_warm_prefix_unless_that_replica_is_busy():
    balancer = Balancer()
    replicas = [Address("thinker", 0), Address("thinker", 1)]
    balancer.remember(replicas[0], prefix_hashes(["system", "other"]))
    balancer.remember(replicas[1], prefix_hashes(["system", "one"]))
    later = prefix_hashes(["system", "one", "reply", "two"])
    assert [balancer.choose(replicas, Counter({replicas[1]: load}), later).replica for load in (0, 1, 2)] == [1, 1, 0]


def test_a_conversation_returns_to_its_cache(tmp_path):
    with checkpoints.thinker(checkpoints.build("qwen3", tmp_path), replicas=2) as pipeline:
        turns = [{"role": "user", "content": "Remember this. " * 9}]
        with pipeline.stream("Busy", sampling={"thinker": {"min_tokens": 450}}):
            pipeline.generate(messages=turns, max_tokens=1)
        assert (
            pipeline.generate(messages=[*turns, {"role": "user", "content": "Well?"}], max_tokens=1).usage.cached_tokens
            == 128
        )


def test_a_replay_may_cut_an_array_elsewhere():
    runs = itertools.count(2)

    @omni.stage(inputs={"n": "any"}, outputs={"rows": "int64"})
    def count(n):
        yield from np.array_split(np.arange(n), 20 // next(runs))

    with omni.Pipeline(omni.Graph([count]), runtime="local") as pipeline:
        doom(pipeline, "count", at_step(6))
        assert pipeline.generate(inputs={"n": 20}).outputs["rows"].tolist() == list(range(20))


def test_a_late_chunk_opens_nothing_in_a_replacement():
    @omni.stage(inputs={"n": "any"}, outputs={"number": "any"})
    def slow(n):
        time.sleep(0.5)
        yield from range(n)

    with omni.Pipeline(omni.Graph([slow, toys.talker]), runtime="local") as pipeline:
        with pipeline.stream(inputs={"n": 9}):
            address = Address("talker")
            pipeline._runtime._lose(address, pipeline._runtime._hosts[address], "killed")
        eventually(lambda: by_name(pipeline.stats())["slow"]["chunks_sent"])
        eventually(lambda: pipeline.healthy and is_idle(pipeline.stats()))
        pipeline.generate(inputs={"n": 1})
        eventually(lambda: is_idle(pipeline.stats()), 2)


def test_a_stage_that_dies_on_every_request_is_given_up():
    with toy() as pipeline:
        doom(pipeline, "talker", lambda batch: True, times=999)
        for _ in range(supervisor.MAX_CULPRITS):
            with pytest.raises(omni.StageError, match="three times"):
                pipeline.generate("3")
        with pytest.raises(omni.StageDied):
            pipeline.generate("3")
        assert pipeline.lost


def noise(seed):
    return omni.Audio(np.random.default_rng(seed).normal(0, 0.1, 2400).astype(np.float32), 24_000)


@pytest.mark.parametrize(
    ("port", "kind", "first", "second"),
    [
        ("text", "text", ["Cut ", "the red ", "wire."], ["Do not ", "cut the blue ", "wire."]),
        ("text", "text", ["Cut ", "the red ", "wire."], ["Cut "]),
        ("audio", "audio", [noise(n) for n in (0, 1, 2)], [noise(n) for n in (0, 3, 2)]),
        ("rows", "any", [np.arange(4) + n for n in (0, 1, 2)], [np.arange(4) + n for n in (0, 3, 2)]),
        ("value", "any", [{"n": n} for n in (0, 1, 2)], [{"n": n} for n in (0, 3, 2)]),
    ],
    ids=["other text", "shorter text", "audio", "rows", "values"],
)
def test_a_replay_that_differs_fails_and_is_never_joined_to_the_first(port, kind, first, second):
    attempts = iter([first, second])

    def fickle(x):
        yield from next(attempts)

    graph = omni.Graph([omni.stage(inputs={"x": "any"}, outputs={port: kind})(fickle)])
    with omni.Pipeline(graph, runtime="local") as pipeline:
        doom(pipeline, "fickle", at_step(3))
        events = []
        with pytest.raises(omni.StageDied, match="gave another reply"):
            events.extend(pipeline.stream(inputs={"x": 0}))
    assert len(events) == 2


def cut(whole, borders):
    return [whole[start:stop] for start, stop in itertools.pairwise([0, *sorted(borders), len(whole)])]


@given(st.sampled_from(["text", "rows", "list", "sound"]), st.integers(0, 999), *[st.sets(st.integers(0, 999))] * 2)
def test_a_replay_may_be_cut_anywhere_and_its_sound_rounded_otherwise(kind, stop, borders, others):
    values = np.random.default_rng(0).normal(0, 0.1, 999).astype(np.float32)
    whole = {"text": "né 你好" * 200, "rows": values[:, None], "list": values.tolist(), "sound": values}[kind][:999]
    delivered = Delivered()
    repeated = delivered.repeated_audio if kind == "sound" else partial(delivered.repeated, kind)
    assert sum(map(repeated, cut(whole[:stop], {at for at in borders if at < stop}))) == 0
    delivered.restart()
    assert sum(map(repeated, cut(whole * 1.02 if kind == "sound" else whole, others))) == stop
    delivered.check_caught_up()
