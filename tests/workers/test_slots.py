"""The direct strategy's batcher, as a state machine."""

from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from batchline.core.scheduling import Batching, Sequencing
from batchline.workers.scheduling.slot_batcher import SlotBatcher


@dataclass(eq=False)
class Item:
    slot: int
    batch_key: str
    arrived_s: float
    alone: bool

    def slot_filler(self):
        return None


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("xy"), st.booleans(), st.booleans())))
def test_each_request_runs_once_in_its_own_row_and_only_with_equal_shapes(events):
    batcher = SlotBatcher(Batching(4), Sequencing(True, 4, 1.0, 0.0, (), ()))
    waiting = {}

    def run_one(now_s):
        oldest = min(waiting.values(), key=lambda item: item.arrived_s)
        batch = batcher.poll(now_s).items
        assert oldest in batch
        assert batch[-1] is not None
        running = list(filter(None, batch))
        assert len(running) == 1 or not any(item.alone for item in running)
        for row, item in enumerate(batch):
            if item is not None:
                assert (waiting.pop(row), item.batch_key) == (item, oldest.batch_key)

    for now_s, (slot, key, alone, then_run) in enumerate(events):
        if slot not in waiting:
            batcher.add(waiting.setdefault(slot, Item(slot, key, now_s, alone)))
        if then_run:
            run_one(now_s)
    while waiting:
        run_one(len(events))
    assert batcher.poll(len(events)) is None
