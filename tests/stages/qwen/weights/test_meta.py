"""Qwen3-Omni at full size on the meta device, which has shapes and no values: what a step asks of a GPU."""

import itertools
import re
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import omni
from omni.config import load_config
from omni.engine.scheduling.plan import Inputs, Paging
from stages.qwen.omni3.spec import FAMILY
from tests.stages.qwen import hollow

pytest.importorskip("triton")


class OnMeta(omni.StageContext):
    device = "meta"


class Calls(TorchDispatchMode):
    """Counts what would reach the device. Views and allocations do not. A copy to the host gives zeros."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        target = kwargs.get("device")
        name = function.__name__
        if devices == {"meta"} and target == torch.device("cpu"):
            self.counts["out"] += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if (
            name.startswith(("copy_", "to.", "_to_copy"))
            and "cpu" in devices
            and (len(devices) > 1 or str(target) == "meta")
        ):
            self.counts["in"] += 1
        else:
            assert len(devices) <= 1, function
            self.counts["calls"] += "meta" in devices and not function.is_view and "empty" not in name
        return function(*args, **kwargs)


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    settings = {"thinker.kv_cache_mb": 8000, "talker.kv_cache_mb": 4000}
    config = load_config(hollow.full_size(tmp_path_factory.mktemp("full")), settings)
    graph = FAMILY.graph(config, hollow.Hollow)
    return {name: (spec.load(OnMeta(name, config.stage(name), 1, 1)), spec) for name, spec in graph.stages.items()}


@torch.inference_mode()
def test_every_stage_steps_with_no_tensor_on_another_device(stages):
    thinker, talker, codec = (stage for stage, _ in stages.values())

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    decode = [(range(40, 41), [0, 1]), (range(5, 6), [2]), (range(9, 10), [3])]
    with Calls():
        hidden = thinker.runner.forward(Inputs(x=empty(3, 2048)), Paging.of(decode)).hidden
        assert thinker.runner.logits(hidden).shape == (4, 152_064)
        at = empty(20, dtype=torch.long)
        deepstack = empty(3, 20, 2048)
        media = Inputs(np.zeros(21, np.int64), empty(20, 2048), at, torch.zeros(21, 3), deepstack)
        assert thinker.runner.forward(media, Paging.of([decode[0], (range(20), [4])])).layer_outputs[24].shape == (
            32,
            2048,
        )
        rows = talker.embed_frames(empty(3, 16, dtype=torch.long), empty(3, 2048))
        hidden = talker.runner.forward(Inputs(x=rows), Paging.of(decode)).hidden
        assert talker.predictor(hidden, hidden, empty(4, 15, 2048, dtype=torch.float32))[0].shape == (4, 15)
        first, *state = codec.model(*codec._blank(2, 1))
        assert (first.shape, codec.model(*codec._blank(2, 8), *state)[0].shape) == (
            (2, 1365),
            (2, 15_360),
        )


@torch.inference_mode()
def test_the_trial_has_the_largest_picture(stages):
    thinker = stages["thinker"][0]
    picture = thinker.reader.largest_picture(65_536)
    largest = thinker.reader.read_image({"pixels": np.zeros((3000, 4000, 3), np.uint8)}, "it").slices[0]
    assert picture.shape == (1, 3584, 3584, 3)
    assert largest.size <= picture.size < 1.3 * largest.size


def decoding(stages, name, rows, monkeypatch):
    """What one step costs in which `rows` requests decode, all speaking, sampled and penalised."""
    (stage, spec) = stages[name]
    tasks = []
    calls = Calls()
    monkeypatch.setattr(stage.runner.kernels, "launch", lambda *_, **__: calls.counts.update(["calls"]))
    sampling = {
        "temperature": 1,
        "top_k": 50,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "max_tokens": 99,
        "min_tokens": 99,
    }
    for seed in range(rows):
        tasks.append(task := omni.Task(str(seed), name, seed, "ethan", sampling, frozenset(spec.outputs), spec.outputs))
        if name == "thinker":
            stage.prepare(task, {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]})
        stage.open(task)
        if name == "talker":
            prompt = {"rows": torch.zeros(3, 2048), "is_media": torch.zeros(3), "special_embeds": torch.zeros(6, 2048)}
            stage.receive(
                task, {"lengths": {"prompt": 12, "max_tokens": 9}, "prompt": prompt | {"positions": torch.zeros(12, 3)}}
            )
            stage.receive(task, {"token_embeds": torch.zeros(1, 2048), "text_end": [1]})
            task.input_ended = True
    with monkeypatch.context() as patch, calls:
        patch.setattr(torch.Tensor, "tolist", lambda tensor, plain=torch.Tensor.tolist: plain(tensor.cpu()))
        for _ in range(3):
            calls.counts.clear()
            stage.step(batch := stage.schedule(tasks) or stage.schedule(tasks))  # the first may only send prompts
    assert len(batch) == rows == stage.stats()["step_tokens"]
    assert all(t.emitted and not t.outcome for t in tasks)
    for task in tasks:
        stage.drop(task)
    return calls.counts


@pytest.mark.slow
@pytest.mark.parametrize("name", ["thinker", "talker"])
def test_a_step_has_one_copy_each_way_and_as_many_calls_for_32_rows_as_for_two(stages, name, monkeypatch):
    counts = {rows: decoding(stages, name, rows, monkeypatch) for rows in (1, 2, 32)}
    print(name, counts)
    assert {(each["in"], each["out"]) for each in counts.values()} == {(1, 1)}
    assert counts[2]["calls"] == counts[32]["calls"] <= 1.1 * counts[1]["calls"]
    assert name == "talker" or 12 * 48 < counts[32]["calls"] <= 16 * 48


SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}


@pytest.mark.slow
@pytest.mark.parametrize("chip", SHARED_BYTES)
@torch.inference_mode()
def test_each_kernel_compiles_at_the_released_sizes_within_the_chips_shared_memory(stages, chip, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from benchmarks.gpu_parts import RELEASED
    from omni.engine.kernels import checks
    from omni.engine.kernels.gpu.kernels import TritonKernels

    names = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
    names |= {torch.uint8: "*u8", torch.float16: "*fp16", torch.bool: "*u1"}
    variants = {}

    def launch(self, kernel, grid, *arguments, **constants):
        """Specialised as a launch would be: None is a constant, and every address is aligned."""
        options = {key: constants.pop(key) for key in list(constants) if key.startswith("num_")}
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        kinds = {
            n: names[v.dtype] if torch.is_tensor(v) else "fp32" if isinstance(v, float) else "i32"
            for n, v in given.items()
        }
        signature = {name: "constexpr" if name in constants else kinds[name] for name in kernel.arg_names}
        aligned = {(at,): [["tt.divisibility", 16]] for at, value in enumerate(arguments) if torch.is_tensor(value)}
        variants[repr((kernel.__name__, signature, constants))] = (
            ASTSource(kernel, signature, constants, aligned),
            options,
        )

    monkeypatch.setattr(TritonKernels, "launch", launch)
    thinker, talker, codec = (stage for stage, _ in stages.values())
    for stage, rows in itertools.product([thinker, talker], [1, 8, 2048]):
        stage.runner.forward(stage.runner._blank(rows), Paging.of([(range(rows), list(range(64)))]))
    hidden = talker.runner._blank(1).x.bfloat16()
    talker.predictor(hidden, hidden, hidden.new_empty(1, 15, 2048))
    codec.model(*codec._blank(1, 1))
    kernels = TritonKernels(torch.device("meta"), torch.bfloat16, 1)
    for dimensions in (each for each in RELEASED.values() if each.formats or not each.experts):  # not yet seen
        # Each format takes half a minute, so the chips share them out. sm_80 gets FP8, which it lacks.
        dimensions = dimensions._replace(
            formats=dimensions.formats[{80: slice(1, 3), 89: slice(1), 90: slice(3, 4)}[chip]]
        )
        for name in checks.needed(dimensions):
            list(checks.CHECKS[name](kernels, dimensions, lambda *shape, size=1: hidden.new_empty(shape)))

    shared = Counter()
    for source, options in variants.values():
        compiled = triton.compile(source, GPUTarget("cuda", chip, 32), options)
        assert compiled.asm["cubin"]
        assert not re.search(r"\b(atom|red)\.", compiled.asm["ptx"])
        shared[source.name] = max(shared[source.name], compiled.metadata.shared)
    print(chip, len(variants), shared)
    assert len(shared) == 11
    assert 0 < max(shared.values()) <= SHARED_BYTES[chip]
