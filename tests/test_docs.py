import re
import subprocess
import sys
from pathlib import Path

import pytest

from omni.config import Config, Limits, ServerConfig, StageConfig, load_config
from omni.request import Request

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("model", "page"),
    [
        (Config, "configuration"),
        (StageConfig, "configuration"),
        (Limits, "configuration"),
        (ServerConfig, "serving"),
        (Request, "python"),
    ],
)
def test_every_field_is_documented(model, page):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in model.model_fields if f"`{name}`" not in text and f"\n{name}:" not in text] == []


def test_the_sample_pipeline_file_loads(tmp_path):
    (tmp_path / "my.yaml").write_text(blocks("docs/configuration.md", "yaml")[0])
    assert load_config(tmp_path / "my.yaml").limits.max_requests == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "output"),
    [
        (blocks("README.md", "python")[0], "Paris"),
        (blocks("docs/python.md", "python")[0], "Good morning"),
        (blocks("docs/python.md", "python")[1], "1 stop"),
        (blocks("docs/stages.md", "python")[0], "{'total': 12.0}"),
        (blocks("docs/stages.md", "python")[1], "[-2.  1.]"),
        (blocks("docs/generation.md", "python")[0], "StepStats(stage='thinker'"),
        (blocks("docs/controllers.md", "python")[0], "Paris"),
        (blocks("docs/controllers.md", "python")[1], "The capital of France is a secret."),
        ((ROOT / "examples/demo.py").read_text(), "Answer: The capital of France is Paris."),
    ],
    ids=["readme", "routes", "drive", "function", "class", "watch", "controller", "guard", "demo"],
)
def test_examples_run(tmp_path, code, output):
    assert output in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)


@pytest.mark.slow
def test_the_triton_example_runs_against_echo(ray_cluster, serve_url):
    from ray import serve

    from deployments.app import build

    serve.run(build({"model": "echo"}), name="echo", route_prefix="/echo")
    try:
        code = blocks("docs/stages.md", "python")[2].replace(
            "127.0.0.1:8000", serve_url.removeprefix("http://") + "/echo"
        )
        assert "[b'Hello']" in subprocess.check_output([sys.executable, "-c", code], text=True)
    finally:
        serve.delete("echo")
