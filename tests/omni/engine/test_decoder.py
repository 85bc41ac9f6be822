import time

import pytest
import torch

import omni
from omni.engine.autoregressive import AutoregressiveStage
from omni.engine.kernels.base import Kernels
from omni.engine.model.cache import KVCache
from omni.engine.model.decoder import Decoder
from omni.engine.model.weights import Weights
from omni.engine.runner import ModelRunner
from omni.engine.scheduling import scheduler
from omni.engine.scheduling.plan import Draw, Inputs, Paging
from omni.types.events import collect
from omni.types.sampling import TokenSampling
from tests.omni.engine import checkpoints
from tests.omni.engine.checkpoints import kernels_named


def decoder_of(folder, kernels):
    return Decoder(checkpoints.oracle(folder).config, Weights(folder, torch.device("cpu")), kernels, qk_norm=True)


@pytest.mark.parametrize(
    ("name", "bucketed", "dtype"),
    [
        ("numba", False, "float32"),
        *(("torch", flat, dtype) for flat in (False, True) for dtype in ("float32", "bfloat16")),
    ],
)
@torch.inference_mode()
def test_hidden_states_equal_transformers_over_scattered_and_dirty_blocks(tiny, name, bucketed, dtype):
    kernels = kernels_named(name, dtype)
    kernels.bucketed = bucketed
    decoder = decoder_of(tiny, kernels)
    oracle = checkpoints.oracle(tiny).model
    context = omni.StageContext("thinker", omni.config.StageConfig(kv_cache_mb=1), 1, 0)
    runner = ModelRunner(context, decoder, kernels.linear(torch.zeros(2, decoder.width)), output_layers=[0, 2])
    runner.cache.data[:, :, : runner.cache.blocks * 32] = torch.nan  # as an earlier request may have left them
    inputs = [torch.randn(n, 64, generator=torch.Generator().manual_seed(n)) for n in (70, 33, 9)]
    blocks = [[7, 2, 5], [0, 1], [3]]
    expected = [oracle(inputs_embeds=x[None], output_hidden_states=True).hidden_states for x in inputs]
    # In 16 bits, the yardstick is how far transformers itself strays from float32.
    rounded = checkpoints.oracle(tiny).model.to(kernels.dtype)
    strayed = [
        rounded(inputs_embeds=x[None].to(kernels.dtype), output_hidden_states=True).hidden_states for x in inputs
    ]
    for step in [
        [(0, range(40)), (1, range(31))],
        [(1, range(31, 32)), (0, range(40, 69)), (2, range(8))],
        [(0, range(69, 70)), (1, range(32, 33)), (2, range(8, 9))],
    ]:
        paging = Paging.of([(rows, blocks[i]) for i, rows in step])
        _, hidden, inner, _ = runner.forward(Inputs(x=torch.cat([inputs[i][rows] for i, rows in step])), paging)
        for got, layer in [(hidden, -1), (inner[0], 0), (inner[2], 2)]:
            want = torch.cat([expected[i][layer][0, rows] for i, rows in step])
            theirs = torch.cat([strayed[i][layer][0, rows] for i, rows in step])
            assert (got[: len(want)] - want).norm() <= 1.5 * (theirs - want).norm() + 1e-5 * want.norm()
    if bucketed:  # 3 rows, and 3 + 2 + 1 pages with one for the padding row: not 4 x the longest
        assert [len(each) for each in kernels.lay_out(runner.cache, paging).tensors[:2]] == [4, 8]


def test_the_bucketed_decode_step_traces_as_one_graph(tiny):
    """Tracing fails at any read of a tensor's value, which on a GPU would be a synchronisation."""
    decoder = decoder_of(tiny, kernels_named("torch"))
    decoder.kernels.bucketed = True
    cache = decoder.new_cache(2)
    layout = decoder.kernels.lay_out(cache, Paging.of([(range(1), [0]), (range(1), [1])]))
    step = decoder.recorded(cache)
    arguments = (torch.randn(2, 64), *decoder.rotary(torch.zeros(2)), *layout.tensors)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(step, backend="eager", fullgraph=True)(*arguments), step(*arguments))


def test_a_talker_fits_rows_in_as_they_come_and_several_codes_out(tiny):
    table = torch.randn(3, 16, 64, generator=torch.Generator().manual_seed(0))  # [groups, codes, width]
    rows = torch.randn(12, 64, generator=torch.Generator().manual_seed(1))

    def choose(hidden):
        return (table @ hidden).argmax(1)

    def embed(row, codes):
        return row + table[range(3), codes].sum(0) if codes is not None else row

    @omni.stage(inputs={"pause": "any"}, outputs={"row": "float32"})
    def source(pause):
        for row in rows:
            time.sleep(pause)
            yield row

    @omni.stage(inputs={"row": "float32"}, outputs={"codes": omni.Port("int64", (1, 3))})
    class Talker(AutoregressiveStage):
        def __init__(self, context):
            kernels = kernels_named("auto")
            super().__init__(context, ModelRunner(context, decoder_of(tiny, kernels), kernels.linear(table[0])))

        def open(self, task):
            task.state = scheduler.SequenceState(limit=len(rows))
            task.state.codes = None
            self.scheduler.add(task.state)

        def receive(self, task, payload):
            super().receive(task, payload)
            task.state.known = task.state.computed + 1

        def embed(self, work):
            return Inputs(x=torch.stack([embed(task.inbox[0]["row"], task.state.codes) for task, _, _ in work]))

        def draw(self, work):
            return Draw(TokenSampling(), 0)

        def predict(self, pieces, prediction):
            rest = torch.stack([choose(hidden)[1:] for hidden in prediction.hidden])
            return torch.cat([prediction.tokens[:, None], rest], 1)

        def commit(self, piece, codes):
            task = piece.task
            task.inbox.popleft()
            task.state.codes = codes
            task.state.known = piece.span.stop + bool(task.inbox)
            task.emit(codes=codes[None])
            if piece.span.stop == len(rows):
                task.finish()

    oracle = checkpoints.oracle(tiny).model
    fed = []
    expected = [None]
    for row in rows:
        fed.append(embed(row, expected[-1]))
        expected.append(choose(oracle(inputs_embeds=torch.stack(fed)[None]).last_hidden_state[0, -1]))
    with omni.Pipeline(omni.Graph([source, Talker]), runtime="local") as pipeline:
        for stream in [pipeline.stream(inputs={"pause": pause}) for pause in (0, 0.01)]:
            assert torch.equal(collect(list(stream)).outputs["codes"], torch.stack(expected[1:]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pages_in_bfloat16_bear_keys_in_the_hundreds(device):
    noise = torch.Generator().manual_seed(0)
    query, key_value = (torch.randn(40, heads, 64, generator=noise) for heads in (4, 4))
    key_value[:, :2] += 100 * torch.randn(2, 64, generator=noise)  # as the bias of Qwen2's keys does
    query = query.to(device, torch.bfloat16)
    key_value = key_value.to(device, torch.bfloat16)
    kernels = Kernels(torch.device(device), torch.bfloat16, 1)
    kernels.bucketed, cache, got = True, KVCache(2, 1, 2, 64, torch.bfloat16, kernels.device), []
    for rows in (range(39), range(39, 40)):
        layout = kernels.lay_out(cache, Paging.of([(rows, [0, 1])]))
        cache.layers[0].index_copy_(1, layout.slots, key_value[rows].transpose(0, 1))
        got.append(kernels.attend(query[rows], 4, cache.layers[0], layout))
    keys, values = key_value.double().transpose(0, 1).chunk(2)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(query.double().transpose(0, 1), keys, values, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(torch.cat(got).double(), expected.transpose(0, 1).flatten(1), atol=0.02, rtol=0.01)
