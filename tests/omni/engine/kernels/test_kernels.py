"""Each numba kernel against torch's, on seeded shapes. `test_compiler.py` runs this file for other processors too."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from omni.engine.kernels import checks
from omni.engine.kernels.base import Dimensions, Kernels
from omni.engine.kernels.checks import random_quantized
from omni.engine.kernels.cpu import compiler
from omni.engine.kernels.cpu.convolutions import Convolution, Convolutions
from omni.engine.kernels.cpu.intrinsics import MULTIPLIES_BYTES, WIDENS_FLOAT16
from omni.engine.kernels.cpu.kernels import NumbaKernels
from omni.engine.model.cache import KVCache
from omni.engine.model.linear import Norm
from omni.engine.quantization.quantized import QuantFormat, Quantized, quantize
from omni.engine.scheduling.plan import Paging

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
WIDTHS = st.integers(1, 70) | st.sampled_from([96, 129, 1100])
ROWS = st.integers(1, 26) | st.sampled_from([97, 200])
_GROUPS = st.sampled_from([0, 4, 8, 32, 48, 128])
FORMATS = st.builds(QuantFormat, st.sampled_from(["int4", "int8"]), _GROUPS, st.booleans())
FORMATS |= st.builds(QuantFormat, st.just("fp8"), _GROUPS, st.just(True))


@cache
def both():
    return NumbaKernels(compiler.load_compiled(), 3), Kernels(CPU, torch.float32, 1)


def noise(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape, size=1: torch.randn(*shape, generator=generator) * size


def assert_agree(compute, tolerance=2e-5):
    ours, theirs = map(compute, both())
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    return ours


@given(ROWS, WIDTHS, WIDTHS, DTYPES, st.booleans())
def test_matmul_and_that_a_row_is_the_same_to_the_bit_alone(rows, inputs, outputs, dtype, biased):
    random = noise(rows)
    x = random(rows, inputs)
    weight = (random(outputs, inputs) / inputs**0.5).to(dtype)
    bias = random(outputs)
    result = assert_agree(lambda k: k.matmul(x, k.linear(weight, bias if biased else None)))
    linear = both()[0].linear(weight, bias if biased else None)
    assert torch.equal(both()[0].matmul(x[-1:], linear), result[-1:])


@given(ROWS, st.sampled_from([8, 96, 384, 1100]), WIDTHS, FORMATS, st.booleans())
def test_quantized_matmul_and_that_a_row_is_the_same_to_the_bit_alone(rows, inputs, outputs, format, biased):
    random = noise(rows)
    x = random(rows, inputs)
    weight = random_quantized(format, random, outputs, inputs)
    bias = random(outputs)
    result = assert_agree(lambda k: k.matmul(x, k.linear(weight, bias if biased else None)))
    torch.testing.assert_close(result, F.linear(x, weight.widened(), bias if biased else None), atol=2e-5, rtol=2e-5)
    assert torch.equal(both()[0].matmul(x[-1:], both()[0].linear(weight, bias if biased else None)), result[-1:])


@given(ROWS, st.sampled_from([32, 96, 1120]), WIDTHS, st.sampled_from(["int4", "int8"]), st.booleans())
def test_integer_matmul_is_exact_on_activations_rounded_to_8_bits(rows, inputs, outputs, kind, extreme):
    random = noise(rows)
    x = random(rows, inputs)
    weight = random(outputs, inputs)
    if extreme:  # every product is as large as it can be, so a 16-bit sum would overflow
        x = torch.ones_like(x)
        weight = torch.ones_like(weight).index_fill_(1, torch.arange(0, inputs, 32), -1.01)
    matrix = quantize(weight / inputs, kind)
    bias = random(outputs)
    groups = x.view(rows, -1, 32)
    scales = groups.abs().amax(2, keepdim=True) * (1 / 127)
    rounded = ((groups / scales).round() * scales).flatten(1) if MULTIPLIES_BYTES else x
    kernels = both()[0]
    linear = kernels.linear(matrix, bias)
    result = kernels.matmul(x, linear)
    torch.testing.assert_close(result, F.linear(rounded, matrix.widened(), bias), atol=2e-5, rtol=2e-5)
    assert torch.equal(kernels.matmul(x[-1:], linear), result[-1:])


@given(st.integers(1, 5), st.integers(1, 3000), st.integers(0, 1))
def test_gumbel_noise(rows, count, stream):
    seeds = torch.randint(2**63 - 1, (rows, 1), generator=torch.Generator().manual_seed(count))
    assert_agree(lambda k: k.gumbel(seeds, count, stream), 2e-6)


@settings(max_examples=25)
@given(FORMATS, st.integers(0, 99))
def test_quantized_experts(format, seed):
    assert checks.error(both()[0], "experts", Dimensions(96, 1, 1, 2, False, 40, 5, 2, (format,)), seed) < 1e-5


def test_every_finite_fp8_weight_is_read_exactly():
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)[:, None]
    linear = both()[0].linear(Quantized("fp8", F.pad(codes, (0, 3)), torch.ones(254, 1)))
    assert torch.equal(both()[0].matmul(torch.ones(1, 4), linear), codes.view(torch.float8_e4m3fn).float().T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_weight_is_read_exactly_and_stays_narrow(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    values = values[values.isfinite()].float()[:, None]
    linear = both()[0].linear(values)
    assert linear.weight.dtype == (dtype if dtype == torch.bfloat16 or WIDENS_FLOAT16 else torch.float32)
    assert torch.equal(both()[0].matmul(torch.ones(1, 1), linear), values.T)


@given(ROWS, WIDTHS, st.booleans())
def test_norm_add_and_activation(rows, width, scaled):
    random = noise(width)
    x = random(rows, width)
    branch = random(rows, width)
    weight = random(width)
    assert_agree(lambda k: k.norm(x / 100, Norm(weight, 1e-4)))
    assert_agree(lambda k: k.add(x, branch, weight if scaled else None))
    assert_agree(lambda k: k.silu_mul(torch.cat([x * (200 if scaled else 3), branch], 1)), 2e-6)


@given(ROWS, st.integers(1, 70), st.integers(1, 40), st.integers(2, 9), DTYPES, st.booleans(), st.booleans())
def test_experts_of_which_some_get_no_row(rows, width, inner, experts, dtype, renormalize, shared):
    random = noise(rows)
    x = random(rows, width)
    logits = random(rows, experts)
    top_k = 1 + width % (experts - 1)
    logits[:, inner % experts] -= 20
    up, down = ((random(experts, *shape) / shape[1] ** 0.5).to(dtype) for shape in [(inner, width), (width, inner)])
    extra = (random(rows, width), random(rows, 1)) if shared else (None, None)

    def compute(k):
        routing = k.route(x, logits.clone(), top_k, renormalize)
        result = k.routed_matmul(k.routed_matmul(routing.rows, k.linear(up), routing), k.linear(down), routing)
        return k.combine(result, routing, *extra)

    assert_agree(compute)


SEQUENCES = st.lists(st.tuples(st.integers(1, 70) | st.integers(250, 530), st.integers(1, 40)), min_size=1, max_size=3)


@settings(max_examples=60)
@given(SEQUENCES, st.integers(1, 3), st.sampled_from([1, 2, 3, 7, 32]), st.sampled_from([2, 10, 64, 80]), st.booleans())
def test_rope_and_attention_over_scattered_blocks_however_the_rows_are_cut(sequences, kv_heads, group, dim, normed):
    random = noise(dim)
    heads = kv_heads * group
    blocks = torch.randperm(60, generator=torch.Generator().manual_seed(group)).view(3, 20).tolist()
    norm = Norm(1 + random(heads + kv_heads, dim) / 4, 1e-6) if normed else None
    inputs = [(random(sum(each), heads + 2 * kv_heads, dim), 3 * random(sum(each), dim // 2)) for each in sequences]

    def compute(k, steps):
        stored = KVCache(60, 1, kv_heads, dim, torch.float32, CPU)
        result = [[] for _ in sequences]
        stored.data[:] = torch.nan  # as an earlier request may have left it
        for step in steps:
            qkv, angles = (
                torch.cat([sequence[part][rows] for sequence, rows in zip(inputs, step, strict=True)])
                for part in (0, 1)
            )
            layout = k.lay_out(stored, Paging.of(list(zip(step, blocks, strict=False))))
            k.rotate(qkv, heads, angles.cos(), angles.sin(), norm, stored.layers[0], layout)
            out = k.attend(qkv, heads, stored.layers[0], layout)
            for sequence, rows in zip(result, out.split(list(map(len, step))), strict=True):
                sequence.append(rows)
        return torch.cat([rows for sequence in result for rows in sequence])

    cut = [[range(past) for past, _ in sequences], [range(past, past + new) for past, new in sequences]]
    result = assert_agree(lambda k: compute(k, cut))
    assert torch.equal(result, compute(both()[0], [[range(sum(each)) for each in sequences]]))


def test_a_recorded_step_serves_any_number_of_rows_from_threads_of_their_own():
    def stage(seed):
        random = noise(seed)
        k = NumbaKernels(compiler.load_compiled(), 2)
        weights = [random(48, 48) / 7 for _ in range(6)]
        linears = [k.linear(weight) for weight in weights]

        def step(x, kernels=k, linears=linears):
            early = kernels.matmul(x, linears[0])  # it must outlive the buffers that come and go after it
            for linear in linears:
                x = kernels.add(x, kernels.matmul(x, linear))
            return [x, early]

        replay = k.record(step)
        plain = both()[1]
        for rows in [1, 64, 3, 65, 300, 2] * 5:
            x = random(rows, 48)
            expected = step(x, plain, list(map(plain.linear, weights)))
            torch.testing.assert_close(replay(x), expected, atol=1e-4, rtol=1e-4)
        with pytest.raises(ValueError, match="recorded for"):
            replay(random(2, 47))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(stage, range(4)))


@given(st.integers(1, 60), st.integers(1, 40), st.sampled_from([2, 3, 8]), st.integers(1, 12), st.data())
def test_any_stretch_of_a_convolutional_network(length, channels, stride, dilation, data):
    random = noise(length)
    outputs = 1 + channels % 2 * 32
    shapes = [(channels, 5, 2 * stride), (channels, channels, 5), (channels, channels, 3), (outputs, channels, 7)]
    weights = [random(*s) / (s[1] * s[2]) ** 0.5 for s in shapes]
    biases = [random(s[0]) for s in shapes]
    x = random(length, 5)
    up = F.conv_transpose1d(x.T, weights[0].transpose(0, 1), biases[0], stride, stride // 2)[:, : length * stride]
    one = F.conv1d(F.leaky_relu(up, 0.1), weights[1], biases[1], 1, 2 * dilation, dilation) + up
    two = F.conv1d(up, weights[2], biases[2], 1, 1) + up + one
    expected = F.conv1d(F.leaky_relu(two / 2, 0.2), weights[3], biases[3], 1, 3).T

    parts = [(weight.numpy(), bias.numpy()) for weight, bias in zip(weights, biases, strict=True)]
    layers = [
        Convolution(0, *parts[0], stride // 2, stride=stride),
        Convolution(1, *parts[1], 2 * dilation, dilation, gains=(1, 0.1), addends=[1]),
        Convolution(1, *parts[2], 1, addends=[1, 2]),
        Convolution(3, *parts[3], 3, gains=(0.5, 0.1)),
    ]
    network = Convolutions(compiler.load_compiled(), layers, 2)
    start = data.draw(st.integers(0, len(expected) - 1))
    for steps in (range(start, data.draw(st.integers(start + 1, len(expected)))), range(len(expected))):
        np.testing.assert_allclose(network(x.numpy(), steps, 2), expected[steps], atol=2e-5, rtol=2e-5)
