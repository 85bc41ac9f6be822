"""Getting the numba kernels: once, for any processor, or else torch's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from numba.core import event
from numba.core.codegen import get_host_cpu_features

import omni
from omni.engine.kernels.cpu import compiler
from tests.omni.engine import checkpoints

LOAD = """
from numba.core import event
from omni.engine.kernels.cpu import compiler
with event.install_recorder("numba:run_pass") as passes:
    assert not isinstance(compiler.load_compiled(), str)
print(bool(passes.buffer))
"""


def python(code, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | variables, **pipes)


@pytest.mark.slow
def test_of_processes_that_start_together_one_compiles_and_says_so_and_none_writes_to_the_package(tmp_path):
    package = Path(omni.__file__).parent
    together = [python(LOAD, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(3)]
    results = sorted(each.communicate() for each in together)
    assert [(out, "compiling the CPU kernels" in err) for out, err in results] == [
        *[("False\n", False)] * 2,
        ("True\n", True),
    ]
    assert not list(package.rglob("*.nb[ci]"))


@pytest.mark.slow
def test_with_no_usable_cache_they_are_compiled_all_the_same(tmp_path):
    (tmp_path / "ray-omni").touch()
    out, err = python(LOAD, NUMBA_CACHE_DIR=str(tmp_path)).communicate()
    assert out == "True\n"
    assert "set NUMBA_CACHE_DIR" in err


@pytest.mark.slow
def test_damaged_machine_code_is_compiled_again_and_only_once(tmp_path):
    compiler.load_compiled()
    folder = shutil.copytree(compiler.cache_folder(), tmp_path / "ray-omni" / compiler.cache_folder().name)
    with next(folder.glob("*/ops.tiles-*.nbc")).open("r+b") as file:
        file.seek(4096)
        file.write(bytes(4096))
    assert [python(LOAD, NUMBA_CACHE_DIR=str(tmp_path)).communicate()[0] for _ in range(2)] == ["True\n", "False\n"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features", "branches"),
    [
        ("haswell", "+avx,+avx2,+fma,+f16c", 8),
        ("skylake-avx512", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw", 16),
        ("generic", "", 4),
    ],
)
def test_the_kernels_are_right_on_other_processors(name, features, branches):
    if not set(filter(None, features.split(","))) <= set(get_host_cpu_features().split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    tests = Path(__file__).with_name("test_kernels.py")
    code = f"""
import pytest, sys
from omni.engine.kernels.cpu.intrinsics import LANES, _ARM
assert LANES == {branches} or _ARM
sys.exit(pytest.main([{str(tests)!r}, "-q", "-x", "-p", "no:cacheprovider"]))
"""
    process = python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    printed = process.communicate()
    assert process.returncode == 0, printed


@pytest.mark.slow
def test_without_numba_one_line_says_why_and_torch_gives_the_same_tokens(tiny):
    code = f"""
import json, pathlib, sys
sys.modules["numba"] = None
from tests.omni.engine import checkpoints
with checkpoints.thinker(pathlib.Path({str(tiny)!r}), replicas=2) as pipeline:
    tokens = pipeline.generate("Hi", max_tokens=9).outputs["tokens"]
    print(json.dumps([pipeline.stats()["stages"][0]["kernels"], tokens]))
"""
    out, err = python(code).communicate()
    assert json.loads(out) == ["torch", checkpoints.reference(tiny, "Hi", 9)]
    assert err.count("numba cannot load (ModuleNotFoundError") == 1


def test_no_request_waits_for_the_compiler(tiny):
    with checkpoints.thinker(tiny) as pipeline, event.install_recorder("numba:compile") as compiled:
        for stream in [pipeline.stream("x" * length, max_tokens=5, temperature=1) for length in (1, 90, 400)]:
            list(stream)
        assert pipeline.stats()["stages"][0]["kernels"] == "numba"
        assert not compiled.buffer


def test_16_bit_arithmetic_is_torchs_and_numba_refuses_it_by_name(tiny):
    with checkpoints.thinker(tiny, dtype="bfloat16") as pipeline:
        assert pipeline.stats()["stages"][0]["kernels"] == "torch"
    with pytest.raises(omni.ConfigError, match=r"compute in float32.*thinker\.kernels to auto"):
        checkpoints.thinker(tiny, dtype="bfloat16", kernels="numba")
