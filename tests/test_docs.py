import re
import subprocess
import sys
from contextlib import chdir, nullcontext
from pathlib import Path

import pytest

import omni
from omni.config import Config, Limits, ServerConfig, StageConfig, load_config
from omni.types.request import Request
from tests.deployments.servers import served

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("model", "page"),
    [
        (Config, "operate/configuration"),
        (StageConfig, "operate/configuration"),
        (Limits, "operate/configuration"),
        (ServerConfig, "operate/serving"),
        (Request, "use/python"),
    ],
)
def test_every_field_is_documented(model, page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in model.model_fields if f"`{name}`" not in text and f"\n{name}:" not in text] == []


def test_the_sample_pipeline_file_loads(tmp_path):
    (tmp_path / "my.yaml").write_text(blocks("docs/operate/configuration.md", "yaml")[0])
    assert load_config(tmp_path / "my.yaml").limits.max_requests == 16


@pytest.mark.slow
def test_the_demo_runs(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], cwd=tmp_path, text=True)
    assert "Answer: The capital of France is Paris." in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "number", "output"),
    [
        ("README.md", 0, "Paris"),
        ("README.md", 1, "sky"),
        ("docs/use/python.md", 0, "Good morning"),
        ("docs/use/python.md", 1, "1 stop"),
        ("docs/use/transcribing.md", 0, " train"),
        ("docs/change/stages.md", 0, "{'total': 12.0}"),
        ("docs/change/stages.md", 1, "[-2.  1.]"),
        ("docs/operate/generation.md", 0, "StepStats(stage='thinker'"),
        ("docs/use/tools.md", 0, "capital='Paris'"),
        ("docs/use/tools.md", 1, '{"city": "Oslo"}'),
        ("docs/use/clients.md", 0, "Paris"),
        ("docs/use/speaking.md", 0, "Han script was not spoken"),
        ("docs/change/controllers.md", 0, "Paris"),
        ("docs/change/controllers.md", 1, "The capital of France is a secret."),
    ],
)
def test_examples_run(ray_cluster, lite, tmp_path, monkeypatch, capsys, page, number, output):
    """On the suite's warm pipeline, where one asks for lite."""
    start = omni.Pipeline
    monkeypatch.setattr(omni, "Pipeline", lambda model: nullcontext(lite) if model == "lite" else start(model))
    with served(lite) as url, chdir(tmp_path):
        exec(blocks(page, "python")[number].replace("http://127.0.0.1:8000", url), {"__name__": "__main__"})
    assert output in capsys.readouterr().out


@pytest.mark.slow
def test_the_ray_data_example_runs(ray_cluster, serve_url, capsys):
    from ray import serve

    from deployments.app import build

    serve.run(build({"model": "tests.toys:graph"}), name="omni")
    try:
        exec(blocks("docs/change/experiments.md", "python")[0].replace('"Hello!", "Who are you?"', '"2", "3"'), {})
    finally:
        serve.delete("omni")
    assert "{'prompt': '3', 'text': '0 1 2 '}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_triton_example_runs_against_echo(ray_cluster, serve_url):
    from ray import serve

    from deployments.app import build

    serve.run(build({"model": "echo"}), name="echo", route_prefix="/echo")
    try:
        code = blocks("docs/change/stages.md", "python")[2].replace(
            "127.0.0.1:8000", serve_url.removeprefix("http://") + "/echo"
        )
        assert "[b'Hello']" in subprocess.check_output([sys.executable, "-c", code], text=True)
    finally:
        serve.delete("echo")
