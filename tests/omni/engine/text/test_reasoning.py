import itertools
import json

import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from hypothesis import given
from hypothesis import strategies as st

import omni
from deployments.web import create_app
from omni.controllers import best_of, guard
from omni.engine.text.detokenizer import Release
from omni.engine.text.reasoning import Reasoning, ReasoningSplitter
from tests.deployments.servers import realtime, served
from tests.omni.engine import checkpoints
from tests.support import at_step, doom

SWITCH = "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>\n{% endif %}"
REPLY = "<think>\nHmm, a secret.</think>\n\nYes."


def split(pieces, inside=False, silent=()):
    splitter = ReasoningSplitter(inside, dict(silent))
    out = [made for at, text in enumerate(pieces) for made in splitter.push(Release([at], text, at))] + splitter.flush()
    return [each for each in out if isinstance(each, Release)], "".join(e.text for e in out if isinstance(e, Reasoning))


@given(
    st.lists(st.sampled_from(["a<b", "<thin", " ", "Yes.", "<think>\nno</think>", "<think>x</ <</think>"])), st.data()
)
def test_however_it_is_cut_the_block_comes_apart_and_no_token_of_it_is_let_through(parts, data):
    text = "".join(parts)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    pieces = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
    (releases, thought) = split(pieces)
    whole = split([text])
    assert thought == "".join(part[7:-8].lstrip() for part in parts if "</think>" in part)
    released = "".join(each.text for each in releases)
    assert released == "".join(each.text for each in whole[0])
    assert released.strip() == "".join(part for part in parts if "</think>" not in part).strip()
    assert all(each.text.strip() == pieces[each.tokens[0]].strip() for each in releases if each.tokens)


def test_a_block_that_the_prompt_opened_or_whose_marks_are_special_tokens_or_that_never_ends():
    assert split(["so", "", " Hi"], True, {1: "</think>"}) == ([Release([2], "Hi", 2)], "so")
    assert split(["<think>", "and so on </th"]) == ([], "and so on </th")


@omni.stage(inputs={"text": "text"}, outputs={"audio": "audio"}, per_chunk=True)
def talker(text, task):
    """A sample for each character."""
    task.warn("It is only a toy.")
    return omni.Audio(torch.tensor(list(text.encode())).float().numpy(), 8000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = checkpoints.build("qwen3", tmp_path_factory.mktemp("thinks"))
    (folder / "chat_template.jinja").write_text(checkpoints.TEMPLATE + SWITCH)
    return folder


@pytest.fixture(scope="module")
def pipeline(folder):
    with omni.Pipeline(
        omni.Graph([checkpoints.spec(folder), talker], outputs=["text", "audio"]), runtime="local"
    ) as made:
        yield made


def forcing(folder, text):
    return {
        "thinker": {"forced_tokens": transformers.AutoTokenizer.from_pretrained(folder).encode(text + "<|im_end|>")}
    }


@pytest.mark.parametrize("controller", [None, guard(phrases=["password"]), best_of(n=1)])
def test_thinking_is_never_spoken(pipeline, folder, controller):
    reply = pipeline.generate("Hi", sampling=forcing(folder, REPLY), controller=controller)
    assert (reply.reasoning, reply.text, bytes(map(int, reply.audio.samples))) == ("Hmm, a secret.", "Yes.", b"Yes.")
    assert reply.warnings == ("It is only a toy.",)


def test_plain_text_keeps_the_block_and_the_template_is_told_only_when_asked_or_speaking(pipeline, folder):
    def ask(text, **fields):
        reply = pipeline.generate("Hi", sampling=forcing(folder, text), **{"modalities": ["text"]} | fields)
        return reply.reasoning, reply.text, reply.usage.prompt_tokens

    _, text, plain = ask(REPLY)
    assert text == REPLY
    assert ask("So.</think>No", reasoning=True) == ("So.", "No", plain + len("<think>\n"))
    assert ask("No", reasoning=False) == ask("No", modalities=["text", "audio"]) == ("", "No", plain + 15)


def test_a_resumed_reply_repeats_none_of_it(pipeline):
    fields = {"reasoning": True, "temperature": 1, "seed": 1, "max_tokens": 30, "modalities": ["text"]}
    expected = pipeline.generate("Hi", **fields).reasoning
    doom(pipeline, "thinker", at_step(15))
    assert pipeline.generate("Hi", **fields).reasoning == expected != ""
    assert pipeline.stats()["resumes"] == 1


def test_over_http(pipeline, folder):
    messages = [{"role": "assistant", "content": "A", "reasoning_content": "B"}, {"role": "user", "content": "Hi"}]
    body = {"messages": messages, "sampling": forcing(folder, "So.</think>No"), "modalities": ["text", "audio"]}
    with TestClient(create_app(pipeline)) as http:
        whole = http.post(
            "/v1/chat/completions", json=body | {"chat_template_kwargs": {"enable_thinking": True}}
        ).json()
        lines = http.post("/v1/chat/completions", json=body | {"reasoning": True, "stream": True}).text.split("\n\n")
        assert http.post("/v1/chat/completions", json=body | {"chat_template_kwargs": {"x": 1}}).status_code == 400
    chunks = [json.loads(line[6:]) for line in lines[:-2]]
    message = whole["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("So.", "No")
    assert "".join(chunk["choices"][0]["delta"].get("reasoning_content", "") for chunk in chunks) == "So."
    assert whole["warnings"] == chunks[-1]["warnings"] == ["It is only a toy."]


def test_a_realtime_response_leaves_it_out(pipeline, folder):
    with served(pipeline) as url, realtime(url, sampling=forcing(folder, REPLY)) as call:
        done = call.respond()[-1]["response"]
    assert (done["status"], done["output"][0]["content"][0]["transcript"]) == ("completed", "Yes.")
    assert done["warnings"] == ["It is only a toy."]


def test_the_score_of_a_turns_end_is_transformers(pipeline, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = checkpoints.oracle(folder)(**tokenizer("<|im_start|>user\nIs it", return_tensors="pt")).logits[0, -1]
    reply = pipeline.generate("Is it", modalities=["text"], sampling={"thinker": {"score_turn_end": True}})
    assert reply.cumulative_logprob == pytest.approx(logits.log_softmax(0)[tokenizer.eos_token_id].item(), abs=1e-4)
