import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni.engine.scheduling.local import StateBlocks, WindowBlocks
from omni.engine.scheduling.scheduler import MAX_OVERTAKEN, Scheduler
from omni.engine.scheduling.sequence import UNLIMITED, SequenceState

SIZE = 4


def advance(scheduler, compute=lambda sequence, span: None):
    batch = scheduler.schedule()
    spans = [scheduler.span(sequence) for sequence in batch]
    for sequence, span in zip(batch, spans, strict=True):
        compute(sequence, span)
        scheduler.advance(sequence, span)
        sequence.known = max(sequence.known, min(span.stop + 1, sequence.limit))
    return batch, spans


class Simulation:
    """Each slot of a pretend cache holds all the tokens that led to it, so a wrong or stale block shows."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.slots = {}
        self.tokens = {}

    def add(self, topic, prompt, reply, width, priority=0):
        branches = {branch: [] for branch in range(width)} if width > 1 else {}
        sequence = SequenceState(
            limit=prompt + reply, known=prompt, fork=(prompt - 1) // SIZE * SIZE, branches=branches
        )
        sequence.priority = priority
        tokens = {
            branch: [row // 6 and topic for row in range(prompt)] + [10 + branch] * reply for branch in range(width)
        }
        sequence.content = lambda rows: bytes(tokens[0][rows.start : rows.stop])
        try:
            self.scheduler.add(sequence)
            self.tokens[sequence] = tokens
        except ValueError:
            assert width > 1

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.tokens[sequence]

    def use_local_blocks(self, sequence, span):
        local = self.scheduler.local
        for branch in sequence.tables(span) if local else ():
            tokens = self.tokens[sequence][branch]
            table = local.table_of(sequence, span, branch)
            if isinstance(local, StateBlocks):
                assert self.slots.get(table[0], []) == tokens[: span.start]
                self.slots[table[1]] = tokens[: span.stop]
                continue
            for row in range(max(0, span.start - local.window + 1), span.stop):
                slot = ("local", table[row // SIZE], row % SIZE)
                if row in span:
                    self.slots[slot] = tokens[: row + 1]
                assert self.slots[slot] == tokens[: row + 1]

    def step(self):
        scheduler = self.scheduler
        oldest = next(iter(self.scheduler.running or self.tokens))
        before = oldest.computed
        batch, spans = advance(scheduler, self.use_local_blocks)
        assert batch
        assert oldest.computed >= before
        tables = [sequence.tables(span) for sequence, span in zip(batch, spans, strict=True)]
        assert sum(map(len, tables)) <= scheduler.max_batch or len(batch) == 1
        prefills = [len(span) * len(table) for span, table in zip(spans, tables, strict=True) if len(span) > 1]
        assert sum(prefills) <= scheduler.prefill_chunk or len(prefills) == 1
        for sequence, span, table in zip(batch, spans, tables, strict=True):
            for branch, blocks in table.items():
                for row in range(span.stop):
                    slot = (blocks[row // SIZE], row % SIZE)
                    history = self.tokens[sequence][branch][: row + 1]
                    if row in span:
                        self.slots[slot] = history
                    assert self.slots[slot] == history
        held = {block for each in self.tokens for own in [each.blocks, *each.branches.values()] for block in own}
        assert len(held) == scheduler.blocks_used
        assert held <= set(range(scheduler.blocks))
        for sequence in batch:
            if sequence.computed == sequence.limit:
                self.remove(sequence)


ARRIVAL = st.tuples(
    st.integers(1, 2), st.integers(1, 20), st.integers(0, 12), st.sampled_from([1, 1, 1, 2, 3]), st.integers(-1, 1)
)


@settings(max_examples=600)
@given(
    st.lists(st.tuples(ARRIVAL, st.none() | st.integers(0, 9), st.integers(0, 3)), max_size=20),
    st.builds(
        Scheduler,
        st.integers(8, 16),
        st.just(SIZE),
        st.integers(1, 4),
        st.integers(1, 9),
        st.just(UNLIMITED) | st.integers(0, 9),
        st.booleans(),
        local=st.none()
        | st.builds(WindowBlocks, st.integers(8, 16), st.just(SIZE), st.integers(1, 12))
        | st.builds(StateBlocks, st.integers(2, 10), st.just(SIZE)),
    ),
)
def test_any_mix_reads_its_own_rows_finishes_and_frees_every_block(arrivals, scheduler):
    simulation = Simulation(scheduler)
    for arrival, aborted, steps in arrivals:
        if aborted is not None and aborted < len(simulation.tokens):
            simulation.remove(list(simulation.tokens)[aborted])
        simulation.add(*arrival)
        for _ in range(steps):
            if simulation.tokens:
                simulation.step()
    for _ in range(20 * 32 * 20):
        if simulation.tokens:
            simulation.step()
    assert not simulation.tokens
    assert scheduler.blocks_used == 0
    assert not scheduler.local or scheduler.local.pool.available == scheduler.local.count
    assert scheduler.reserve < UNLIMITED or not scheduler.pauses


@pytest.mark.parametrize(("reserve", "together", "pauses"), [(UNLIMITED, 1, 0), (0, 4, 3)])
def test_overcommitting_packs_more_and_pauses_the_youngest(reserve, together, pauses):
    simulation = Simulation(Scheduler(8, SIZE, 8, 32, reserve, prefix_cache=False))
    for _ in range(4):
        simulation.add(1, 2, 30, 1)
    first = next(iter(simulation.tokens))
    simulation.step()
    assert len(simulation.scheduler.running) == together
    while first in simulation.tokens:
        simulation.step()
    assert simulation.scheduler.pauses == pauses


def test_requests_that_come_together_share_their_prefix():
    simulation = Simulation(Scheduler(99, SIZE, 8, 8))
    simulation.add(1, 41, 1, 1)
    simulation.add(1, 41, 1, 1)
    sequences = list(simulation.tokens)
    while simulation.tokens:
        simulation.step()
    assert sum(sequence.reused for sequence in sequences) == 40


def test_a_sequence_that_waits_for_input_takes_no_slot():
    scheduler = Scheduler(8, 4, 1, 8)
    idle = SequenceState(limit=8)
    busy = SequenceState(limit=8, known=1)
    scheduler.add(idle)
    scheduler.add(busy)
    assert [advance(scheduler)[0] for _ in range(3)] == [[busy]] * 3
    idle.known = 2
    scheduler.update(idle)
    assert advance(scheduler) == ([idle], [range(2)])


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one():
    scheduler = Scheduler(99, 4, 8, 8)
    long = SequenceState(limit=99, known=90)
    short = SequenceState(limit=9, known=3)
    scheduler.add(long)
    scheduler.add(short)
    assert [advance(scheduler)[0] for _ in range(3)] == [[long], [short], [long, short]]


def test_what_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        Scheduler(2, 4, 1, 8).add(SequenceState(limit=9))


def test_those_that_yield_decode_beside_an_urgent_one_but_read_no_prompt():
    scheduler = Scheduler(99, 4, 8, 64)
    rider = SequenceState(limit=9, known=1, priority=-1)
    prompt = SequenceState(limit=9, known=5, priority=-1)
    urgent = SequenceState(limit=9, known=3, priority=1)
    for sequence in (rider, prompt, urgent):
        scheduler.add(sequence)
    assert advance(scheduler)[0] == [urgent, rider]
    scheduler.remove(urgent)
    assert advance(scheduler)[0] == [rider, prompt]


def test_the_first_in_line_is_overtaken_only_so_often():
    scheduler = Scheduler(1, 4, 8, 8)
    patient = SequenceState(limit=4, known=1, priority=-1)
    order = []
    scheduler.add(patient)
    for _ in range(20):
        scheduler.add(SequenceState(limit=4, known=1, priority=1))
        order += scheduler.schedule()
        scheduler.remove(order[-1])
    assert order.index(patient) == MAX_OVERTAKEN


def test_a_step_looks_at_few_of_a_crowd_of_prompts_and_finds_a_decode_behind_them(monkeypatch):
    scheduler = Scheduler(9999, 4, 4, 8)
    decoding = SequenceState(limit=9, known=1)
    prompts = [SequenceState(limit=9, known=8) for _ in range(1000)]
    for sequence in [*prompts, decoding]:
        scheduler.add(sequence)
    assert advance(scheduler)[0] == [prompts[0], decoding]
    looked = set()
    span = scheduler.span
    monkeypatch.setattr(scheduler, "span", lambda sequence: looked.add(sequence) or span(sequence))
    assert advance(scheduler)[0] == [*prompts[:2], decoding]
    assert len(looked) < 50


def test_those_that_fit_pass_one_that_does_not_but_only_so_often():
    scheduler = Scheduler(10, 4, 8, 8)
    long, waiting = (SequenceState(limit=32, known=1) for _ in range(2))
    scheduler.add(long)
    scheduler.add(waiting)
    passed = []
    for _ in range(MAX_OVERTAKEN + 2):
        scheduler.add(short := SequenceState(limit=4, known=1))
        passed.append(short in scheduler.schedule())
        scheduler.remove(short)
    assert passed == [True] * MAX_OVERTAKEN + [False] * 2
    scheduler.remove(long)
    assert scheduler.schedule() == [waiting]


def test_with_a_reserve_long_replies_are_admitted_as_if_they_were_short():
    scheduler = Scheduler(12, 4, 8, 32, reserve=8)
    for _ in range(5):
        scheduler.add(SequenceState(limit=48, known=4))
    assert len(scheduler.schedule()) == 4


def test_a_full_cache_pauses_background_work_before_an_urgent_reply():
    scheduler = Scheduler(6, 4, 8, 32, reserve=0)
    oldest, background, urgent = (SequenceState(limit=24, known=1) for _ in range(3))
    for sequence in (oldest, background, urgent):
        scheduler.add(sequence)
    advance(scheduler)
    urgent.priority = 1
    while not scheduler.pauses:
        batch, _ = advance(scheduler)
    assert batch == [oldest, urgent]


def test_chunks_halve_as_the_context_doubles():
    scheduler = Scheduler(100, SIZE, 4, 16, whole_chunks=32)
    scheduler.add(sequence := SequenceState(limit=120, known=120))
    lengths = []
    while sequence.computed < 120:
        lengths += map(len, advance(scheduler)[1])
    assert lengths == [16] * 2 + [8] * 8 + [4] * 6


@pytest.mark.parametrize(("priority", "steps"), [(0, 4), (-1, 1)])
def test_a_long_prompt_leaves_steps_to_a_reply_that_is_not_in_the_background(priority, steps):
    scheduler = Scheduler(100, SIZE, 4, 16, step_cost=4)
    scheduler.add(reply := SequenceState(limit=200, known=1, priority=priority))
    scheduler.add(prompt := SequenceState(limit=160, known=160))
    batches = [advance(scheduler)[0] for _ in range(9)]
    assert all(reply in batch for batch in batches)
    assert [at for at, batch in enumerate(batches) if prompt in batch][1:3] == [1, 1 + steps]
