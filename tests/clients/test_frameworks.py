"""LiveKit and Pipecat against `omni serve`, and Open WebUI's requests.

The two frameworks' pins conflict with ours, so each runs a script in an environment that `make test-slow` builds.
"""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from deployments.voice import pcm_file

pytestmark = pytest.mark.slow
QUESTION = "What is the capital of France?"


@pytest.fixture
def http(base_url):
    with httpx.Client(base_url=base_url, timeout=120, trust_env=False) as made:
        yield made


def words(http, file):
    return http.post("/audio/transcriptions", files={"file": file}, data={"model": "whisper-1"}).json()["text"]


@pytest.mark.parametrize("name", ["livekit", "pipecat"])
def test_a_framework_with_its_default_settings(base_url, http, speech, name, tmp_path):
    (tmp_path / "speech.pcm").write_bytes(speech)
    command = [Path(sys.prefix, name, "bin/python"), Path(__file__).with_name(f"{name}_calls.py"), base_url]
    # None of the user's keys or endpoints, and a dead proxy for any address but ours.
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "OPENAI_API_KEY": "unused", "OTEL_SDK_DISABLED": "true"}
    env |= {"https_proxy": "http://127.0.0.1:9", "no_proxy": "127.0.0.1"}
    run = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr[-4000:]
    made = json.loads(run.stdout)
    assert made["errors"] == []
    assert made["clip"] == made["stream"] == QUESTION
    assert "Paris" in made["llm"]
    assert "Paris" in made["realtime_text"]
    assert made["call"] == ["weather", {"city": "Oslo"}]
    assert "Good morning" in words(http, pcm_file(base64.b64decode(made["tts"]), "wav"))
    assert "Paris" in words(http, pcm_file(base64.b64decode(made["realtime_audio"]), "wav"))
    if name == "pipecat":
        assert "Paris" in made["live_text"]
        assert "Paris" in words(http, pcm_file(base64.b64decode(made["live_audio"]), "wav"))


def test_open_webuis_requests(http):
    (model,) = [each["id"] for each in http.get("/models").json()["data"]]
    assert http.get("/audio/models").json() == {"models": [{"id": model}]}
    query = {"type": "object", "properties": {"query": {"type": "string"}, "count": {"type": "integer", "default": 5}}}
    tools = [
        {"type": "function", "function": {"name": name, "description": about, "parameters": parameters}}
        for name, about, parameters in [
            (
                "get_current_timestamp",
                "Get the current Unix timestamp in seconds.",
                {"type": "object", "properties": {}},
            ),
            ("search_notes", "Search the user's notes.", query | {"required": ["query"]}),
        ]
    ]
    body = {"model": model, "messages": [{"role": "user", "content": QUESTION}], "stream": True, "tools": tools}
    *lines, end = http.post("/chat/completions", json=body).text.removesuffix("\n\n").split("\n\n")
    deltas = [json.loads(line.removeprefix("data: "))["choices"][0]["delta"] for line in lines]
    assert "Paris" in "".join(delta.get("content", "") for delta in deltas)
    assert end == "data: [DONE]"
    mp3 = http.post("/audio/speech", json={"input": QUESTION, "model": "tts-1", "voice": "alloy"})
    assert mp3.headers["content-type"] == "audio/mpeg"
    assert words(http, mp3.content) == QUESTION
