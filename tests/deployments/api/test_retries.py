"""The stock client with its defaults, which sends a request again after a 5xx unless it is told not to."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import omni
from tests import toys
from tests.deployments.servers import served
from tests.support import doom, eventually


@pytest.fixture
def server():
    """The pipeline, its URL, a function that asks it, and the responses that this has had."""
    with omni.Pipeline(toys.graph, runtime="local") as pipeline, served(pipeline) as url:
        responses = []
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        client._client.event_hooks["response"].append(lambda response: responses.append(response.status_code))

        def ask(prompt, name="mine", **fields):
            options = {
                "extra_headers": {"X-Request-ID": name},
                "extra_body": {"modalities": ["text", "audio"]} | fields,
            }
            messages = [{"role": "user", "content": prompt}]
            audio = {"voice": "alloy", "format": "wav"}
            reply = client.chat.completions.create(model="graph", messages=messages, audio=audio, **options)
            return reply.choices[0].message.audio.transcript

        yield pipeline, url, ask, responses


def test_a_request_that_kills_its_stage_gets_one_500_and_the_others_go_on(server):
    pipeline, _, ask, responses = server
    doom(pipeline, "talker", lambda batch: batch[0].id == "bad", times=99)
    with ThreadPoolExecutor(3) as threads:
        mates = [threads.submit(ask, "30 0.01", f"mate{number}") for number in range(3)]
        with pytest.raises(openai.InternalServerError, match="died during request bad"):
            ask("3", "bad")
        assert [mate.result() for mate in mates] == [toys.text(30)] * 3
    assert sorted(responses) == [200, 200, 200, 500]
    assert not pipeline.lost


@pytest.mark.parametrize(("prompt", "fields", "status"), [(toys.ENDLESS, {"timeout": 0.2}, 504), ("9 0 3", {}, 500)])
def test_what_timed_out_or_failed_is_not_run_again(server, prompt, fields, status):
    *_, ask, responses = server
    with pytest.raises(openai.InternalServerError):
        ask(prompt, **fields)
    assert responses == [status]


def test_nor_is_what_was_cancelled(server):
    _, url, ask, responses = server
    with ThreadPoolExecutor(1) as threads:
        reply = threads.submit(ask, "200 0.02")
        eventually(lambda: httpx.delete(f"{url}/requests/mine", trust_env=False).is_success)
        with pytest.raises(openai.InternalServerError, match="cancelled"):
            reply.result()
    assert responses == [503]


def test_a_pipeline_that_closes_invites_a_retry(server):
    pipeline, _, ask, responses = server
    pipeline.close()
    with pytest.raises(openai.InternalServerError, match="closed"):
        ask("1")
    assert responses == [503] * 3
