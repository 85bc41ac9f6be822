import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import omni
from omni.types.payload import join, pack, unpack

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)} - QUANTIZED, key=str)


def travel(value):
    return unpack(pickle.loads(pickle.dumps(pack({"key": value}), protocol=5)))["key"]


def random_bytes(dtype, *shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize), generator=generator).byte()


@omni.stage(inputs={"value": "any"}, outputs={"relayed": "any"})
def first(value):
    return {"relayed": value}


@omni.stage(inputs={"relayed": "any"}, outputs={"back": "any", "mapped_from": "text"})
def second(relayed):
    where = "elsewhere"
    if isinstance(relayed, torch.Tensor):
        import psutil

        for region in psutil.Process().memory_maps(grouped=False):
            start, stop = (int(edge, 16) for edge in region.addr.split("-"))
            where = region.path if start <= relayed.data_ptr() < stop else where
    return {"back": relayed, "mapped_from": where}


@pytest.fixture(scope="module")
def relay(runtime):
    with omni.Pipeline(omni.Graph([first, second]), runtime=runtime) as pipeline:
        yield lambda value: pipeline.generate(inputs={"value": value}).outputs


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("view", [np.s_[:], np.s_[1, 2], np.s_[::2, 1::3], np.s_[:0], np.s_[:1, 3]], ids=str)
def test_every_dtype_crosses_the_stages_bit_for_bit(relay, view):
    raw = {str(dtype): random_bytes(dtype, 4, 6) for dtype in DTYPES}
    sent = {str(dtype): raw[str(dtype)].view(dtype)[..., 0][view] for dtype in DTYPES}
    for name, got in relay(sent)["back"].items():
        assert (got.dtype, got.shape) == (sent.pop(name).dtype, raw[name][view].shape[:-1])
        assert bytes(got.untyped_storage()) == raw[name][view].numpy().tobytes(), name
    assert not sent


def test_large_tensors_are_read_in_the_object_store_and_small_ones_are_not(relay, runtime):
    large = torch.randn(1500, 2048).bfloat16()
    reply = relay(large)
    assert torch.equal(reply["back"], large)
    assert ("plasma" in reply["mapped_from"]) == (runtime == "ray")
    assert "plasma" not in relay(large[0])["mapped_from"]  # a slice does not drag its storage along


def test_what_arrives_is_writable_and_not_the_senders(relay):
    sent = {"small": np.zeros(3), "large": np.zeros(100_000), "tensor": torch.zeros(100_000)}
    for got in relay(sent)["back"].values():
        got += 1
    assert not any(value.any() for value in sent.values())


@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors():
    source = torch.randn(3, 3, dtype=torch.complex64)
    for tensor in (source.conj(), source.conj().imag, torch.ones(1).expand(2, 3), source.real.T):
        assert torch.equal(travel(tensor), tensor)
    result = torch.ones(2, requires_grad=True) * 3
    assert travel(result).requires_grad
    assert travel(result).tolist() == [3, 3]
    assert torch.equal(travel(torch.eye(3).to_sparse()).to_dense(), torch.eye(3))
    quantized = torch.quantize_per_tensor(torch.randn(5), 0.1, 2, torch.qint8)
    assert torch.equal(travel(quantized), quantized)


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner)))
def test_plain_values_come_back(value):
    assert repr(travel(value)) == repr(value)


@given(
    arrays.arrays(
        arrays.scalar_dtypes().filter(lambda dtype: dtype.kind not in "mM"), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_arrays_come_back(array):
    got = travel(array.T)
    assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())


@pytest.mark.parametrize("bad", [{1, 2}, object(), np.array([object()]), {1: 2}, torch.empty(1, device="meta")])
def test_an_unsupported_value_is_named_by_its_key(relay, bad):
    with pytest.raises(omni.InvalidRequest, match=r"value\.outer\[1\]"):
        relay({"outer": [0, bad]})


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(TypeError, match="nested"):
        pack({"loop": loop})


def test_join():
    joined = join(
        [
            {"t": "a", "l": [1], "x": torch.ones(1, 2), "n": 1},
            {"t": "b", "l": [2], "x": torch.zeros(1, 2), "n": 2},
        ]
    )
    assert joined | {"x": joined["x"].tolist()} == {
        "t": "ab",
        "l": [1, 2],
        "x": [[1, 1], [0, 0]],
        "n": [1, 2],
    }
