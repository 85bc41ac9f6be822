import time
from functools import partial

import pytest
import torch

import omni
from omni.engine import scheduler
from omni.engine.attention import paged_attention
from omni.engine.autoregressive import AutoregressiveStage, Rows
from omni.engine.cache import KVCache
from omni.engine.decoder import Decoder
from omni.engine.weights import Weights
from tests.omni.engine import checkpoints


def decoder_of(folder, dtype=torch.float32):
    return Decoder(checkpoints.oracle(folder).config, Weights(folder, torch.device("cpu")), dtype, qk_norm=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.5)])
@pytest.mark.parametrize("bucketed", [False, True])
@torch.inference_mode()
def test_hidden_states_equal_transformers_over_scattered_and_dirty_blocks(tiny, bucketed, dtype, tolerance):
    decoder, oracle = decoder_of(tiny, dtype), checkpoints.oracle(tiny).model
    cache = decoder.new_cache(1)
    cache.data[:, :, : cache.blocks * 32] = torch.nan  # as an earlier request may have left them
    inputs = [torch.randn(n, 64, generator=torch.Generator().manual_seed(n)) for n in (70, 33, 9)]
    blocks = [[7, 2, 5], [0, 1], [3]]
    expected = [oracle(inputs_embeds=x[None], output_hidden_states=True).hidden_states for x in inputs]
    for step in [
        [(0, range(40)), (1, range(31))],
        [(1, range(31, 32)), (0, range(40, 69)), (2, range(8))],
        [(0, range(69, 70)), (1, range(32, 33)), (2, range(8, 9))],
    ]:
        layout = cache.lay_out([(rows, blocks[i]) for i, rows in step], bucketed)
        x = torch.cat([inputs[i][rows] for i, rows in step] + [torch.zeros(1, 64)])[: len(layout.slots)]
        positions = torch.tensor([row for _, rows in step for row in rows] + [0])[: len(x)]
        hidden, taps = decoder(x.to(dtype), positions, partial(paged_attention, cache, layout), taps=[2])
        for got, layer in [(hidden, -1), (taps[2], 2)]:
            want = torch.cat([expected[i][layer][0, rows] for i, rows in step])
            assert (got[: len(want)] - want).abs().max() < tolerance * want.std()
    if bucketed:  # 3 rows, and 3 + 2 + 1 pages with one for the padding row: not 4 x the longest
        assert (len(layout.slots), len(layout.pages.blocks)) == (4, 8)


def test_the_bucketed_decode_step_traces_as_one_graph(tiny):
    """Tracing fails at any read of a tensor's value, which on a GPU would be a synchronisation."""
    decoder = decoder_of(tiny)
    cache = decoder.new_cache(1)
    layout = cache.lay_out([(range(1), [0]), (range(1), [1])], bucketed=True)
    arguments = (torch.randn(2, 64), torch.zeros(2), partial(paged_attention, cache, layout))
    with torch.no_grad():
        traced = torch.compile(decoder, backend="eager", fullgraph=True)(*arguments)[0]
        torch.testing.assert_close(traced, decoder(*arguments)[0])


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
            super().__init__(context, decoder_of(tiny))

        def open(self, task):
            task.state = scheduler.Sequence(limit=len(rows))
            task.state.codes = None
            self.scheduler.add(task.state)

        def receive(self, task, payload):
            super().receive(task, payload)
            task.state.known = task.state.computed + 1

        def embed(self, task, span, lane):
            return Rows(embed(task.inbox[0]["row"], task.state.codes)[None])

        def predict(self, pieces):
            return [choose(piece.hidden[-1]) for piece in pieces]

        def commit(self, piece, codes):
            task = piece.task
            task.inbox.popleft()
            task.state.codes, task.state.known = codes, piece.rows.stop + bool(task.inbox)
            task.emit(codes=codes[None])
            if piece.rows.stop == len(rows):
                task.finish()

    oracle, fed, expected = checkpoints.oracle(tiny).model, [], [None]
    for row in rows:
        fed.append(embed(row, expected[-1]))
        expected.append(choose(oracle(inputs_embeds=torch.stack(fed)[None]).last_hidden_state[0, -1]))
    with omni.Pipeline(omni.Graph([source, Talker]), runtime="local") as pipeline:
        for stream in [pipeline.stream(inputs={"pause": pause}) for pause in (0, 0.01)]:
            assert torch.equal(omni.events.collect(list(stream)).outputs["codes"], torch.stack(expected[1:]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pages_in_bfloat16_bear_keys_in_the_hundreds(device):
    noise = torch.Generator().manual_seed(0)
    query, key_value = (torch.randn(40, heads, 64, generator=noise) for heads in (4, 4))
    key_value[:, :2] += 100 * torch.randn(2, 64, generator=noise)  # as the bias of Qwen2's keys does
    query, key_value = query.to(device, torch.bfloat16), key_value.to(device, torch.bfloat16)
    cache = KVCache(1, 1, 2, 64, torch.bfloat16, torch.device(device))
    got = [
        paged_attention(cache, cache.lay_out([(rows, [0, 1])], True), 0, query[rows], key_value[rows])
        for rows in (range(39), range(39, 40))
    ]
    keys, values = key_value.double().transpose(0, 1).chunk(2)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(query.double().transpose(0, 1), keys, values, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(torch.cat(got).double(), expected.transpose(0, 1).flatten(1), atol=0.02, rtol=0.01)
