"""An instance's decisions, with no Redis, no model and a clock that the test moves."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchline import Cancelled, DeadlineExceeded, InvalidRequest
from batchline.broker.queue.delivery import NextOwner, QueueDelivery, QueueKind, RankedQueue
from batchline.core.messages import Cost, Result, failure
from batchline.core.scheduling import rank
from batchline.core.tensor import to_array
from batchline.transport.steps import LinkSession, StepRequest
from batchline.workers.scheduling.batcher import RunBatch, WakeAt
from batchline.workers.scheduling.places import Places
from batchline.workers.scheduling.scheduler import InstanceActions, InstanceScheduler, Move
from support.models import config_of, request_of

SHARED, STARTS, OWN = (
    RankedQueue("", kind=kind) for kind in (QueueKind.SHARED, QueueKind.STARTS, QueueKind.OWN)
)
DELAYED = config_of(dynamic_batching={"max_queue_delay_microseconds": 1_000_000})
SPLITTING = config_of(
    max_batch_size=4, dynamic_batching={}, batchline={"split_large_requests": True}
)


class Driver:
    def __init__(self, config):
        self.cancelled = set()
        self.scheduler = InstanceScheduler(config, 1, {}, self.cancelled, lambda task: None)

    def deliver(self, key, rows=((1,),), now_s=0.0, **fields):
        request = request_of({"X": rows}, key=key, **fields)
        delivery = QueueDelivery(request, "queue", b"", 0, False, now_s, key)
        if request.sequence_id:
            delivery.sequence = str(request.sequence_id)
            delivery.sequence_is_ours = not request.sequence_start
        self.scheduler.enqueue(self.scheduler.accept_deliveries([delivery], now_s))
        return delivery

    def echo(self, now_s, compute_s=0.0):
        """Run the batch that is due on a model that returns its input."""
        if isinstance(due := self.scheduler.schedule(now_s), RunBatch):
            results = [Result({"Y": t.inputs["X"]}, cost=Cost(compute_s)) for t in due.items]
            self.scheduler.finish(due.items, results, now_s)
        return due

    def actions(self):
        return self.scheduler.take_actions() or InstanceActions()

    def errors(self):
        outcomes = self.actions().outcomes
        return {origin.token: result.error and type(result.error) for origin, result, _ in outcomes}


def test_what_a_model_returns_after_a_members_deadline_is_not_a_success():
    driver = Driver(config_of(dynamic_batching={}))
    requests = [request_of({"X": [[n]]}, key=f"k{n}", timeout=s) for n, s in enumerate([9, 1, 9])]
    deliveries = [QueueDelivery(each, "queue", b"", 0, False, 0.0, each.key) for each in requests]
    driver.scheduler.enqueue(driver.scheduler.accept_deliveries(deliveries, 0.0))
    [cohort] = driver.scheduler.schedule(0.0).items
    driver.scheduler.finish([cohort], [Result({"Y": cohort.inputs["X"]}, count=3)], 1.5)
    first, late, last = (result for _, result, _ in driver.actions().outcomes)
    assert (type(late.error), late.outputs) == (DeadlineExceeded, {})
    assert [to_array(result.outputs["Y"]).item() for result in (first, last)] == [0, 2]


def test_with_priority_levels_an_instance_takes_one_batch_of_calls_for_each_that_it_runs():
    levels = {"priority_levels": 2, "default_priority_level": 2}
    driver = Driver(config_of(max_batch_size=2, dynamic_batching=levels))
    driver.deliver("call 1", callers=("caller",))
    assert driver.scheduler.capacity.wanted(SHARED) > 0
    driver.deliver("call 2", callers=("caller",))
    assert driver.scheduler.capacity.wanted(SHARED) == 0
    assert driver.scheduler.capacity.wanted(RankedQueue("", rank(1))) > 0

    driver.deliver("urgent", [[1], [2]], priority=1)
    driver.echo(0.0)
    assert driver.errors() == {"urgent": None}
    assert (
        driver.scheduler.capacity.wanted(SHARED) > 0
    )  # Calls that are overtaken hold no retry back.


def test_with_priority_levels_calls_are_still_read_while_no_batch_of_them_is_due():
    levels = {"priority_levels": 2, "default_priority_level": 2}
    waiting = levels | {"max_queue_delay_microseconds": 1_000_000}
    driver = Driver(config_of(max_batch_size=2, dynamic_batching=waiting))
    driver.deliver("short", [[1]], callers=("caller",))
    driver.deliver("long", [[1, 2]], callers=("caller",))
    assert driver.echo(0.0) == WakeAt(1.0)
    assert driver.scheduler.capacity.wanted(SHARED) > 0


def test_a_request_that_runs_again_after_a_crash_has_no_queue_timeout():
    policy = {"default_queue_policy": {"default_timeout_microseconds": 500_000}}
    driver = Driver(config_of(dynamic_batching=policy))
    retried = QueueDelivery(request_of({"X": [[1]]}, key="k"), "queue", b"", 0, True, 0.0, "k")
    driver.scheduler.enqueue(driver.scheduler.accept_deliveries([retried], 2.0))
    driver.scheduler.sweep(2.0)
    driver.echo(2.0)
    assert driver.errors() == {"k": None}


def test_a_waiting_batch_of_a_low_priority_does_not_keep_retries_from_being_read():
    levels = {"priority_levels": 2, "default_priority_level": 2}
    driver = Driver(config_of(max_batch_size=4, dynamic_batching=levels))
    driver.deliver("low", [[1]] * 4)
    assert driver.scheduler.capacity.wanted(SHARED) > 0


@pytest.mark.parametrize("decoupled", [False, True])
def test_an_answer_that_a_stepping_model_gives_after_the_deadline_is_not_a_success(decoupled):
    config = config_of(dynamic_batching={}, model_transaction_policy={"decoupled": decoupled})
    driver = Driver(config)
    driver.scheduler = InstanceScheduler(config, 1, {}, set(), lambda _: None, Places(4, []))
    driver.deliver("k", timeout=1)
    batch = driver.scheduler.schedule(0.0).items
    driver.scheduler.finish(batch, [Result({"Y": batch[0].inputs["X"]})], 1.5)
    assert driver.errors() == {"k": DeadlineExceeded}


def overlaps(config=DELAYED, arrived_s=0.9, duration_s=0.002, is_retry=False):
    """Whether a batch is committed while the next runs, after one that has ended at 1 s."""
    driver = Driver(config)
    driver.deliver("first", [[1]] * 8)
    driver.scheduler.measure(driver.echo(0.998).items, 0.002, 1.0)
    driver.deliver("second", [[1]] * 8, now_s=arrived_s)
    [task] = batch = driver.echo(1.1).items
    task.alone = is_retry
    return driver.scheduler.should_overlap(batch, duration_s)


@pytest.mark.parametrize(
    "change",
    [
        {"arrived_s": 1.1},
        {"duration_s": 0.06},
        {"is_retry": True},
        {"config": config_of(batchline={"max_attempts": 1})},
        {"config": config_of(dynamic_batching={"preserve_ordering": True})},
    ],
)
def test_only_a_short_batch_that_has_waited_and_has_attempts_to_spare_overlaps(change):
    assert (overlaps(), overlaps(**change)) == (True, False)


BATCHING = config_of(max_batch_size=4, dynamic_batching={})
ROOMY = config_of(max_batch_size=32, dynamic_batching={})


def warmed(config=BATCHING, compute_s=1e-4, rows=1, is_busy=True, **fields):
    """After some batches that have ended at 1 s, and have had to wait if the model `is_busy`."""
    driver = Driver(config)
    for _ in range(10):
        driver.deliver("warm-up", [[1]] * rows, now_s=0.0 if is_busy else 1.0, **fields)
        driver.scheduler.measure(driver.echo(1.0, compute_s).items, compute_s, 1.0)
    return driver


def holds(
    config=BATCHING,
    compute_s=1e-4,
    gap_s=1e-4,
    rows=1,
    members=1,
    retry=None,
    is_busy=False,
    **fields,
):
    """For each of six batches of unequal shapes: whether earlier answers are held as it begins."""
    driver, held = warmed(config, compute_s, is_busy=is_busy), []
    for at in range(6):
        request = request_of({"X": [[1] * (at + 1)] * rows}, key=str(at), **fields)
        delivery = QueueDelivery(request, "queue", b"", 0, False, 1 + at / 100, str(at))
        [task] = driver.scheduler.accept_deliveries([delivery] * members, 2.0)
        task.alone = at == retry
        driver.scheduler.enqueue([task])
    for at in range(6):
        batch = driver.scheduler.schedule(2 + at * gap_s).items
        held.append(int(driver.scheduler.series.is_under_way))
        result = Result({}, cost=Cost(compute_s / members))
        driver.scheduler.finish(batch, [result], 2 + (at + 1) * gap_s)
    assert not driver.scheduler.series.is_under_way
    return held


@pytest.mark.parametrize(
    ("change", "held"),
    [
        ({}, [0, 1, 1, 1, 0, 1]),
        ({"rows": 2}, [0, 1, 0, 1, 0, 1]),
        ({"rows": 4, "is_busy": True}, [0, 1, 1, 1, 0, 1]),  # Four batches' rows.
        ({"config": ROOMY, "members": 8}, [0, 1, 0, 1, 0, 1]),  # Sixteen requests.
        ({"gap_s": 0.0008}, [0, 1, 1, 0, 1, 1]),
        ({"retry": 5}, [0, 0, 1, 1, 1, 0]),  # A retry goes first.
    ],
)
def test_a_series_ends_with_its_requests_rows_or_time_and_leaves_out_retries(change, held):
    assert holds(**change) == held


@pytest.mark.parametrize(
    "change",
    [
        {"compute_s": 0.001},
        {"gap_s": 0.3},  # As when calls fail slowly, and so report no cost.
        {"callers": ("an instance",)},
        {"timeout": 60},
        {"tenant": "t"},
        {"config": config_of(dynamic_batching={"preserve_ordering": True})},
        {"config": config_of(dynamic_batching={"preferred_batch_size": [2]})},
        {"config": config_of(dynamic_batching={}, batchline={"max_attempts": 1})},
        {"config": config_of(dynamic_batching={"priority_levels": 2, "default_priority_level": 1})},
    ],
)
def test_some_answers_never_wait_for_another_batch(change):
    assert not any(holds(**change))


POLICY = {"default_queue_policy": {"max_queue_size": 9}}


@pytest.mark.parametrize(
    ("change", "batches"),
    [
        ({}, 4),
        ({"config": ROOMY, "rows": 4}, 4),
        ({"config": ROOMY, "rows": 3}, 1),
        ({"is_busy": False}, 1),
        ({"compute_s": 0.001}, 1),
        ({"timeout": 60}, 1),
        ({"tenant": "t"}, 1),
        ({"config": SPLITTING}, 1),
        ({"config": config_of(dynamic_batching={"preserve_ordering": True})}, 1),
        ({"config": config_of(dynamic_batching=POLICY)}, 1),
        ({"config": config_of(dynamic_batching={}, batchline={"pad": {"X": 0}})}, 1),
    ],
)
def test_a_light_and_busy_model_takes_several_batches_if_each_has_few_requests(change, batches):
    scheduler, rows = warmed(**change).scheduler, change.get("config", BATCHING).max_batch_size
    assert scheduler.capacity.depth.batches == batches
    assert (scheduler.capacity.batch_rows, scheduler.capacity.credit_rows()) == (
        rows,
        2 * batches * rows,
    )


def test_a_batch_of_many_requests_neither_ends_the_depth_nor_prolongs_it():
    driver = warmed(ROOMY, rows=4)
    driver.deliver("one row", now_s=0.0)
    driver.echo(1.01, 1e-4)
    assert (driver.scheduler.tend(1.01), driver.scheduler.capacity.depth.batches) == (1.05, 4)


def test_a_model_with_no_batching_reads_one_entry_at_a_time():
    assert warmed(config_of()).scheduler.capacity.depth.batches == 1


def test_an_idle_instance_takes_one_batch_at_a_time_again():
    scheduler = warmed().scheduler
    assert (scheduler.tend(1.04), scheduler.capacity.credit_rows()) == (1.05, 32)
    assert (scheduler.tend(1.05), scheduler.capacity.credit_rows()) == (math.inf, 8)


@pytest.mark.parametrize(("duration_s", "given_back"), [(0.01, []), (0.06, ["b", "c"])])
def test_what_was_taken_for_a_light_model_goes_back_after_a_long_batch(duration_s, given_back):
    driver = warmed()
    for key in "abc":
        driver.deliver(key, [[1]] * 4)
    driver.scheduler.measure(driver.echo(1.0, duration_s).items, duration_s, 1.0 + duration_s)
    moves = [(delivery.token, why) for delivery, why in driver.actions().moves]
    assert moves == [(key, Move.SLOW) for key in given_back]
    assert (bool(driver.scheduler.batcher), driver.scheduler.capacity.credit_rows()) == (
        not given_back,
        8,
    )


@pytest.mark.parametrize("fields", [{"version": 1}, {"tenant": "t"}, {"callers": ("a caller",)}])
def test_a_request_that_would_lose_its_place_does_not_go_back(fields):
    driver = warmed()
    driver.deliver("slow", [[1]] * 4)
    driver.deliver("held", [[1]] * 4, **fields)
    driver.scheduler.measure(driver.echo(1.0, 0.06).items, 0.06, 1.06)
    assert (driver.actions().moves, bool(driver.scheduler.batcher)) == ([], True)


def test_a_bad_request_is_refused_at_once_and_its_neighbours_wait_for_their_batch():
    driver = Driver(DELAYED)
    driver.deliver("good")
    driver.deliver("bad", [[1]] * 9)
    assert driver.errors() == {"bad": InvalidRequest}
    assert driver.echo(0.5) == WakeAt(1.0)
    driver.echo(1.0)
    assert driver.errors() == {"good": None}
    assert not driver.scheduler.has_work


def test_what_is_late_or_cancelled_leaves_before_it_runs():
    driver = Driver(DELAYED)
    for key, timeout in (("late", 0.2), ("patient", 9), ("unwanted", None)):
        driver.deliver(key, timeout=timeout)
    assert driver.scheduler.tend(0.0) < 0.2
    driver.cancelled.add("unwanted")
    driver.scheduler.sweep(0.2)
    assert driver.errors() == {"late": DeadlineExceeded, "unwanted": Cancelled}
    assert [task.request.key for task in driver.echo(1.0).items] == ["patient"]
    assert driver.scheduler.tend(1.0) == math.inf


def test_the_steps_of_a_link_that_has_ended_are_dropped():
    driver, link = Driver(DELAYED), LinkSession("coordinator")
    step = StepRequest(7, 0, 0.0, None, None, None, request_of({"X": [[1]]}))
    driver.scheduler.enqueue(driver.scheduler.accept_steps(link, [step], 0.0))
    link.over = True
    driver.scheduler.sweep(0.0)
    [(origin, result, _)] = driver.actions().outcomes
    assert (origin.step_id, type(result.error), driver.echo(9.0)) == (7, Cancelled, None)


def test_requests_that_belong_elsewhere_are_moved_and_not_answered():
    policy = {"timeout_action": "DELAY", "default_timeout_microseconds": 1000}
    driver = Driver(config_of(dynamic_batching={"default_queue_policy": policy}))
    pinned, overdue = driver.deliver("pinned", version=2), driver.deliver("overdue")
    driver.scheduler.sweep(1.0)
    moves = [(pinned, Move.OTHER_VERSION), (overdue, Move.LATE)]
    assert driver.actions() == InstanceActions([], moves)


def test_a_sequence_keeps_its_slot_until_it_ends_even_in_a_drain():
    driver = Driver(config_of(max_batch_size=1, sequence_batching={}))
    scheduler = driver.scheduler
    first = driver.deliver("first", sequence_id=1, sequence_start=True)
    second = driver.deliver("second", sequence_id=2, sequence_start=True)
    driver.echo(0.0)
    assert driver.actions().moves == [(second, Move.NO_SLOT)]
    assert (first.next_owner, scheduler.capacity.wanted(STARTS)) == (NextOwner.THIS_CONSUMER, 0)
    scheduler.capacity.draining = True
    assert (
        scheduler.capacity.wanted(SHARED),
        scheduler.capacity.wanted(OWN),
        scheduler.has_work,
    ) == (0, 2, True)
    driver.deliver("last", sequence_id=1, sequence_end=True)
    driver.echo(0.0)
    assert (driver.errors(), scheduler.has_work) == ({"last": None}, False)


def test_sequences_expire_in_the_order_of_their_last_answers_and_never_with_a_request_here():
    batching = {"oldest": {"max_candidate_sequences": 4}, "max_sequence_idle_microseconds": 10**7}
    driver = Driver(config_of(sequence_batching=batching))
    sequences = driver.scheduler.sequences
    for now_s, number, start in [(0.0, 1, True), (1.0, 2, True), (2.0, 3, True), (3.0, 1, False)]:
        driver.deliver(f"k{now_s}", now_s=now_s, sequence_id=number, sequence_start=start)
        driver.echo(now_s)
    assert (driver.scheduler.tend(3.0), sequences.expired(12.5)) == (11.0, ["2", "3"])

    driver.deliver("waiting", now_s=4.0, sequence_id=2)
    sequences.start_idle_timer("3", 5.0)
    assert (driver.scheduler.tend(5.0), sequences.expired(99.0)) == (13.0, ["1", "3"])


def test_a_sequence_keeps_its_row_when_its_neighbour_may_not_start():
    driver = Driver(config_of(max_batch_size=2, sequence_batching={}))
    stopped = driver.deliver("stopped", sequence_id=1, sequence_start=True)
    driver.deliver("kept", sequence_id=2, sequence_start=True)
    batch = driver.scheduler.schedule(0.0).items
    left = driver.scheduler.answer_stopped(batch, {stopped: failure(Cancelled())}, 0.0)
    assert [(task.filler, task.request.key) for task in left] == [(True, ""), (False, "kept")]
    assert driver.errors() == {"stopped": Cancelled}


def test_one_of_several_instances_reads_starts_one_at_a_time_until_its_batch_is_full():
    oldest = {"oldest": {"max_candidate_sequences": 9}}
    driver = Driver(config_of(max_batch_size=2, sequence_batching=oldest))
    capacity, wanted = driver.scheduler.capacity, []
    for number in range(1, 5):
        wanted.append(capacity.wanted(STARTS))
        driver.deliver(f"k{number}", sequence_id=number, sequence_start=True)
    assert wanted == [1, 1, 0, 0]
    driver.echo(0.0)
    assert (driver.scheduler.batcher.is_full(), capacity.wanted(STARTS)) == (True, 1)
    capacity.is_one_of_several = False
    assert capacity.wanted(STARTS) == 5


@pytest.mark.parametrize(("duration_s", "credit"), [(0.0001, 8), (0.002, 8), (0.01, 2), (0.1, 1)])
def test_only_a_quick_model_with_no_batcher_is_sent_steps_ahead(duration_s, credit):
    driver = Driver(
        config_of(max_batch_size=0, inputs=[{"name": "X", "data_type": "INT32", "dims": [1, 1]}])
    )
    assert driver.scheduler.capacity.credit_rows() == 1
    for _ in range(20):
        driver.deliver("k")
        driver.scheduler.measure(driver.echo(0.0, duration_s).items, duration_s, 0.0)
    assert driver.scheduler.capacity.credit_rows() == credit
    assert driver.scheduler.capacity.batch_rows == (4 if duration_s < 0.0005 else 1)
    driver.scheduler.capacity.draining = True
    assert driver.scheduler.capacity.credit_rows() == 0


@given(st.lists(st.sampled_from(["run", "cancel"]) | st.integers(1, 11), max_size=40))
def test_each_request_gets_its_own_rows_once_however_it_is_split_or_cancelled(events):
    driver, sent, outcomes = Driver(SPLITTING), {}, []
    for number, event in enumerate([*events, *["run"] * 120]):
        if event == "run":
            driver.echo(0.0)
        elif event != "cancel":
            sent[str(number)] = [[100 * number + row] for row in range(event)]
            driver.deliver(str(number), sent[str(number)])
        elif waiting := sent.keys() - {origin.token for origin, _, _ in outcomes}:
            driver.cancelled.add(min(waiting))
            driver.scheduler.sweep(0.0)
        outcomes += driver.actions().outcomes
    assert sorted(origin.token for origin, _, _ in outcomes) == sorted(sent)
    for origin, result, _ in outcomes:
        if origin.token in driver.cancelled:
            assert isinstance(result.error, Cancelled)
        else:
            assert to_array(result.outputs["Y"]).tolist() == sent[origin.token]


def test_a_start_that_comes_back_keeps_its_sequence_whatever_becomes_of_its_first_copy():
    driver = Driver(config_of(sequence_batching={"oldest": {"max_candidate_sequences": 4}}))
    stale = driver.deliver("start", sequence_id=1, sequence_start=True)
    batch = driver.scheduler.schedule(0.0).items
    fresh = driver.deliver("start", sequence_id=1, sequence_start=True)
    driver.scheduler.answer_stopped(batch, {stale: failure(Cancelled())}, 0.0)
    driver.echo(0.0)
    assert fresh.next_owner is NextOwner.THIS_CONSUMER
    driver.deliver("next", sequence_id=1)
    driver.echo(0.0)
    assert driver.errors() == {"start": None, "next": None}


def test_a_copy_that_was_taken_back_does_not_run_after_its_sequence_has_moved_on():
    driver = Driver(config_of(sequence_batching={"oldest": {"max_candidate_sequences": 4}}))
    stale = driver.deliver("start", sequence_id=1, sequence_start=True)
    fresh = driver.deliver("start", sequence_id=1, sequence_start=True)
    assert [task.origin for task in driver.echo(0.0).items] == [fresh]
    answered = {origin: result.error is None for origin, result, _ in driver.actions().outcomes}
    assert (answered, driver.echo(0.0)) == ({stale: False, fresh: True}, None)


def test_the_rest_of_a_failed_split_request_is_no_sign_of_overload():
    driver = Driver(SPLITTING)
    scheduler = driver.scheduler
    for now_s in range(1, 6):
        driver.deliver(f"slow {now_s}", now_s=now_s - 1.0)
        scheduler.measure(driver.echo(now_s).items, 1.0, now_s)
    driver.actions()
    driver.deliver("bad", [[1]] * 8, now_s=5.0, timeout=60)
    scheduler.finish(scheduler.schedule(5.0).items, [failure(InvalidRequest("no"))], 5.0)
    scheduler.sweep(5.0)
    driver.deliver("quick", now_s=5.0, timeout=1)
    scheduler.sweep(5.3)
    driver.echo(5.3)
    assert driver.errors() == {"bad": InvalidRequest, "quick": None}
