"""What a GPU runs, as far as a CPU can show it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import omni
from omni.config import StageConfig
from omni.engine import memory
from omni.engine.kernels.choice import choose_kernels
from omni.engine.model.cache import BlockTables
from omni.engine.scheduling.plan import BLOCK_SIZE, Paging
from omni.engine.transfer import Transfer
from omni.models import gpu
from tests import toys

CPU = torch.device("cpu")
ROOT = Path(__file__).parents[4]


@given(st.lists(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4), min_size=1, max_size=3), min_size=1))
def test_block_tables_on_the_device_follow_the_steps_and_a_repeated_step_uploads_nothing(steps):
    tables = BlockTables(3, 4, CPU)
    for step in steps:
        paging = Paging.of([(range(BLOCK_SIZE * len(table) - 2, BLOCK_SIZE * len(table)), table) for table in step])
        with Transfer(CPU) as transfer:
            slots = tables.place(paging, transfer)
        assert [tables.data[slot, : len(table)].tolist() for slot, table in zip(slots[::2], step, strict=True)] == step
        tables.place(paging, None)


def test_the_cache_takes_what_the_weights_and_the_largest_trial_leave(monkeypatch):
    now = SimpleNamespace(peak=0, free=70e9)
    figures = {"memory_allocated": lambda _: 10e9, "max_memory_allocated": lambda _: 10e9 + now.peak}
    figures |= {"memory_reserved": lambda _: 10e9}
    figures |= {"mem_get_info": lambda _: (now.free, 80e9), "reset_peak_memory_stats": lambda _: None}
    for name, function in figures.items():
        monkeypatch.setattr(torch.cuda, name, function)

    def gigabytes(peak):
        context = omni.StageContext("thinker", StageConfig(), 1, 0.5)
        return memory.cache_mb(context, CPU, [lambda: setattr(now, "peak", peak)]) * 2**20 / 1e9

    assert gigabytes(3e9) == pytest.approx(40 - 0.6 - 10 - 3.3 - 0.25)
    with pytest.raises(omni.ConfigError, match=r"no room for a KV cache.*limits\.max_pixels"):
        gigabytes(30e9)
    now.free = 5e9  # somebody else holds the rest
    assert gigabytes(3e9) == pytest.approx(5 - 3.3 - 0.25)


def test_an_old_driver_is_named(monkeypatch):
    def refuse(index):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(gpu, "_has_driver", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", refuse)
    with pytest.raises(omni.ConfigError, match=r"driver may be too old.*found version 12040"):
        omni.Pipeline(toys.graph, runtime="local")


def test_triton_on_a_cpu_needs_the_interpreter():
    with pytest.raises(omni.ConfigError, match="Triton"):
        choose_kernels(omni.StageContext("thinker", StageConfig(kernels="triton"), 1, 0))


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("interpreted.py"),
    ]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True, timeout=2380)


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_gpu_benchmark_runs_on_a_cpu_with_no_ray(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--size", "tiny", "--json", tmp_path / "out"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    names = [result["name"] for result in json.loads((tmp_path / "out").read_text())["results"]]
    assert sum("equals transformers" in name for name in names) == 2
    assert "local: thinker's step of 32 against torch's" in names
