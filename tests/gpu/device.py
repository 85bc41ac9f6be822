"""The tensors of the stand-in GPU: CPU tensors whose storages carry a mark, and which obey CUDA's rules.

It cannot show races between streams, memory, NCCL, or faults in CUDA's and Triton's own kernels.
"""

import contextlib
import threading
import traceback
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
CPU = torch.device("cpu")

# Functions whose result, or its shape, depends on values. The host must wait for them.
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal"}
_READS |= {"nonzero", "unique", "masked_select"}
_PLACE = {"device": CUDA, "is_cpu": False, "is_cuda": True}
_PASSED_ON = {"_parse_to", "device", "__set__", "untyped_storage", "_has_compatible_shallow_copy_type"}
_ALLOCATIONS = {"empty", "new_empty", "empty_like"}
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


@dataclass
class Counts:
    waits: Counter = field(default_factory=Counter)  # by source line
    eager: Counter = field(default_factory=Counter)  # launches outside graphs, by source line
    graphed: int = 0  # launches within replayed graphs
    replays: int = 0


class _Thread(threading.local):
    capturing = None  # the graph


this_thread = _Thread()
counts = None  # within `counting`


@contextlib.contextmanager
def counting():
    global counts
    counts = Counts()
    try:
        yield counts
    finally:
        counts = None


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_stand_in", False)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and not leaf.is_meta]


def _marked(values):
    for tensor in _tensors(values):
        tensor.untyped_storage().on_stand_in = True
    return values


def _caller():
    frames = (frame for frame, _ in traceback.walk_stack(None))
    own = next(f for f in frames if "/tests/gpu/" not in f.f_code.co_filename and "/torch/" not in f.f_code.co_filename)
    return f"{own.f_code.co_filename}:{own.f_lineno}"


def _wait(what):
    if this_thread.capturing:
        raise RuntimeError(f"{what} waits for the GPU within a capture, at {_caller()}")
    if counts:
        counts.waits[_caller()] += 1


def _check_devices(name, tensors):
    """As CUDA does, it lets a scalar from the host pass."""
    if not all(on_gpu(tensor) or tensor.ndim == 0 for tensor in tensors):
        raise RuntimeError(f"{name} got tensors on two devices, at {_caller()}")


def _launched(function, args, kwargs, result):
    if this_thread.capturing:
        this_thread.capturing.launches.append((function, args, kwargs, result))
    elif counts:
        counts.eager[_caller()] += 1


def launch(function, *args, **kwargs):
    """Call a function of torch operators as though it were one kernel."""
    with torch._C.DisableTorchFunction():
        _check_devices(function.__name__, _tensors((args, kwargs)))
        result = _marked(function(*args, **kwargs))
    _launched(function, args, kwargs, result)
    return result


class Graph:
    """Stands for torch.cuda.CUDAGraph. A replay reads and writes the very tensors that the capture did."""

    def __init__(self):
        self.launches = []

    def pool(self):
        return (0, 1)

    @contextlib.contextmanager
    def capture(self, *_, **__):
        this_thread.capturing = self
        try:
            yield
        finally:
            this_thread.capturing = None

    def replay(self):
        if counts:
            counts.graphed += len(self.launches)
            counts.replays += 1
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, result in self.launches:
                for kept, made in zip(_tensors(result), _tensors(function(*args, **kwargs)), strict=True):
                    if kept is not made:
                        kept.copy_(made)


class Device(TorchFunctionMode):
    """Enter it on each thread that is to see the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            return _PLACE[attribute] if attribute in _PLACE and on_gpu(args[0]) else function(*args)
        if name in _PASSED_ON:
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        kwargs.pop("pin_memory", None)
        if name in ("to", "cpu", "cuda"):
            return _move(name, *args, **kwargs)
        if str(kwargs.get("device")).startswith("cuda"):
            return _create(function, name, args, kwargs | {"device": CPU})
        if any(map(on_gpu, _tensors((args, kwargs)))):
            return _compute(function, name, args, kwargs)
        return function(*args, **kwargs)


def _move(name, tensor, *args, copy=False, **kwargs):
    if name != "to":
        device = torch.device(name)
        dtype = None
    elif args and isinstance(args[0], Tensor):
        device = CUDA if on_gpu(args[0]) else args[0].device
        dtype = args[0].dtype
    else:
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    from_gpu = on_gpu(tensor)
    to_gpu = from_gpu if device is None else device.type == "cuda"
    if from_gpu and to_gpu:
        return _compute(Tensor.to, "to", (tensor, dtype or tensor.dtype), {"copy": copy})
    if from_gpu or (to_gpu and (this_thread.capturing or not kwargs.get("non_blocking"))):
        _wait("a copy between host and GPU")
    result = tensor.to(dtype or tensor.dtype, copy=copy or from_gpu or to_gpu)
    if to_gpu:
        _launched(None, (), {}, _marked(result))
    return result


def _create(function, name, args, kwargs):
    if name in ("tensor", "as_tensor"):
        _wait("a tensor made from the host's values")
        return _marked(function(*args, **kwargs).clone())
    result = _marked(function(*args, **kwargs))
    if name not in _ALLOCATIONS:
        _launched(function, args, kwargs, result)
    return result


def _compute(function, name, args, kwargs):
    inputs = _tensors((args, kwargs))
    if name in ("numpy", "__array__"):
        raise TypeError(f"numpy() of a tensor on the GPU, at {_caller()}")
    if name in _READS:
        _wait(name)
    if name in ("copy_", "__getitem__", "__setitem__"):
        _check_copy(name, args, kwargs)
    else:
        _check_devices(name, inputs)
    result = function(*args, **kwargs)
    if kwargs.get("device") is not None or (name in ("copy_", "__setitem__") and not on_gpu(args[0])):
        return result  # on the host
    is_new = not all(map(on_gpu, _tensors(result)))  # else it is a view, or one of the inputs
    in_place = name in _IN_PLACE or "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
    if (is_new or in_place) and name not in _ALLOCATIONS:
        _launched(function, args, kwargs, result)
    return _marked(result)


def _check_copy(name, args, kwargs):
    """These take tensors from the host too, at the price of a wait."""
    if name != "copy_" and not on_gpu(args[0]) and any(map(on_gpu, _tensors(args[1]))):
        raise RuntimeError(f"a tensor on the host is indexed by one on the GPU, at {_caller()}")
    crosses = any(tensor.ndim and not on_gpu(tensor) for tensor in _tensors(args))
    if name != "copy_":
        indices = tree_leaves(args[1], is_leaf=lambda each: isinstance(each, list))
        crosses |= any(isinstance(each, list) or getattr(each, "dtype", None) == torch.bool for each in indices)
    if crosses and (this_thread.capturing or not kwargs.get("non_blocking")):
        _wait(name)
