"""A gRPC connection as a whole: flow control, its limits on memory and time, and stopping."""

from hypothesis import given
from hypothesis import strategies as st

from batchline.gateway.grpc import http2, receive_budget, rpc
from batchline.gateway.grpc.framing import Code
from batchline.gateway.grpc.http2 import IDLE_S, STALL_S, WINDOW_BYTES
from batchline.processes.open_files import MAX_SILENCE_S
from support import says
from support.grpc_wire import LIMIT, Wire, framed
from support.grpc_wire import loop as loop
from support.grpc_wire import wire as wire


def test_the_answers_of_one_turn_are_one_write(wire):
    ids, wire.writes = [wire.call("/echo", framed(b"x")) for _ in range(64)], 0
    wire.settle()
    assert ({wire.replies[each].code for each in ids}, wire.writes) == ({Code.OK}, 1)


def test_any_number_of_resets_cancel_their_calls_and_leave_the_connection_open(wire):
    for _ in range(3):
        ids = [wire.call("/never", framed(b"")) for _ in range(1000)]
        wire.settle()
        assert len(wire.calls.waiting) == 1000
        for each in ids:
            wire.client.reset_stream(each)
        wire.settle()
        assert not wire.calls.waiting
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    assert not wire.goaways


def test_metadata_is_taken_up_to_its_limit(wire):
    assert wire.ask("/echo", framed(b""), note="x" * 60_000).code == Code.OK
    wire.ask("/echo", framed(b""), **{f"n{number}": "x" * 20 for number in range(1200)})
    assert wire.is_closed


def test_a_stream_whose_answers_are_not_read_is_held_back_and_its_neighbours_are_not(wire):
    body = framed(bytes(2**16)) * 100
    wire.unread.add(stream_id := wire.call("/each", body))
    wire.settle()
    assert wire.connection.unsent() + wire.calls.receive_budget.total < 3 * WINDOW_BYTES
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    wire.pass_time(3 * STALL_S)

    wire.unread.clear()
    wire.client.acknowledge_received_data(len(wire.replies[stream_id].data), stream_id)
    wire.settle()
    assert (wire.replies[stream_id].code, wire.replies[stream_id].data == body) == (Code.OK, True)


def test_large_messages_take_turns_once_they_crowd_their_connection(wire, monkeypatch):
    monkeypatch.setattr(receive_budget, "CROWDED_BYTES", WINDOW_BYTES)
    body = framed(bytes(LIMIT))
    first = wire.call("/never", body[: 2 * WINDOW_BYTES], is_last=False)
    wire.settle()
    for _ in range(3):
        wire.call("/never", body)
    wire.settle()
    assert wire.client.queued_body_size() > 3 * (LIMIT - 2 * WINDOW_BYTES)
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    wire.client.send_data(first, body[2 * WINDOW_BYTES :], end_stream=True)
    wire.settle()
    assert (len(wire.calls.waiting), wire.calls.receive_budget.total) == (4, 0)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3), st.booleans()), max_size=20))
def test_however_crowded_a_connection_is_some_message_can_go_on(changes):
    held, states = set(), {}
    crowd = receive_budget.ReceiveBudget(
        lambda each, is_held: (held.add if is_held else held.remove)(each)
    )
    for stream_id, halves, is_busy in changes:
        states[stream_id] = size, _ = halves * receive_budget.CROWDED_BYTES // 2, is_busy
        crowd.update(stream_id, size, is_busy)
        busy = {each for each, (size, is_busy) in states.items() if size and is_busy}
        wanting = {each for each, (size, _) in states.items() if size} - busy
        assert crowd.total == sum(size for size, _ in states.values())
        if crowd.total <= receive_budget.CROWDED_BYTES:
            assert held == busy
        elif wanting:
            assert busy <= held < busy | wanting


def test_a_connection_has_a_bounded_backlog_in_each_direction(wire, monkeypatch):
    monkeypatch.setattr(rpc, "MAX_BACKLOG_BYTES", 2**20)
    body = framed(bytes(2**18))
    wire.unread.update(ids := [wire.call("/echo", body) for _ in range(9)])
    wire.settle()
    says(wire.replies[ids[-1]].details, "answers that its client has not read")
    assert wire.connection.unsent() < 2**20 + len(body)
    replies = [wire.ask("/never", body[:-1], is_last=False) for _ in range(9)]
    assert (replies[0].code, replies[-1].code) == (None, Code.RESOURCE_EXHAUSTED)
    says(replies[-1].details, "unfinished messages")


def test_a_request_may_come_slowly_and_a_stream_may_rest_but_neither_may_stop_halfway(wire):
    body = framed(b"slow")
    slow = wire.call("/echo", is_last=False)
    resting = wire.ask("/each", body, is_last=False)
    waiting = wire.ask("/never", body)
    stalled = [wire.ask(*call, is_last=False) for call in (["/echo"], ["/each", body[:-1]])]
    for byte in body:
        wire.pass_time(STALL_S - 1)
        wire.client.send_data(slow, bytes([byte]))
        wire.settle()
    assert (wire.replies[slow].data, resting.code, waiting.code) == (body, None, None)
    assert [(reply.code, reply.is_closed) for reply in stalled] == [(Code.CANCELLED, True)] * 2


def test_a_request_may_wait_for_its_turn_while_others_fill_the_link(wire):
    last = wire.ask("/echo", is_last=False)
    for _ in range(4):
        wire.ask("/never", framed(bytes(2**17)))
        wire.pass_time(STALL_S)
    wire.settle()
    assert last.code is None
    for _ in range(3):
        wire.client.ping()
        wire.pass_time(STALL_S)
        wire.settle()
    assert last.code == Code.CANCELLED


def test_a_peer_that_reads_nothing_is_read_no_further_and_then_closed(wire):
    wire.call("/echo", framed(b""))
    wire.feed(wire.client.data_to_send())
    wire.is_full = True
    wire.connection.pause_writing()
    for _ in range(3):
        wire.call("/never", framed(bytes(WINDOW_BYTES // 2)))
    wire.feed(wire.client.data_to_send())
    assert (wire.is_paused, wire.is_closed, len(wire.calls.waiting)) == (True, False, 3)
    wire.pass_time(2 * STALL_S + 2)
    assert (wire.is_closed, wire.calls.waiting) == (True, set())


def test_a_connection_that_never_greets_and_one_that_is_idle_are_closed(loop, wire):
    silent = Wire(loop)
    silent.feed(silent.client.data_to_send()[:20])
    silent.pass_time(MAX_SILENCE_S + 1)
    assert silent.is_closed

    wire.pass_time(IDLE_S - 1)
    assert wire.ask("/echo", framed(b"")).code == Code.OK
    wire.pass_time(IDLE_S - 1)
    wire.settle()
    assert not wire.goaways
    for _ in range(3):
        wire.pass_time(STALL_S)
    assert wire.is_closed
    assert wire.hear()
    assert wire.goaways


def test_a_stop_answers_a_call_that_crossed_its_goaway_and_waits_for_it(wire):
    stream_id = wire.call("/never", framed(b""))
    crossing = wire.client.data_to_send()
    wire.connection.wind_down()
    wire.feed(b"")
    wire.feed(crossing)
    wire.settle()
    wire.pass_time(5 * http2._GOAWAY_TIMEOUT_S)
    assert (wire.goaways, wire.has_eof) == ([2**31 - 1, stream_id], False)
    [call] = wire.calls.waiting
    call.send([b"late"], ends_call=True)
    wire.settle()
    assert (wire.replies[stream_id].data, wire.has_eof) == (framed(b"late"), True)
    wire.pass_time(2 * http2._GOAWAY_TIMEOUT_S)
    assert wire.is_closed


def test_a_stop_in_the_turn_of_a_first_read_answers_its_call(loop, wire):
    async def read_and_stop():
        wire.arrive(wire.client.data_to_send())
        wire.connection.wind_down()

    stream_id = wire.call("/echo", framed(b"x"))
    loop.run_until_complete(read_and_stop())
    wire.feed(b"")
    wire.hear()
    assert wire.replies[stream_id].code == Code.OK
