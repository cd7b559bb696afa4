import dataclasses
import itertools
from dataclasses import dataclass

from hypothesis import given
from hypothesis import strategies as st

from batchline.core.scheduling import Batching
from batchline.workers.scheduling.batcher import LOOKAHEAD_BATCHES, Batcher, RunBatch, WakeAt


@dataclass(eq=False)
class Item:
    name: str = ""
    rows: int = 1
    batch_key: str = "shape"
    arrived_s: float = 0.0
    alone: bool = False
    pulled: bool = True
    rank: int = 0
    length: int = 0
    start: int = 0
    count: int = 1
    entries: int = 1
    tenant: str = ""
    turn: float = 0.0

    @property
    def is_split(self):
        return self.start > 0

    def divide(self, cuts):
        each = self.rows // self.count
        return [
            dataclasses.replace(self, name=self.name[a:b], rows=each * (b - a), count=b - a)
            for a, b in itertools.pairwise(cuts)
        ]

    @property
    def padded_shapes(self):
        return [(self.length,)]

    def take(self, rows):
        part = dataclasses.replace(self, rows=rows)
        self.rows, self.start = self.rows - rows, self.start + rows
        return part


def filled(*items, max_rows=4, preferred=(), delay_s=0.0, **more):
    batcher = Batcher(Batching(max_rows, frozenset(preferred), delay_s, **more))
    for item in items:
        batcher.add(item)
    return batcher


def batches(batcher, now_s=0.0, **options):
    names = []
    while isinstance(action := batcher.poll(now_s, **options), RunBatch):
        names.append("".join(item.name for item in action.items))
    return names


def test_rows_are_counted_and_a_request_is_never_split_or_overtaken():
    items = map(Item, "abcdef", [1, 2, 2, 1, 1, 3])
    assert batches(filled(*items)) == ["ab", "cde", "f"]


def test_a_late_arrival_does_not_extend_the_oldest_requests_wait():
    batcher = filled(Item("a"), Item("b", arrived_s=4), delay_s=5)
    assert batcher.poll(4) == WakeAt(5)
    assert batches(batcher, 5) == ["ab"]
    assert batcher.poll(5) is None


def test_a_full_batch_does_not_wait_and_neither_does_one_that_cannot_grow():
    assert batches(filled(Item("a", 3), Item("b", 1), Item("c"), delay_s=5)) == ["ab"]
    assert batches(filled(Item("a", 3), Item("b", 2), delay_s=5)) == ["a"]


def test_the_largest_preferred_size_runs_at_once_and_the_rest_waits():
    batcher = filled(*map(Item, "abcde"), max_rows=8, preferred=(2, 4), delay_s=5)
    assert batches(batcher) == ["abcd"]
    assert batcher.poll(0) == WakeAt(5)


def test_after_the_delay_all_that_fits_runs_together():
    batcher = filled(*map(Item, "abcde"), max_rows=8, preferred=(2, 4), delay_s=5)
    assert batches(batcher, 5) == ["abcde"]


def test_with_no_delay_a_backlog_runs_in_preferred_sizes():
    assert batches(filled(*map(Item, "abcde"), max_rows=8, preferred=(2,))) == ["ab", "cd", "e"]


def test_a_batch_that_overshoots_every_preferred_size_does_not_wait():
    batcher = filled(Item("a", 3), Item("b", 3), max_rows=8, preferred=(4,), delay_s=5)
    assert batches(batcher) == ["ab"]


def test_interleaved_shapes_still_batch_and_the_oldest_goes_first():
    items = [
        Item(name, 1, key, at) for at, (name, key) in enumerate(zip("abcde", "xyxyx", strict=True))
    ]
    assert batches(filled(*items), 9) == ["ace", "bd"]


def test_a_full_batch_of_one_shape_does_not_wait_for_an_older_shape():
    batcher = filled(Item("a", 1, "x"), Item("b", 4, "y", 1), delay_s=5)
    assert batches(batcher, 1) == ["b"]
    assert batches(batcher, 5) == ["a"]


def test_without_dynamic_batching_requests_run_one_at_a_time():
    batcher = Batcher(Batching(8, merges=False))
    assert batcher.wanted() == 1
    batcher.add(Item("a", 3))
    assert batcher.wanted() == 0
    batcher.add(Item("b"))
    assert batches(batcher) == ["a", "b"]


def test_a_suspect_runs_first_and_alone():
    assert batches(filled(Item("a"), Item("b", alone=True), Item("c"))) == ["b", "ac"]


def test_a_drain_does_not_wait_for_the_delay():
    assert batches(filled(Item("a"), delay_s=5), hurry=True) == ["a"]


def test_it_pulls_only_what_fills_one_batch():
    assert filled(max_rows=8).wanted() == 1
    assert filled(Item(), max_rows=8).wanted() == 7
    assert filled(Item(rows=4), max_rows=8).wanted() == 1
    assert filled(Item(rows=8), max_rows=8).wanted() == 0


def test_a_flood_of_steps_does_not_shut_out_the_queue():
    assert filled(*(Item(pulled=False) for _ in range(99))).wanted() > 0


def test_many_different_shapes_are_not_hoarded():
    batcher = filled(*(Item("a", 1, key) for key in range(4 * LOOKAHEAD_BATCHES)), delay_s=5)
    assert batcher.wanted() == 0
    assert batches(batcher) == ["a"]


@given(
    st.lists(st.tuples(st.integers(1, 8), st.sampled_from("xyz"), st.integers(0, 3)), max_size=40),
    st.sets(st.integers(1, 8), max_size=3),
    st.integers(0, 5),
)
def test_every_request_runs_once_in_order_and_in_time(arrivals, preferred, delay_s):
    batcher = filled(max_rows=8, preferred=preferred, delay_s=delay_s)
    added, ran, now_s = [], [], 0

    def run_until(end_s):
        time_s = now_s
        while action := batcher.poll(time_s):
            if isinstance(action, RunBatch):
                assert sum(item.rows for item in action.items) <= 8
                assert len({item.batch_key for item in action.items}) == 1
                assert all(time_s <= item.arrived_s + delay_s for item in action.items)
                ran.extend(action.items)
            elif (time_s := action.time_s) > end_s:
                return

    for rows, key, pause_s in arrivals:
        added.append(Item("", rows, key, now_s))
        batcher.add(added[-1])
        run_until(now_s + pause_s)
        now_s += pause_s
    run_until(float("inf"))
    for key in "xyz":
        assert [i for i in ran if i.batch_key == key] == [i for i in added if i.batch_key == key]


def test_better_ranks_go_first_and_lower_ones_fill_the_batch():
    items = Item("a", rank=4), Item("b", rank=4), Item("c", rank=2), Item("d", rank=3)
    assert batches(filled(*items, max_rows=3)) == ["cda", "b"]


def test_a_full_batch_of_a_low_rank_does_not_stop_it_pulling_a_higher_one():
    batcher = filled(*(Item(rank=4) for _ in range(4)))
    assert (batcher.wanted(2), batcher.wanted(4)) == (4, 0)


def test_a_request_fills_the_open_batch_and_spreads_over_later_ones():
    batcher = filled(Item("a", 3), Item("b", 6), Item("c", 2), splits=True)
    runs = [[(i.name, i.start, i.rows) for i in batcher.poll(0).items] for _ in range(3)]
    assert runs == [[("a", 0, 3), ("b", 0, 1)], [("b", 1, 4)], [("b", 5, 1), ("c", 0, 2)]]
    assert batcher.poll(0) is None


def test_similar_lengths_go_together_and_the_oldest_always_runs():
    lengths = [500, 5, 6, 490, 7, 510, 4]
    items = [Item(name, length=length) for name, length in zip("abcdefg", lengths, strict=True)]
    assert batches(filled(*items, pads=True)) == ["adf", "bceg"]


def test_the_rest_of_a_split_request_is_not_padded_to_a_neighbours_length():
    items = Item("a", 5, length=2), Item("b", length=4)
    assert batches(filled(*items, pads=True, splits=True)) == ["a", "a", "b"]


def test_a_little_padding_is_better_than_another_run():
    assert batches(filled(Item("a", length=3), Item("b", length=17), pads=True)) == ["ab"]


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(1, 300), st.integers(0, 2), st.booleans())),
    st.fixed_dictionaries(
        {name: st.booleans() for name in ("pads", "splits", "merges", "adaptive")}
    ),
    st.sets(st.integers(1, 8), max_size=2),
)
def test_under_any_settings_no_row_is_lost_or_repeated_and_no_batch_is_too_big(
    events, more, preferred
):
    batcher = filled(max_rows=8, preferred=preferred, **more)
    added, ran = {}, {}

    def run_one():
        if action := batcher.poll(0, hurry=True):
            rows = sum(item.rows for item in action.items)
            assert 0 < rows <= 8
            assert more["merges"] or len(action.items) == 1
            for item in action.items:
                ran.setdefault(item.name, []).extend(range(item.start, item.start + item.rows))
            batcher.ran(rows, 0.01, 0)
        return action

    for number, (rows, length, rank, then_run) in enumerate(events):
        added[number] = rows if more["splits"] else min(rows, 8)
        batcher.add(Item(number, added[number], rank=rank, length=length))
        if then_run:
            run_one()
    while run_one():
        pass
    assert ran == {number: list(range(rows)) for number, rows in added.items()}


def test_tenants_take_turns_in_a_batch():
    items = [Item(name, tenant="bulk") for name in "abcdef"] + [Item(n, tenant="x") for n in "XY"]
    assert batches(filled(*items)) == ["aXbY", "cdef"]


def test_a_tenants_old_requests_do_not_hold_up_anothers_of_a_different_shape():
    batcher = filled(*(Item(name, tenant="bulk") for name in "abcdefgh"))
    assert "".join(item.name for item in batcher.poll(9.0).items) == "abcd"
    batcher.add(Item("X", batch_key="other", arrived_s=9.0))
    assert batches(batcher, 9.0) == ["X", "efgh"]
