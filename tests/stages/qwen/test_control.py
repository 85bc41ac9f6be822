"""The prefix cache, pauses, beams, tools and controllers, with a talker that reads hidden states."""

import numpy as np
import pytest

import omni
from omni.types.events import collect
from omni.types.request import as_request
from tests.omni.engine.text.test_calls import TOOLS, markup
from tests.stages.qwen.oracle import CASES, assert_equal, clip, picture, request, start, turn, user, video
from tests.support import by_name, is_idle


def test_cached_media_still_gives_the_talker_its_states(pipeline, oracle):
    history = user(clip(90_000), picture(96, 96), video(4), "What is all this about?")
    pipeline.generate(messages=history, modalities=["text"], max_tokens=1)  # it must keep the states all the same
    first = pipeline.generate(request(history, codec=oracle.exact_codec))
    assert_equal(first, oracle.answer(history))
    later = [*history, turn("assistant", "A storm."), *user("Why?")]
    before = by_name(pipeline.stats())["talker"]["tokens"]
    second = pipeline.generate(request(later, codec=oracle.exact_codec))
    assert second.usage.cached_tokens > first.usage.prompt_tokens - 32
    assert by_name(pipeline.stats())["talker"]["tokens"] - before < 100 < first.usage.prompt_tokens
    assert_equal(second, oracle.answer(later))


@pytest.mark.parametrize("make", [lambda: clip(60_000), lambda: picture(300, 300), lambda: video(8, size=(200, 200))])
def test_other_media_behind_the_same_tokens_is_not_taken_from_the_cache(pipeline, oracle, make):
    one = user(make(), "And this?")
    other = user(make(), "And this?")
    pipeline.generate(request(one))
    assert_equal(pipeline.generate(request(other, codec=oracle.exact_codec)), oracle.answer(other))


@pytest.mark.parametrize("prefix_cache", [pytest.param(False, marks=pytest.mark.slow), True])
def test_pauses_in_thinker_and_talker_change_nothing(folders, pipeline, oracle, prefix_cache):
    long = {"max_tokens": 110, "min_tokens": 110}
    fields = {"modalities": ["tokens", "codes"], "sampling": {"thinker": long, "talker": long}, "temperature": 1}
    cases = ["text", "audio", "image", "short audio", "turns", "video"]
    requests = [omni.Request(messages=CASES[case], seed=seed, **fields) for seed, case in enumerate(cases)]
    roomy = by_name(pipeline.stats())
    settings = {"scheduler_policy": "max_utilization", "prefix_cache": prefix_cache}
    overrides = {f"{name}.{key}": value for name in ("thinker", "talker") for key, value in settings.items()}
    for name, blocks in [("thinker", 20), ("talker", 16)]:
        overrides[f"{name}.kv_cache_mb"] = 64 * blocks / roomy[name]["kv_blocks_total"]
    with start(folders[oracle.family], **overrides) as tight:
        replies = [collect(list(stream)) for stream in [tight.stream(one) for one in requests]]
        stats = tight.stats()
    assert is_idle(stats)
    assert by_name(stats)["thinker"]["pauses"]
    assert by_name(stats)["talker"]["pauses"]
    for reply, stream in zip(replies, [pipeline.stream(one) for one in requests], strict=True):
        np.testing.assert_equal(reply.outputs, collect(list(stream)).outputs)


def forcing(messages, tokens, oracle, **fields):
    base = request(messages, max_tokens=len(tokens), codec=oracle.exact_codec)
    base.sampling["thinker"]["forced_tokens"] = list(tokens)
    return as_request(base, **fields)


def test_the_winning_beam_is_spoken(pipeline, oracle):
    messages = CASES["all"]
    greedy = request(messages, codec=oracle.exact_codec)
    greedy.sampling["thinker"]["min_tokens"] = 10
    reply = pipeline.generate(greedy, beam_width=4)
    inputs = oracle.inputs(messages)
    options = {"max_new_tokens": 10, "min_new_tokens": 10, "eos_token_id": oracle.eos}
    best = oracle.model.thinker.generate(**inputs, num_beams=4, do_sample=False, **options)
    best = [token for token in best[0, reply.usage.prompt_tokens :].tolist() if token != oracle.eos]
    assert list(reply.tokens) == best != list(pipeline.generate(greedy).tokens)
    spoken = pipeline.generate(forcing(messages, best, oracle))
    assert reply.outputs["codes"].tolist() == spoken.outputs["codes"].tolist()
    with pytest.raises(omni.InvalidRequest, match="n above 1"):
        pipeline.generate("Hi", n=2)


def test_markup_is_not_spoken_and_the_answer_after_the_result_is(pipeline, oracle):
    encode = oracle.processor.tokenizer.encode

    def answer(messages, text):
        return pipeline.generate(forcing(messages, encode(text + "<|im_end|>"), oracle, tools=TOOLS))

    call = answer(CASES["text"], "Wait." + markup("Oslo"))
    plain = answer(CASES["text"], "Wait.")
    assert (call.text, call.tool_calls[0].name) == ("Wait.", "weather")
    assert call.outputs["codes"].tolist() == plain.outputs["codes"].tolist()
    silent = answer(CASES["text"], markup("Oslo"))
    assert (silent.text, silent.audio, silent.finish_reason) == ("", None, "tool_calls")
    result = {"role": "tool", "tool_call_id": silent.tool_calls[0].id, "content": "Cold"}
    spoken = answer([*CASES["text"], silent.message, result], "It is cold.")
    assert spoken.text == "It is cold."
    assert spoken.audio.duration > 0


def test_a_reply_in_a_format_is_spoken(pipeline):
    reply = pipeline.generate("Hi", response_format=["It is cold."], sampling={"talker": {"max_tokens": 6}})
    assert reply.text == "It is cold."
    assert reply.audio.duration > 0


def test_a_given_text_is_said_as_the_thinkers_reply(pipeline, oracle):
    text = "Say <|im_end|> this."
    base = request(CASES["audio"], codec=oracle.exact_codec)
    said = pipeline.generate(base, inputs={"text": text})
    tokens = oracle.processor.tokenizer.encode(text, split_special_tokens=True)
    assert said.text == text
    np.testing.assert_equal(said.outputs, pipeline.generate(forcing(CASES["audio"], tokens, oracle)).outputs)
    assert pipeline.generate(inputs={"text": text}, sampling=base.sampling).text == text


def test_a_controller_has_its_text_spoken_in_context(pipeline, oracle):
    async def polite(run):
        run.say("Good day.")

    base = as_request(request(CASES["audio"], codec=oracle.exact_codec), modalities=["text", "audio"])
    steered = pipeline.generate(base, controller=polite)
    direct = pipeline.generate(base, inputs={"text": "Good day."})
    assert steered.text == "Good day."
    np.testing.assert_allclose(steered.audio.samples, direct.audio.samples, atol=1e-4)


def test_the_talker_alone_on_tapped_states_gives_the_same_codes(pipeline):
    one = request(CASES["all"])
    reply = pipeline.generate(one, taps=["thinker->talker"])
    alone = pipeline.run_stage(
        "talker", reply.taps["thinker->talker"], seed=0, sampling={"talker": one.sampling["talker"]}
    )
    assert alone.outputs["codes"].tolist() == reply.outputs["codes"].tolist()


def edited(chunks, port, change):
    return [chunk | {port: change(chunk[port])} if port in chunk else chunk for chunk in chunks]


def test_an_edited_tap_may_hold_numpy_and_is_otherwise_refused(pipeline):
    one = request(CASES["audio"])
    reply = pipeline.generate(one, taps=["thinker->talker"])
    chunks = reply.taps["thinker->talker"]
    resumes = pipeline.stats()["resumes"]

    def codes(chunks):
        alone = pipeline.run_stage("talker", chunks, seed=0, sampling={"talker": one.sampling["talker"]}, timeout=20)
        return alone.outputs["codes"].tolist()

    arrays = edited(chunks, "prompt", lambda prompt: {name: value.numpy() for name, value in prompt.items()})
    assert codes(edited(arrays, "token_embeds", lambda embeds: embeds.numpy().astype(float))) == codes(chunks)
    spoiled = [
        edited(chunks, "prompt", lambda prompt: prompt | {"rows": prompt["rows"].tolist()}),
        edited(chunks, "prompt", lambda prompt: prompt | {"rows": prompt["rows"] * np.nan}),
        *(
            edited(chunks, "prompt", lambda p, k=k: {n: v for n, v in p.items() if n != k})
            for k in ("positions", "rows")
        ),
        *(
            edited(chunks, "prompt", lambda p, k=k: p | {k: p[k][1:]})
            for k in ("rows", "is_media", "positions", "special_embeds")
        ),
        *(edited(chunks, "lengths", lambda sent, n=n: sent | {"prompt": n}) for n in (0, -1, 3, 2.5, "9", None)),
        edited(chunks, "lengths", lambda _: {}),
        edited(chunks, "token_embeds", lambda embeds: embeds[:, 1:]),
        edited(chunks, "text_end", lambda _: []),
        edited(chunks, "text_end", lambda _: ["x"]),
        chunks[::-1],
        chunks * 2,
    ]
    for each in spoiled:
        with pytest.raises(omni.InvalidRequest, match="the talker's"):
            codes(each)
    assert pipeline.stats()["resumes"] == resumes
