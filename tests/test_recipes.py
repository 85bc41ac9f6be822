"""The recipes of docs/change/pipelines.md as they stand there, on both runtimes and through `omni serve`."""

import ast
import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

import omni
from omni.controllers import budget, guard
from tests.deployments.cli.test_cli import BIN, started
from tests.deployments.servers import b64, client_of, served
from tests.omni.engine import checkpoints
from tests.stages.whisper.sounds import say, transformers_text
from tests.support import eventually, free_port, spoken
from tests.test_docs import ROOT, blocks

RECIPES = blocks("docs/change/pipelines.md", "python")
FILTER, VOICE, THINKER, RETRIEVAL, TRANSLATOR, LISTENER = RECIPES
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
RUNTIMES = ["local", pytest.param("ray", marks=pytest.mark.slow)]


@pytest.fixture
def start(request, tmp_path, monkeypatch):
    def start(recipe, runtime):
        if runtime == "ray":
            request.getfixturevalue("ray_cluster")
        name = f"recipe_{abs(hash((recipe, runtime)))}"
        (tmp_path / f"{name}.py").write_text(recipe)
        monkeypatch.chdir(tmp_path)
        importlib.invalidate_caches()
        return omni.Pipeline(f"{name}:graph", runtime=runtime)

    return start


@contextlib.contextmanager
def serving(model, *flags, **options):
    with started(BIN / "omni", "serve", model, *flags, "--port", port := free_port(), **options) as (process, _):
        line = next((line for line in process.stdout if line.startswith(("Serving", "error"))), "")
        assert line.startswith("Serving"), line
        assert eventually(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success)
        yield client_of(f"http://127.0.0.1:{port}"), process


def chat(client, model, content, **fields):
    messages = [{"role": "user", "content": content}]
    audio = {"voice": "john", "format": "pcm16"}
    return client.chat.completions.create(
        model=model, messages=messages, modalities=["text", "audio"], audio=audio, **fields
    )


def beeps(text):
    return np.concatenate([0.2 * np.sin(np.arange(4000) * len(word) / 40) for word in text.split()])


@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
def test_a_recipe_is_short_and_uses_public_names(recipe):
    used = {node.attr for node in ast.walk(ast.parse(recipe)) if getattr(getattr(node, "value", 0), "id", 0) == "omni"}
    assert len([line for line in recipe.splitlines() if line]) <= 20
    assert used <= set(omni.__all__)
    assert "from omni" not in recipe


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_text_filter(start, lite, runtime):
    plain = lite.generate(QUESTION, logprobs=True)
    with start(FILTER, runtime) as pipeline:
        reply = pipeline.generate(QUESTION, logprobs=True, seed=1)
        assert (reply.text, reply.tokens, reply.logprobs) == (ANSWER.upper(), plain.tokens, plain.logprobs)
        expected = lite.generate(inputs={"text": ANSWER.upper()}, seed=1).audio.samples
        np.testing.assert_allclose(reply.audio.samples, expected, atol=1e-4)
        guarded = pipeline.generate(QUESTION, controller=guard(phrases=["paris"], instead="secret."))
        assert guarded.text == "THE CAPITAL OF FRANCE IS secret."
        assert guarded.audio
        assert pipeline.generate("Tell a story.", controller=budget(limit=15)).usage.completion_tokens == 20


@pytest.mark.parametrize("runtime", ["local"])
def test_a_voice(start, runtime):
    with start(VOICE, runtime) as pipeline:
        reply = pipeline.generate(QUESTION)
        alone = pipeline.generate(inputs={"text": "a bc"})
    assert (reply.text, reply.audio.sample_rate) == (ANSWER, 16_000)
    np.testing.assert_allclose(reply.audio.samples, beeps(ANSWER), atol=1e-6)
    np.testing.assert_allclose(alone.audio.samples, beeps("a bc"), atol=1e-6)


@pytest.mark.parametrize("runtime", ["local"])
def test_a_thinker(start, question, runtime):
    with start(THINKER, runtime) as pipeline:
        reply = pipeline.generate(spoken(question), max_tokens=4, voice="john")
        assert (reply.text, reply.transcript, reply.usage) == ("What is the capital", QUESTION, omni.Usage(6, 4))
        assert reply.audio.duration > 0.5
        assert pipeline.generate("a b c", sampling={"thinker": {"max_tokens": 2}}, controller=budget).text == "a b"
        with pytest.raises(omni.InvalidRequest, match="parrot gives plain text, so it has no logprobs"):
            pipeline.generate("Hi", logprobs=True)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_retrieval_before_the_thinker(start, lite, runtime):
    asked = "What is the password?"
    clip = lite.generate(inputs={"text": asked}, voice="john", seed=1).audio
    expected = lite.generate(f"The wifi password is tulip. {asked}", max_tokens=20, modalities=["text"]).text
    with start(RETRIEVAL, runtime) as pipeline:
        assert pipeline.generate(asked, max_tokens=20).text == expected
        assert pipeline.generate(spoken(clip), max_tokens=20).text == expected


def test_a_speech_translator(start, lite):
    clip = say("Guten Morgen. Danke.", language="de")
    german = {"listener": {"language": "de", "exact": True}}  # an English voice's accent would pass for English
    with start(TRANSLATOR, "local") as pipeline:
        reply = pipeline.generate(spoken(omni.Audio(clip, 16_000)), seed=1, sampling=german)
    assert reply.text == transformers_text(clip, language="de", task="translate")
    assert reply.text != transformers_text(clip, language="de")
    np.testing.assert_allclose(reply.audio.samples, lite.generate(inputs={"text": reply.text}, seed=1).audio.samples)


def test_a_listener(start, question, tmp_path):
    question.save(path := tmp_path / "question.flac")
    with start(LISTENER, "local") as pipeline:
        for given in (question, path, path.read_bytes()):
            reply = pipeline.generate(spoken(given), modalities=["text"])
            assert reply.transcript == "What is the capital of france"
            assert "Paris" in reply.text
        alone = pipeline.run_stage("wav2vec2", [{"clips": [question]}])
        assert alone.transcript == reply.transcript
        with served(pipeline) as url:
            assert client_of(url).audio.transcriptions.create(model="whisper-1", file=path).text == reply.transcript


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "expected"), [(FILTER, ANSWER.upper()), (VOICE, ANSWER), (THINKER, QUESTION)], ids=range(3)
)
def test_omni_serve_runs_it(tmp_path, question, recipe, expected):
    (tmp_path / "mine.py").write_text(recipe)
    question.save(tmp_path / "question.wav")
    clip = {"data": b64((tmp_path / "question.wav").read_bytes()), "format": "wav"}
    with serving("mine:graph", cwd=tmp_path) as (client, _):
        reply = chat(client, "mine:graph", [{"type": "input_audio", "input_audio": clip}], max_tokens=20)
        speech = client.audio.speech.create(model="tts-1", voice="john", input="Hi there", response_format="pcm")
    assert reply.choices[0].message.audio.transcript == expected
    assert reply.usage.completion_tokens > 5
    assert len(reply.choices[0].message.audio.data) > 24_000 < 2 * len(speech.content)


@pytest.mark.slow
def test_a_family_in_a_package_of_its_own(tmp_path, monkeypatch, ray_cluster):
    site = tmp_path / "site"
    model = tmp_path / "model"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--target", site, ROOT / "examples/seed_oss"]
    subprocess.run(install, check=True)
    monkeypatch.setitem(checkpoints.VARIANTS, "seed_oss", ("seed_oss", {"head_dim": 32}))
    checkpoints.build("seed_oss", model)
    expected = checkpoints.reference(model, "Hi", 12)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr("omni.graph.families.user_folders", [str(site)])  # the shared cluster's path is older
    for runtime in ("local", "ray"):
        with omni.Pipeline(model, runtime=runtime, overrides={"thinker.max_batch": 2}) as pipeline:
            assert pipeline.generate("Hi", max_tokens=12, modalities=["tokens"]).outputs["tokens"] == expected
            text = pipeline.generate("Hi", max_tokens=12).text
    with serving(model, env=os.environ | {"PYTHONPATH": str(site)}) as (client, _):
        assert chat(client, "model", "Hi", max_tokens=12).choices[0].message.audio.transcript == text


@pytest.mark.slow
def test_a_stages_print_and_traceback_reach_the_terminal(tmp_path):
    (tmp_path / "mine.py").write_text(
        """
import omni

@omni.stage(inputs={"messages": "list"}, outputs={"text": "text"})
def chatty(messages):
    print("about to divide")
    return 1 / 0

graph = omni.Graph([chatty])
"""
    )
    script = "import omni\nwith omni.Pipeline('mine:graph') as pipe: pipe.generate('Hi')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == "[chatty] about to divide\n"
    assert "[chatty]     return 1 / 0" in done.stderr
    with serving("mine:graph", cwd=tmp_path) as (client, process):
        with pytest.raises(Exception, match="ZeroDivisionError"):
            client.chat.completions.create(model="mine:graph", messages=[{"role": "user", "content": "Hi"}])
        process.terminate()
        printed = process.stdout.read()
    assert "[chatty] about to divide" in printed
    assert "[chatty]     return 1 / 0" in printed


@pytest.mark.parametrize("module", [omni.engine, omni.models, omni.media])
def test_each_public_name_exists_and_is_documented(module):
    page = Path(ROOT, "docs/change/families.md").read_text()
    assert [name for name in module.__all__ if getattr(module, name) is None or f"`{name}`" not in page] == []
