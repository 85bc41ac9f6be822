import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni.engine.scheduler import Scheduler, Sequence


def advance(scheduler):
    batch = scheduler.schedule()
    spans = [scheduler.span(sequence) for sequence in batch]
    for sequence, span in zip(batch, spans, strict=True):
        sequence.computed = span.stop
        sequence.known = max(sequence.known, min(span.stop + 1, sequence.limit))
    return batch, spans


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 12), st.booleans()), max_size=20),
    st.integers(8, 20),
    st.integers(1, 4),
    st.integers(1, 9),
)
def test_any_mix_finishes_within_its_limits_and_frees_every_block(arrivals, blocks, max_batch, chunk):
    scheduler, live = Scheduler(blocks, 4, max_batch, chunk), []
    while arrivals or live:
        if arrivals:
            prompt, reply, abort_oldest = arrivals.pop()
            if abort_oldest and live:
                scheduler.remove(live.pop(0))
            live.append(Sequence(limit=prompt + reply, known=prompt))
            scheduler.add(live[-1])
        batch, spans = advance(scheduler)
        assert 0 < len(batch) <= max_batch
        assert sum(len(span) for span in spans if len(span) > 1) <= chunk
        assert all(span[0] // chunk == span[-1] // chunk for span in spans)
        owned = [block for sequence in live for block in sequence.blocks]
        assert len(owned) == len(set(owned)) == scheduler.blocks_used
        for sequence in batch:
            assert len(sequence.blocks) == -(-sequence.computed // 4)
            if sequence.computed == sequence.limit:
                scheduler.remove(sequence)
                live.remove(sequence)
    assert scheduler.blocks_used == 0


def test_a_sequence_that_waits_for_input_takes_no_slot():
    scheduler, idle, busy = Scheduler(8, 4, 1, 8), Sequence(limit=8), Sequence(limit=8, known=1)
    scheduler.add(idle)
    scheduler.add(busy)
    assert [advance(scheduler)[0] for _ in range(3)] == [[busy]] * 3
    idle.known = 2
    assert advance(scheduler) == ([idle], [range(2)])


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one():
    scheduler, long, short = Scheduler(99, 4, 8, 8), Sequence(limit=99, known=90), Sequence(limit=9, known=3)
    scheduler.add(long)
    scheduler.add(short)
    assert [advance(scheduler)[0] for _ in range(3)] == [[long], [short], [long, short]]


def test_what_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        Scheduler(2, 4, 1, 8).add(Sequence(limit=9))
