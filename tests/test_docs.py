import re
import subprocess
import sys
from contextlib import chdir, nullcontext
from pathlib import Path

import pytest

import omni
from deployments.cli.commands import app
from omni.config import Config, Limits, Placement, ServerConfig, load_config
from omni.graph.families import installed
from omni.types.request import Request
from tests.deployments.servers import served

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def prose(page):
    """A page without its code blocks, in which a comment would pass for a heading."""
    return re.sub(r"^```.*?^```", "", (ROOT / page).read_text(), flags=re.DOTALL | re.MULTILINE)


def table_keys(page, heading):
    """The names in the first column of the tables between `heading` and the next one."""
    section = prose(page).split(f"{heading}\n", 1)[1].split("\n#", 1)[0]
    first_cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    return {name for cell in first_cells for name in re.findall(r"`(.*?)`", cell)}


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def declared_settings(kind=omni.Settings):
    """The fields of every Settings class that the project has, and not those of other tests' stages."""
    is_ours = kind.__module__.startswith(("omni.", "stages."))
    fields = set(kind.model_fields) if is_ours else set()
    return fields.union(*map(declared_settings, kind.__subclasses__()))


@pytest.mark.parametrize(
    ("model", "page", "heading"),
    [
        (Config, "docs/operate/configuration.md", "# Configuration"),
        (Limits, "docs/operate/configuration.md", "## Limits"),
        (ServerConfig, "docs/operate/serving.md", "## Guards"),
        (Request, "docs/use/python.md", "## Requests"),
    ],
)
def test_a_table_has_exactly_the_fields_of_its_class(model, page, heading):
    assert table_keys(page, heading) == set(model.model_fields)


def test_the_table_of_stage_settings_has_exactly_those_that_stages_declare():
    for family in installed().values():
        family.load()
    assert table_keys("docs/operate/configuration.md", "## Stages") == declared_settings() | set(Placement.model_fields)


def test_every_command_is_listed():
    commands = {f"omni {command.callback.__name__}" for command in app.registered_commands}
    assert table_keys("docs/use/commands.md", "# Commands") == commands


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = prose("README.md")
    assert [page for page in PAGES if f"]({page})" not in readme] == ["README.md"]


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`((?:omni|stages|deployments)/[\w/.]+)`", prose("docs/change/architecture.md"))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_example_of_settings_and_state_runs(capsys):
    exec(blocks("docs/change/stages.md", "python")[2], {"__name__": "__main__"})
    assert capsys.readouterr().out == "ho!ho!ho!\n"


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
        ("docs/use/python.md", 2, "1 stop"),
        ("docs/use/transcribing.md", 0, " train"),
        ("docs/change/stages.md", 0, "{'total': 12.0}"),
        ("docs/change/stages.md", 1, "[-2.  1.]"),
        ("docs/operate/monitoring.md", 0, "StepStats(stage='thinker'"),
        ("docs/use/generation.md", 0, "capital='Paris'"),
        ("docs/use/generation.md", 1, '{"city": "Oslo"}'),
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
        exec(blocks("docs/operate/batches.md", "python")[0].replace('"Hello!", "Who are you?"', '"2", "3"'), {})
    finally:
        serve.delete("omni")
    assert "{'prompt': '3', 'text': '0 1 2 '}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_triton_example_runs_against_echo(ray_cluster, serve_url):
    from ray import serve

    from deployments.app import build

    serve.run(build({"model": "echo"}), name="echo", route_prefix="/echo")
    try:
        code = blocks("docs/operate/kserve.md", "python")[0].replace(
            "127.0.0.1:8000", serve_url.removeprefix("http://") + "/echo"
        )
        assert "[b'Hello']" in subprocess.check_output([sys.executable, "-c", code], text=True)
    finally:
        serve.delete("echo")
