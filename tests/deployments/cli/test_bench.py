import json

import pytest
from typer.testing import CliRunner

import omni
from deployments.bench.report import gaps
from deployments.cli import app
from tests import toys
from tests.deployments.servers import served
from tests.support import free_port


def bench(url, *flags):
    return CliRunner().invoke(app, ["bench", "--url", url, *map(str, flags)], catch_exceptions=False)


def test_a_player_waits_for_its_buffer_and_counts_its_silences():
    assert gaps([(1, 0.5), (1.7, 0.5)]) == []
    assert gaps([(1, 0.5), (2, 0.5), (2.1, 1), (4, 1)]) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(("prefix", "pace"), [("", ["--concurrency", 3]), ("/vllm-omni/v1", ["--rate", 20])])
def test_both_dialects_are_measured_and_failures_are_counted(tmp_path, prefix, pace):
    prompts = ["--prompt", "24000 12000", "--prompt", "240 -1500 240", "--prompt", "no speech"]
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    with (
        omni.Pipeline(toys.with_vision, runtime="local", overrides={"thinker.replicas": 6}) as pipeline,
        served(pipeline) as url,
    ):
        result = bench(url + prefix, "--requests", 3, *prompts, *pace, *files)
    summary = json.loads((tmp_path / "out.json").read_text())
    assert result.exit_code == 3
    assert "1 failed" in result.output
    assert summary["errors"] == {"the reply has no audio": 1}
    assert [row.get("audio_seconds") for row in summary["each"]] == [1.5, 0.02, None]
    assert summary["each"][1]["gaps"] == 1
    assert summary["audio_per_second"] == pytest.approx(1.52 / summary["seconds"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_server_that_is_not_there():
    with pytest.raises(omni.ConfigError, match="check --url"):
        bench(f"http://127.0.0.1:{free_port()}")
