"""The private names of Ray and Starlette that we rest on."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray import serve
from ray.serve._private import replica

from omni.runtime.ray import internals

ADVICE = "is gone from this version; mend omni/runtime/ray/internals.py, or keep to the version in constraints.txt"


@pytest.mark.parametrize("name", internals.NAMES)
def test_each_is_still_there(name):
    try:
        internals.get(name)
    except (ImportError, AttributeError):
        pytest.fail(f"{internals.NAMES[name]} {ADVICE}")


def test_so_are_those_that_cannot_be_looked_up():
    sources = {f"self.{name}": replica for name in internals.REPLICA_ATTRIBUTES}
    sources |= {internals.METRICS_PORT_OPTION: ray.init, internals.NO_WAIT_OPTION: serve.delete}
    sources[internals.PREFERRED_NODE_OPTION] = ray.util.placement_group
    for name, source in sources.items():
        assert re.search(rf"\b{name}\b", inspect.getsource(source)), f"{name} {ADVICE}"


def test_no_other_file_names_one():
    root = Path(__file__).parents[3]
    private = re.compile(r"\b(ray|serve|starlette)(\.\w+)*(\._[a-z]| import _)")
    files = [path for package in ("omni", "stages", "deployments") for path in (root / package).rglob("*.py")]
    assert [path.name for path in files if private.search(path.read_text())] == ["internals.py"]


@pytest.mark.slow
def test_after_a_close_rays_auto_init_is_its_own_and_nothing_calls_it_and_forks_are_safe():
    """`ray.init` is replaced by a recorder, so that a failure starts no cluster."""
    script = """
import subprocess, time, ray, omni
from ray import serve
from ray._private import auto_init_hook
from deployments.app import build
from tests.support import free_port
own, init, starts = auto_init_hook.auto_init_ray, ray.init, []
for _ in range(2):
    ray.init = init
    with omni.ray_cluster():
        ray.init = lambda *arguments, **options: starts.append(1)
        serve.start(http_options={"host": "127.0.0.1", "port": free_port()})
        handle = serve.run(build({"model": "tests.toys:graph"}))
        assert handle.generate.remote("2").result().text == "0 1 "
    time.sleep(12)
    assert auto_init_hook.auto_init_ray is own and not starts
assert not any(subprocess.call(["true"], preexec_fn=lambda: None) for _ in range(200))  # as Ray starts its processes
"""
    command = [sys.executable, "-c", script]
    ran = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=200)
    assert not ran.returncode, ran.stderr
    assert "fork()" not in ran.stderr, ran.stderr
