"""The `omni` command in processes of its own."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from omni.media.decode import decode_audio
from omni.runtime.ray.cluster import private_environment
from tests import toys
from tests.support import eventually, free_port, is_running, spoken

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[3]
TOY = "tests.toys:graph"
NEWEST_PYTHON = "python3.14"  # that all of our dependencies have wheels for


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)


@contextlib.contextmanager
def started(*command, env=os.environ, **options):
    """Yields the process, and a function that lists what it has started and is still running."""
    mark = uuid.uuid4().hex
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        list(map(str, command)),
        env={**env, "OMNI_TEST_MARK": mark},
        start_new_session=True,
        **pipes,
        **options,
    )
    seen = set()

    def family():
        for other in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(other.pid) == process.pid or other.environ().get("OMNI_TEST_MARK") == mark:
                    seen.update([other, *other.children(recursive=True)])
        return list(filter(is_running, seen))

    try:
        yield process, family
    finally:
        for left in family():
            with contextlib.suppress(psutil.Error):
                left.kill()
        process.wait()


def is_healthy(port):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).status_code == 200


@pytest.mark.slow
def test_run_is_quiet_and_not_broken_by_the_users_own_stages_and_deployments(tmp_path):
    (tmp_path / "stages.py").write_text("raise SystemExit('the wrong stages')")
    (tmp_path / "deployments").mkdir()
    (tmp_path / "deployments/__init__.py").write_text("raise SystemExit('the wrong deployments')")
    result = run(BIN / "omni", "run", "What is the capital of France?", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "The capital of France is Paris.\n"), result.stderr
    assert [line.split()[0] for line in result.stderr.splitlines()][-3:] == ["Starting", "ready", "Wrote"]
    assert decode_audio((tmp_path / "reply.wav").read_bytes(), 16_000, 9).std() > 0.01

    script = run(sys.executable, "-c", "import omni; omni.Pipeline()", cwd=tmp_path)
    assert f"{tmp_path}/stages.py hides ray-omni's own `stages` package" in script.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "nothing to ask"),
        (["run", "Hi", "--voice", "bob"], "unknown voice 'bob'"),
        (["run", "--audio", "absent.wav"], "'absent.wav' is not a file"),
        (["run", "Hi", "--image", "README.md"], "does not take image"),
        (["run", "Hi", "-o", "absent/reply.wav"], "cannot write"),
        (["run", "Hi", "--set", "thinker"], "STAGE.KEY=VALUE"),
        (["serve", TOY, "--port", "{port}"], "cannot listen"),
        (["run", "1", "--model", TOY, "--ray-address", "127.0.0.1:{free}"], "cannot join"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run(BIN / "omni", *(word.format(port=taken.getsockname()[1], free=free_port()) for word in arguments))
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("command", "number"),
    [
        pytest.param("serve", signal.SIGTERM, marks=pytest.mark.slow),
        ("run", signal.SIGINT),
        pytest.param("serve", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("run", signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param("starting", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("starting", signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_signal_leaves_no_process_and_no_noise(command, number):
    port = free_port()
    arguments = ["run", toys.ENDLESS, "--model", TOY] if command == "run" else ["serve", TOY, "--port", port]
    with started(BIN / "omni", *arguments) as (process, family):
        assert process.stdout.readline().startswith("Starting")
        if command == "serve":
            assert process.stdout.readline().startswith("Serving")
            assert is_healthy(port)
        elif command == "run":
            assert process.stdout.read(4) == "0 1 "
        eventually(lambda: len(family()) > 3, 60)
        # A terminal sends Ctrl-C to the whole group.
        os.killpg(process.pid, number) if number == signal.SIGINT else process.send_signal(number)
        assert process.wait(60) in (128 + number, number)  # the second while Ray starts
        eventually(lambda: not family(), 5)
        assert not process.stdout.read().strip("0123456789 \n")


@pytest.mark.slow
def test_another_process_connects_to_omni_serve():
    with started(BIN / "omni", "serve", TOY, "--port", free_port()) as (process, _):
        assert [process.stdout.readline().split()[0] for _ in range(2)] == ["Starting", "Serving"]
        # The suite's other clusters may be up. Then the error lists the addresses, and the server's is named.
        (head,) = [each for each in psutil.Process(process.pid).children() if each.name() == "gcs_server"]
        (port,) = {each.laddr.port for each in head.net_connections() if each.status == "LISTEN"}
        result = run(sys.executable, "-c", "import omni; print(omni.connect().generate('3').text)")
        if f"127.0.0.1:{port}" in result.stderr and "several Ray clusters" in result.stderr:
            result = run(
                sys.executable,
                "-c",
                f"import omni; print(omni.connect(ray_address='127.0.0.1:{port}').generate('3').text)",
            )
        assert result.stdout == "0 1 2 \n", result.stderr


@pytest.mark.slow
def test_omni_serve_listens_on_loopback_alone_and_outlives_its_proxy():
    url = f"http://127.0.0.1:{(port := free_port())}"
    with started(BIN / "omni", "serve", TOY, "--port", port) as (process, family):
        assert [process.stdout.readline().split()[0] for _ in range(2)] == ["Starting", "Serving"]
        sockets = [each for member in family() for each in member.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}

        def requests():
            return httpx.get(f"{url}/stats", trust_env=False).json()["requests"]

        body = {"messages": [{"role": "user", "content": toys.ENDLESS}]}
        with ThreadPoolExecutor(1) as pool:
            pool.submit(httpx.post, f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60)
            eventually(lambda: requests() == 1)
            (proxy,) = [member for member in family() if "ProxyActor" in " ".join(member.cmdline())]
            assert proxy.environ()["RAY_SERVE_GRPC_MAX_MESSAGE_SIZE"] == str(129 * 2**20)
            proxy.kill()
        assert "proxy was lost" in next(line for line in process.stdout if not line.startswith("usage "))
        eventually(lambda: is_healthy(port), 60)
        eventually(lambda: requests() == 0)


@pytest.fixture
def short_folder():
    """For a head's sockets, whose paths have a length limit, and the note of its address that it leaves behind."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield folder


@pytest.mark.slow
def test_serve_deploy_on_a_head_node_with_its_dashboard(tmp_path, short_folder):
    ray_port = free_port()
    dashboard = free_port()
    port = free_port()
    environment = os.environ | private_environment(tmp_path)
    environment |= {"RAY_DASHBOARD_ADDRESS": f"http://127.0.0.1:{dashboard}"}
    environment["RAY_TMPDIR"] = short_folder
    config = tmp_path / "lite.yaml"
    config.write_text((ROOT / "deployments/configs/lite.yaml").read_text().replace("port: 8000", f"port: {port}"))
    head = [BIN / "ray", "start", "--head", "--block", f"--port={ray_port}", f"--dashboard-port={dashboard}"]
    with started(*head, env=environment, cwd=tmp_path) as (_, family):
        eventually(lambda: run(BIN / "serve", "deploy", config, env=environment).returncode == 0, 90)
        eventually(lambda: is_healthy(port), 180)
        body = {"model": "lite", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        reply = httpx.post(
            f"http://127.0.0.1:{port}/v1/chat/completions", json=body | {"modalities": ["audio"]}, timeout=60
        )
        assert "Paris" in reply.json()["choices"][0]["message"]["audio"]["transcript"]

        result = run(
            BIN / "omni",
            "run",
            "3",
            "--model",
            TOY,
            "--ray-address",
            f"127.0.0.1:{ray_port}",
            "-o",
            tmp_path / "r.wav",
        )
        assert result.stdout == "0 1 2 \n", result.stderr
        assert is_healthy(port)
        assert family()  # a cluster that the user started is left as it was


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_clean_install_on_the_newest_python_answers_a_spoken_question_aloud(question, lite, tmp_path):
    """As the README has it: no constraints, so the newest of everything, and run outside the checkout."""
    python = shutil.which(NEWEST_PYTHON, path=f"{ROOT}/.venv/{NEWEST_PYTHON}/bin{os.pathsep}{os.environ['PATH']}")
    if not python and not os.environ.get("CI"):
        pytest.skip(f"it needs {NEWEST_PYTHON} on the PATH, or micromamba for `make test-slow` to fetch that")
    question.save(tmp_path / "question.wav")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:  # of several gigabytes
        subprocess.run([python, "-m", "venv", folder], check=True)
        install = run(f"{folder}/bin/pip", "install", "--no-compile", ".[lite]", cwd=ROOT, env=environment)
        assert install.returncode == 0, install.stderr
        result = run(f"{folder}/bin/omni", "run", "--audio", "question.wav", cwd=tmp_path, env=environment)
        assert "Paris" in result.stdout, result.stderr
        imports = "import deployments.app, deployments.cli.batch"
        subprocess.run([f"{folder}/bin/python", "-c", imports], cwd=tmp_path, env=environment, check=True)
    heard = lite.generate(**spoken(tmp_path / "reply.wav"), modalities=["transcript"]).transcript
    assert "Paris" in heard
