"""Each stage's declared `working` bytes against its peak, at the released sizes on the meta device."""

import contextlib
import itertools
import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.models.mimi.modeling_mimi import MimiConv1d

import omni
from examples import tiny_qwen_tts
from omni.config import load_config
from omni.engine import STEP_TOKENS, Feed
from omni.engine.cuda_graphs import Graphed
from omni.media.voice import MAX_SECONDS
from omni.models.loading import build_graph
from stages.qwen.omni2_5.spec import FAMILY as QWEN25
from stages.qwen.omni3.spec import FAMILY as QWEN3
from stages.whisper.model import Step
from tests.stages.qwen import hollow
from tests.stages.qwen.weights.test_meta import OnMeta
from tests.stages.smolvlm.pictures import MODEL

pytestmark = pytest.mark.slow


class Peak(TorchFunctionMode):
    """The bytes of the storages that were made meanwhile, and are alive. A copy to the host gives zeros."""

    def __init__(self):
        super().__init__()
        self.live = self.most = 0
        self.pools = {}  # the most that a capture took, for each owner of graphs

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        if name == "equal" or (name == "__bool__" and args[0].is_meta):
            return True
        if name == "cpu":
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        if name == "scaled_dot_product_attention":  # a GPU's kernels hold no table of scores
            result = torch.empty_like(args[0])
        else:
            result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().counted = True
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if not getattr(storage, "counted", False):
            storage.counted = True
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())

    def add(self, size):
        self.live += size
        self.most = max(self.most, self.live)

    def capture(self, graphed, buffers):
        """Graphs keep their outputs, and their pool keeps the room that the largest capture took."""
        most = self.most
        before = self.live
        self.most = self.live
        outputs = graphed._step(*buffers)
        self.pools[graphed] = max(self.pools.get(graphed, 0), self.most - before)
        self.most = most
        return lambda: outputs


def working(spec, config, work, monkeypatch):
    """The stage's peak beside its weights and cache, over its start and `work`."""
    peak = Peak()

    def with_graphs(graphed, *arguments, plain=Graphed.__init__):
        plain(graphed, *arguments)
        graphed.enabled = True

    monkeypatch.setattr(Graphed, "__init__", with_graphs)
    monkeypatch.setattr(Graphed, "_capture", lambda graphed, buffers: peak.capture(graphed, buffers))
    with peak, torch.inference_mode():
        stage = spec.load(OnMeta(spec.name, config.stage(spec.name), 1, 1))
        peak.most = peak.live  # loading is over before any cache is made
        cache = stage.cache.data.nbytes + stage.cache.states.nbytes if spec.cache else 0
        work(stage, spec)
    found = peak.most + sum(peak.pools.values()) - cache - spec.size
    print(f"{spec.name}: {found / 1e9:.2f} GB of the {spec.working / 1e9:.2f} declared")
    return found


def largest_steps(stage, _):
    getattr(stage, "profile_run", lambda: None)()
    stage.runner._largest_step()  # beside the stage's own cache, which the stage still holds


def decoding(requests, frames, **sampling):
    def work(stage, spec):
        tasks = [omni.Task(str(n), "codec", n, "Chelsie", sampling, frozenset(), spec.outputs) for n in range(requests)]
        for task in tasks:
            stage.open(task)
            stage.receive(task, {"codes": np.zeros((frames, stage.groups), np.int64)})
            task.input_ended = True
        while batch := stage.schedule([task for task in tasks if task.outcome is None]):
            stage.step(batch)
        assert all(task.state.decoded == frames for task in tasks)

    return work


def assert_declared(graph, config, name, work, monkeypatch):
    """Not far above the peak either, since what a stage is given is missing from another's cache."""
    found = working(graph[name], config, work, monkeypatch)
    assert found <= graph[name].working <= found + 1e9


@pytest.mark.parametrize("name", ["thinker", "talker", "codec"])
@pytest.mark.parametrize(
    ("family", "make", "work"),
    [
        (QWEN3, hollow.full_size, decoding(128, 17, chunk_frames=[1, 8])),
        (QWEN25, hollow.seven_billion, decoding(4, 400)),
    ],
    ids=["qwen3", "qwen2.5"],
)
def test_qwen_omni(family, make, work, name, tmp_path, monkeypatch):
    config = load_config(make(tmp_path), {"thinker.kv_cache_mb": 64, "talker.kv_cache_mb": 64})
    graph = family.graph(config, hollow.Hollow)
    assert_declared(graph, config, name, work if name == "codec" else largest_steps, monkeypatch)


def save_hollow(tensors, path, metadata):
    """A sparse file, which takes no room and no time."""
    kinds = {torch.bfloat16: "BF16", torch.float32: "F32"}
    header = {}
    ends = list(itertools.accumulate(tensor.nbytes for tensor in tensors.values()))
    for (name, tensor), end in zip(tensors.items(), ends, strict=True):
        header[name] = {"dtype": kinds[tensor.dtype], "shape": tensor.shape, "data_offsets": [end - tensor.nbytes, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + ends[-1])


def longest_voice(stage, _):
    for module in stage.mimi.modules():  # transformers keeps each convolution's padding in tensors, and reads them
        if isinstance(module, MimiConv1d):
            stride = module.conv.stride[0]
            kernel = (module.conv.kernel_size[0] - 1) * module.conv.dilation[0] + 1
            module.stride, module.kernel_size, module.padding_total = torch.tensor([stride, kernel, kernel - stride])
    stage._encode(np.zeros(MAX_SECONDS * 24_000, np.float32))


def decoding_with_all_voices_kept(stage, spec):
    stage._voices.update({bytes([n]): stage._silence.clone() for n in range(stage._voices.maxsize)})
    decoding(128, 17, chunk_frames=[1, 8])(stage, spec)


@pytest.mark.parametrize(
    ("name", "work"), [("encoder", longest_voice), ("talker", largest_steps), ("codec", decoding_with_all_voices_kept)]
)
def test_qwen3_tts(name, work, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_qwen_tts, "random_tensor", lambda name, shape, owner: torch.empty(shape, device="meta"))
    monkeypatch.setattr(tiny_qwen_tts, "save_file", save_hollow)
    config = load_config(tiny_qwen_tts.build(tmp_path, "base", "full"), {"talker.kv_cache_mb": 64})
    assert_declared(build_graph(config), config, name, work, monkeypatch)


def one_window(stage, _):
    model = stage.transcriber.model
    list(model.encode(np.zeros(480_000, np.float32), 0, thinned=False))
    with contextlib.suppress(NotImplementedError):  # at its end, where the meta device has no values for the host
        model.step([Step(Feed(0, 0, [0] * STEP_TOKENS, range(1500)))])


def one_tile(stage, _):
    stage._encode(np.zeros((3, 512, 512), np.uint8))


@pytest.mark.parametrize(("name", "work"), [("listener", one_window), ("vision", one_tile), ("thinker", largest_steps)])
def test_whisper_and_smolvlm(name, work, monkeypatch):
    config = load_config(MODEL, {"thinker.kv_cache_mb": 64})
    assert_declared(build_graph(config), config, name, work, monkeypatch)
