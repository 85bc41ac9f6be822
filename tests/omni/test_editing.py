"""Changing a graph, roles, and functions that take their task."""

import dataclasses

import numpy as np
import pytest
from pydantic import Field

import omni
from deployments.openai.realtime.items import Playback
from omni.controllers import best_of, guard
from stages import cascade
from tests import toys


def stage(name, takes, makes, function=lambda **values: None):
    return omni.stage(name=name, inputs=takes, outputs=makes)(function)


def run(graph, *request, overrides=None, **fields):
    with omni.Pipeline(graph, runtime="local", overrides=overrides) as pipeline:
        return pipeline.generate(*request, **fields)


def test_an_inserted_stage_supplies_what_it_makes_and_the_rest_goes_round_it():
    double = omni.stage(name="double", inputs={"number": "any"}, outputs={"number": "any"}, per_chunk=True)
    count = stage("count", {"text": "text"}, {"length": "any"}, lambda text: len(text))
    graph = toys.graph.insert(double(lambda number: 2 * number), after="thinker").insert(count, after=toys.thinker)
    reply = run(graph, "2")
    assert (reply.text, reply.outputs) == ("0 1 ", {"length": 4})
    assert (reply.audio.samples * 32768).tolist() == [*range(8), *range(16, 24)]
    assert list(toys.graph.stages) == ["thinker", "talker", "codec"]


def test_a_stage_of_any_name_can_fill_a_role():
    @omni.stage(inputs={"messages": "list"}, outputs={"text": "text"}, sampling=omni.TokenSampling)
    def brain(messages, task):
        yield f"{task.sampling}"
        yield omni.Usage(3, 2)

    graph = omni.Graph([brain], roles={"thinker": "brain"})
    reply = run(graph, "Hi", max_tokens=7, sampling={"thinker": {"min_tokens": 1}})
    assert (reply.text, reply.usage) == ("{'max_tokens': 7, 'min_tokens': 1}", omni.Usage(3, 2))
    assert graph.replace("brain", dataclasses.replace(brain, name="mind")).roles["thinker"] == "mind"
    with pytest.raises(omni.InvalidRequest, match="meant for a thinker"):
        run(omni.Graph([brain]), "Hi", max_tokens=7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g: g.replace("talker", stage("t", {"text": "text"}, {"audio": "audio"})), "the same name"),
        (lambda g: g.replace(["talker", "codec"], stage("t", {"text": "text"}, {"sound": "audio"})), "output 'audio'"),
        (lambda g: g.replace("codec", stage("c", {"codes": "any", "key": "any"}, {"audio": "audio"})), "input 'key'"),
        (lambda g: g.replace(["thinker", "codec"], stage("t", {"codes": "any"}, {"number": "any"})), "cycle"),
        (lambda g: g.replace("talker", lambda wrong: 1), "parameters number"),
        (lambda g: g.replace("speaker", toys.talker), "there are thinker, talker, codec"),
        (lambda g: g.replace([], toys.talker), "name the stages"),
        (lambda g: g.insert(lambda text: text, after="thinker"), "declare it with @omni.stage"),
        (lambda g: g.insert(toys.talker, after="thinker"), "distinct names"),
        (lambda g: g.insert(stage("f", {"number": "any"}, {"codes": "text"}), "thinker").replace("f", 3), "a function"),
        (lambda g: omni.Graph([toys.thinker], roles={"speaker": "thinker"}), "not a role"),
        (lambda g: omni.Graph([toys.thinker, toys.talker], roles={"thinker": "talker"}), "another name"),
        (lambda g: omni.Graph([dataclasses.replace(toys.codec, voices=("ann",))], voices=["bo"]), "no voice 'bo'"),
    ],
)
def test_a_graph_that_cannot_work_fails_as_it_is_built(build, message):
    with pytest.raises(omni.ConfigError, match=message):
        build(toys.graph)


def test_a_loaded_graph_keeps_its_settings_under_the_pipelines_own():
    graph = omni.load("tests.toys:graph", {"system_prompt": "Be brief.", "talker.replicas": 2, "codec.replicas": 2})
    with omni.Pipeline(
        graph.replace("codec", toys.codec), runtime="local", overrides={"talker.threads": 1}
    ) as pipeline:
        config = pipeline.config
    assert (config.system_prompt, config.stage("talker").replicas, config.stage("talker").threads) == (
        "Be brief.",
        2,
        1,
    )
    assert config.stage("codec").replicas == 1


def test_lite_can_be_built_on_and_its_stages_bring_their_voices():
    assert list(cascade.lite(omni.Config(model="mine:graph")).stages) == ["listener", "thinker", "talker", "codec"]
    graph = omni.load("lite")
    assert omni.Graph([graph["talker"], graph["codec"]]).voices == ("ljspeech", "john")
    with pytest.raises(omni.ConfigError, match=r"thinker\.model is read when the graph is made"):
        omni.Pipeline(graph, runtime="local", overrides={"thinker.model": "some/other"})


def test_a_streams_usage_under_a_controller_is_that_of_its_tasks(lite):
    prompt = lite.generate("Hi", max_tokens=1, modalities=["text"]).usage.prompt_tokens
    with lite.stream("Hi", max_tokens=3, modalities=["text"], controller=best_of(n=2)) as stream:
        next(stream)
        assert stream.usage.prompt_tokens == 2 * prompt
        assert list(stream)[-1].usage == stream.usage


def test_a_plain_function_as_the_thinker_with_a_filter_under_a_controller():
    def think(messages, transcripts):
        return f"no {transcripts}, no secret"

    loud = stage("loud", {"text": "text"}, {"text": "text"}, lambda text: text.upper())
    graph = omni.Graph([omni.load("lite")["thinker"]], outputs=["text"]).replace("thinker", think)
    assert run(graph.insert(loud, "thinker"), "Hi", controller=guard(phrases=["secret"])).text == "NO NONE, NO "
    with pytest.raises(omni.InvalidRequest, match="gives plain text"):
        run(graph, "Hi", logprobs=True)

    @omni.stage(inputs=graph["thinker"].inputs, outputs={"text": omni.Port("text", detailed=True)})
    def tell(messages):
        return omni.Completion("a", (7,), (omni.Logprob(7, b"a", -0.5),))

    assert run(graph.replace("thinker", tell), "Hi", logprobs=True).logprobs[0].logprob == -0.5


def test_speech_that_does_not_say_how_far_it_has_read_is_taken_to_read_evenly():
    playback = Playback(text="one two six ten")
    playback.add(omni.AudioDelta("", 0, np.zeros(4000, np.float32), 1000, 0, text_end=0), tempo=1)
    assert [playback.text_until(ms) for ms in (0, 2000, 4000)] == ["", "one two", "one two six ten"]


class Greeting(omni.Settings):
    times: int = Field(1, le=3)


@omni.stage(inputs={"name": "text"}, outputs={"text": "text"}, settings=Greeting)
class Greet(omni.Stage):
    def step(self, batch):
        (task,) = batch
        task.emit(text=task.inbox.popleft()["name"] * self.context.settings(Greeting).times)
        task.finish()


def test_a_stage_declares_its_own_settings():
    with omni.Pipeline(omni.Graph([Greet]), runtime="local", overrides={"greet.times": "2"}) as pipeline:
        assert pipeline.generate(inputs={"name": "ab"}).text == "abab"
    for overrides, problem in [
        ({"greet.times": 4}, "stages.greet.times: Input should be less than or equal to 3"),
        ({"greet.max_batch": 4}, "stage greet has no setting max_batch; it has: .*threads, times"),
    ]:
        with pytest.raises(omni.ConfigError, match=problem):
            omni.Pipeline(omni.Graph([Greet]), runtime="local", overrides=overrides)


def test_a_stage_inserted_before_another_reads_what_that_one_read():
    first = stage("first", {"n": "any"}, {"a": "any", "b": "any"}, lambda n: {"a": n, "b": 10 * n})
    last = stage("last", {"a": "any", "b": "any"}, {"total": "any"}, lambda a, b: a + b)
    double = stage("double", {"b": "any"}, {"b": "any"}, lambda b: 2 * b)
    negate = stage("negate", {"n": "any"}, {"n": "any"}, lambda n: -n)
    graph = omni.Graph([first, last]).insert(double, before="last").insert(negate, before="first")
    assert run(graph, inputs={"n": 1}).outputs == {"total": -21}
    with pytest.raises(omni.ConfigError, match="one of after= and before="):
        graph.insert(double)


def test_a_stage_sees_audio_in_one_form_however_it_was_given():
    samples = np.sin(np.arange(8000) / 20)
    for sent in (omni.Audio(samples, 8000), {"samples": samples, "sample_rate": np.int64(8000)}):
        make = stage("make", {"n": "any"}, {"sound": "audio"}, lambda n, sent=sent: (sent for _ in range(n)))
        measure = stage("measure", {"sound": "audio"}, {"seconds": "any"}, lambda sound: sound.duration)
        assert run(omni.Graph([make, measure]), inputs={"n": 3}).outputs == {"seconds": 3}
        assert run(omni.Graph([measure]), inputs={"sound": sent}).outputs == {"seconds": 1}


def test_an_error_about_messages_names_the_stage_and_the_port():
    spoil = stage("spoil", {"messages": "list"}, {"messages": "list"}, lambda messages: ["Hi"])
    read = stage("read", {"messages": "list"}, {"text": "text"}, lambda messages: "")
    with pytest.raises(omni.InvalidRequest, match="stage read: each of 'messages' must be a dict"):
        run(omni.Graph([spoil, read]), "Hi")
