import json
from pathlib import Path

import pytest
import yaml

import deployments
import omni
from omni.config import load_config, parse_override
from omni.models import hub
from omni.models.loading import build_graph
from omni.runtime.front.admission import admit
from omni.types.request import as_request

VERSION_1 = """\
version: 1
model: lite
system_prompt: Sé breve.
voice: john
voices: {alloy: ljspeech}
limits:
stages:
  thinker:
    max_batch: 4
    sampling: {temperature: 0.5, top_k: 3}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipeline_file_with_flags_on_top(tmp_path, encoding):
    (tmp_path / "my.yaml").write_text(VERSION_1, encoding, newline="\r\n")
    flags = [
        "thinker.sampling.top_k=7",
        "codec.num_gpus=0.5",
        "talker.resources={disk: 1}",
        "thinker.revision=007",
    ]
    config = load_config(tmp_path / "my.yaml", dict(map(parse_override, flags)))
    assert (config.stage("thinker").max_batch, config.stage("thinker").revision) == (4, "007")
    assert (config.stage("codec").num_gpus, config.stage("talker").resources) == (0.5, {"disk": 1})
    assert load_config("lite", config.model_dump(exclude_unset=True)) == config  # as Serve gets it

    config = load_config(tmp_path / "my.yaml", {"thinker.sampling.top_k": "7"})
    graph = build_graph(config)
    job, inputs = admit(as_request("Hi"), graph, config)
    assert (job.voice, job.sampling["thinker"]) == ("john", {"temperature": 0.5, "top_k": 7, "spoken": True})
    assert inputs[0]["messages"][0] == {"role": "system", "content": [{"type": "text", "text": "Sé breve."}]}
    request = as_request("Hi", seed=1, top_k=1, temperature=1, sampling={"thinker": {"top_k": 2}}, voice="Alloy")
    job, _ = admit(request, graph, config)
    assert (job.seed, job.voice, job.sampling["thinker"]) == (
        1,
        "ljspeech",
        {"temperature": 1, "top_k": 2, "spoken": True},
    )
    assert admit(as_request("Hi", voice="nova"), graph, config)[0].voice == "john"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2", "upgrade"),
        ("voice: a\nvoice: b", "'voice' is set twice"),
        ("stages: {thinker: {threads: x}}", "stages.thinker.threads: Input should be a valid integer"),
        ("stages:\n\tthinker: 1", "line 2"),
        ("- lite", "must hold a mapping"),
        ("applications: []", "serve deploy"),
        ("model: !!python/name:os.system", "not valid YAML"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(omni.ConfigError, match=message):
        load_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("lit", {}, "unknown model 'lit'"),
        ("./nowhere", {}, "does not exist"),
        ("tests.toys:nothing", {}, "cannot load"),
        ("tests.toys:RUN", {}, "must be an omni.Graph"),
        ("lite", {"singer.replicas": 2}, "no stage 'singer'"),
        ("lite", {"codec.max_batch": 2}, "codec has no setting max_batch"),
        ("lite", {"thinker.modle": "x"}, "thinker has no setting modle"),
        ("lite", {"thinker.max_batch": 0}, "stages.thinker.max_batch: .* greater than or equal to 1"),
        ("lite", {"talker.replicas": 0}, "greater than or equal to 1"),
        ("lite", {"talker.sampling.top_k": 2}, "talker.top_k is not supported"),
        ("lite", {"talker.sampling.seed": 2}, "belongs to a request"),
        ("lite", {"model": [1]}, "valid string"),
        ("os:getcwd", {}, "must be an omni.Graph"),
        ("lite", {"voice": "bob"}, "unknown voice 'bob'"),
        (
            "lite",
            {"thinker.model": "openai/whisper-base"},
            "'whisper', so it cannot be the thinker; those supported are: idefics3, llama, qwen2, qwen3",
        ),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(model, overrides, message):
    with pytest.raises(omni.ConfigError, match=message):
        build_graph(load_config(model, overrides))


def test_folders_are_relative_to_the_file_and_served_by_their_last_part(tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned/config.json").write_text(json.dumps({"model_type": "qwen3"}))
    (tmp_path / "my.yaml").write_text("stages: {thinker: {model: tuned}}")
    assert load_config(tmp_path / "my.yaml").stage("thinker").model == str(tmp_path / "tuned")
    config = load_config(f"{tmp_path}/tuned/")
    assert (config.served_name, list(build_graph(config).stages)[1]) == ("tuned", "thinker")


def test_without_a_network_the_error_names_the_model(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(omni.ConfigError, match=r"openai/whisper-base .* is not in the local cache"):
        hub.fetch_checkpoint("openai/whisper-base")


@pytest.mark.parametrize("path", sorted(Path(deployments.__file__).parent.glob("configs/*.yaml")), ids=lambda p: p.stem)
def test_the_serve_files_keep_to_loopback_and_use_the_gpus_they_name(path):
    served = yaml.safe_load(path.read_text())
    assert served["http_options"]["host"] == "127.0.0.1"
    config = load_config("lite", served["applications"][0]["args"])
    gpus = sum(stage.num_gpus or 0 for stage in config.stages.values())
    assert gpus == pytest.approx(int(path.stem[-4]) if path.stem.endswith("gpu") else 0)
