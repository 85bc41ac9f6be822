"""One Ray cluster and one copy of each real model serve the whole run."""

import contextlib
import os
import sys

from omni.models.threads import wait_passively

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the oracles import onnxruntime themselves
os.environ["MPLBACKEND"] = "agg"
os.environ.pop("RAY_ADDRESS", None)  # tests never join somebody's cluster
wait_passively()

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

pytest.register_assert_rewrite("tests.deployments.servers")

import omni  # noqa: E402
from omni.models import threads  # noqa: E402
from omni.runtime.ray import cluster  # noqa: E402
from tests.gpu import logical  # noqa: E402
from tests.support import free_port  # noqa: E402

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


_TINY = ("tests/gpu", "tests/stages/qwen", "tests/stages/moshi", "tests/omni/engine", "tests/omni/test_controllers")
_NO_CLUSTER = (
    "tests/released",
    "tests/omni/media",
    "tests/omni/runtime/test_internals",
    "tests/omni/runtime/test_queueing",
    "tests/omni/test_hub",
    "tests/deployments/cli/test_cli",
    "tests/stages/endpoint",
    "tests/stages/smolvlm",
    "tests/deployments/cli/test_spreadsheets",
    "tests/stages/piper/test_vocoder",
    "tests/stages/text",
    "tests/stages/whisper/test_model",
    "tests/test_notebooks",
    "tests/test_docs.py::test_the_demo",
)

# What `make test` has no time for, beside the tests that are marked so, by a part of their ids.
_SLOW = (
    "qwen2_5_omni",
    "test_app.py::",
    "test_cli.py::test_a_signal",
    "test_conversation.py::",
    "test_distributed.py::",
    "test_families.py::",
    "test_faults.py::",
    "test_kserve.py::",
    "test_recipes.py::test_a_listener",
    "test_recipes.py::test_a_speech_translator",
    "test_recipes.py::test_a_text_filter",
    "test_recipes.py::test_a_thinker",
    "test_recipes.py::test_a_voice",
    "test_recipes.py::test_retrieval",
    "test_single_models.py::",
    "test_webrtc.py::",
)

# Slow tests of a minute or more each, by a part of their ids. With them, two slow cores would not finish CI in an hour.
_LENGTHY = (
    "test_cli.py::test_another_process",
    "test_cli.py::test_run_is_quiet",
    "no_process_and_no_noise[serve",
    "test_compiler.py::test_the_kernels_are_right_on_other_processors",
    "test_compiler.py::test_with_no_usable_cache",
    "test_compiler.py::test_of_processes_that_start_together",
    "test_fleet.py::test_a_node_is_removed",
    "test_fleet.py::test_pipelines_scale",
    "test_fleet.py::test_metrics",
    "test_kserve.py::test_grpc",
    "test_redeploy.py::test_with_room_for_both",
    "test_redeploy.py::test_a_model_that_fits",
    "test_redeploy.py::test_a_frozen_replica",
    "test_gpu.py::",
    "shared_memory[89]",
    "shared_memory[90]",
    "taps_beams_and_adapters[qwen2_5",
    "dies_or_hangs[qwen3",
    "test_routes.py::test_two_hundred_turns",
    "test_docs.py::test_the_demo",
    "test_notebooks.py::test_starting_twice",
    "test_recipes.py::test_omni_serve",
    "test_recipes.py::test_a_family",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker gets all that needs the shared cluster or the real models, and the other much of the rest."""
    for item in items:
        on_ray = "ray" in getattr(getattr(item, "callspec", None), "params", {}).values()
        shares = {"lite", "ray_cluster"} & set(item.fixturenames)
        tiny = item.nodeid.startswith(_TINY + _NO_CLUSTER) and not shares
        item.add_marker(pytest.mark.xdist_group("tiny" if tiny and not on_ray else "cluster"))
        is_long = any(part in item.nodeid for part in _SLOW) and not item.get_closest_marker("gpu")
        if (tiny and on_ray) or is_long:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and any(part in item.nodeid for part in _LENGTHY):
            item.add_marker(pytest.mark.lengthy)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """On tiny tensors a second thread only spins, on the core that the other worker needs."""
    threads.MAX_DEFAULT_THREADS = 1 if item.nodeid.startswith(_TINY) else 2
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads.MAX_DEFAULT_THREADS)


@pytest.fixture(scope="session")
def ray_cluster():
    """Started as the product starts its own. The GPUs are logical ones."""
    with contextlib.ExitStack() as stack:
        with cluster._environment(logical.ENVIRONMENT):
            stack.enter_context(cluster.connection(num_gpus=4, resources={"microphone": 1}))
        yield


@pytest.fixture(scope="session")
def serve_url(ray_cluster):
    from ray import serve

    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    return f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module", params=["local", "ray"])
def runtime(request):
    if request.param == "ray":
        request.getfixturevalue("ray_cluster")
    return request.param


@pytest.fixture(scope="session")
def lite():
    with omni.Pipeline("lite", runtime="local") as pipeline:
        yield pipeline


@pytest.fixture(scope="session")
def question(lite):
    return lite.generate(inputs={"text": "What is the capital of France?"}, voice="john", seed=1).audio
