"""A GPU that is absent, partly taken, or lost."""

import logging

import pytest
import torch

import omni
from omni.config import StageConfig
from omni.engine.kernels import checks
from omni.engine.kernels.choice import choose_kernels
from omni.engine.runner import ModelRunner
from omni.models import gpu
from omni.runtime import local
from tests.gpu import device, stand_in
from tests.omni.engine import checkpoints
from tests.support import by_name

ILLEGAL_ACCESS = torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
THINKER = omni.StageContext("thinker", StageConfig(dtype="float32"), 1, 1)


def raising(error):
    def function(*_, **__):
        raise error

    return function


def sized(**gigabytes):
    ports = {"inputs": {"x": "any"}, "outputs": {"x": "any"}}
    return omni.Graph([omni.stage(name=n, size=int(size * 1e9), **ports)(lambda x: x) for n, size in gigabytes.items()])


def gigabytes_given(graph, taken, overrides=None):
    with stand_in.installed(taken * 1e9), omni.Pipeline(graph, runtime="local", overrides=overrides) as pipeline:
        return [stage["gpu_share"] * stand_in.TOTAL / 1e9 for stage in pipeline.stats()["stages"]]


@pytest.mark.parametrize("taken", [0, 1.5, 30])
def test_the_stages_share_what_is_free_less_a_twentieth(taken):
    large, small = gigabytes_given(sized(large=40, small=1), taken)
    assert large + small == pytest.approx(0.95 * (80 - taken), abs=0.2)
    assert small >= 1.6


def test_a_stated_share_loses_nothing_to_those_who_hold_the_rest():
    assert gigabytes_given(sized(half=1), 39, {"half.num_gpus": 0.5}) == [pytest.approx(38)]


def test_a_start_that_others_leave_no_room_for_says_so():
    with pytest.raises(omni.ConfigError, match=r"needs over 40\.6 GB.*other processes hold 45\.0 GB"):
        gigabytes_given(sized(large=40), 45)


def test_a_cache_is_no_larger_than_a_full_batch_of_the_longest_sequences(tiny):
    with stand_in.installed(), checkpoints.thinker(tiny, dtype="float32", max_batch=10) as pipeline:
        assert by_name(pipeline.stats())["thinker"]["kv_blocks_total"] * 32 == 10 * 512


def test_a_stage_whose_cuda_context_is_lost_is_replaced_and_its_request_resumes(tiny, monkeypatch):
    def run(runner, plan, plain=ModelRunner.run):
        if runner is doomed and plan.paging.lengths[0] > 24:
            monkeypatch.setattr(torch.cuda, "synchronize", raising(ILLEGAL_ACCESS))
            raise ILLEGAL_ACCESS
        return plain(runner, plan)

    with stand_in.installed(), checkpoints.thinker(tiny, dtype="float32") as pipeline, monkeypatch.context() as patch:
        (host,) = pipeline._runtime._hosts.values()
        doomed = host._stage.runner
        monkeypatch = patch
        patch.setattr(ModelRunner, "run", run)
        reply = pipeline.generate("Hi", max_tokens=12)
        assert by_name(pipeline.stats())["thinker"]["restarts"] == 1
    assert list(reply.tokens) == checkpoints.reference(tiny, "Hi", 12)


def test_an_error_that_leaves_cuda_working_fails_one_request(tiny):
    with stand_in.installed(), checkpoints.thinker(tiny, dtype="float32") as pipeline:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(omni.StageError, match="out of memory"):
            patch.setattr(ModelRunner, "run", raising(torch.OutOfMemoryError("out of memory")))
            pipeline.generate("Hi")
        assert list(pipeline.generate("Hi", max_tokens=4).tokens) == checkpoints.reference(tiny, "Hi", 4)
        assert by_name(pipeline.stats())["thinker"]["restarts"] == 0


def test_a_kernel_that_takes_cuda_down_gets_no_fallback():
    with stand_in.installed(), device.Device(), pytest.MonkeyPatch.context() as patch:
        kernels = choose_kernels(THINKER)
        patch.setattr(checks, "error", raising(ILLEGAL_ACCESS))
        assert "illegal memory access" in checks.problem(kernels, "norm", None)
        patch.setattr(torch.cuda, "synchronize", raising(ILLEGAL_ACCESS))
        with pytest.raises(RuntimeError, match="CUDA cannot go on"):
            checks.problem(kernels, "norm", None)


def test_without_a_c_compiler_one_message_names_the_packages_and_torchs_kernels_answer(tiny, caplog):
    with stand_in.installed(), pytest.MonkeyPatch.context() as patch, caplog.at_level(logging.WARNING):
        patch.setattr(stand_in.kernels, "TritonKernels", stand_in.StandInKernels.__base__)
        patch.setattr(stand_in.StandInKernels.__base__, "launch", raising(RuntimeError("Failed to find C compiler.")))
        with checkpoints.thinker(tiny, dtype="float32", prefill_chunk=32) as pipeline:
            assert list(pipeline.generate("Hi", max_tokens=12).tokens) == checkpoints.reference(tiny, "Hi", 12)
            assert by_name(pipeline.stats())["thinker"]["cuda_graphs"]
        with pytest.raises(omni.ConfigError, match="install gcc, libc6-dev and python3-dev, or leave out"):
            checkpoints.thinker(tiny, kernels="triton")
    (message,) = caplog.messages
    assert "install gcc, libc6-dev and python3-dev" in message


@pytest.mark.parametrize(("driver", "why"), [(True, "built without CUDA"), (False, "no driver")])
def test_a_stage_that_was_given_a_gpu_which_torch_cannot_use_does_not_start(monkeypatch, driver, why):
    monkeypatch.setattr(gpu, "_has_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(local, "gpu_memory", lambda: [stand_in.TOTAL])  # as Ray would count them
    with pytest.raises(omni.ConfigError, match=f"stage talker was given a GPU, but .*{why}.*num_gpus: 0"):
        omni.Pipeline(sized(talker=1), runtime="local")
