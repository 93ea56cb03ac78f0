import threading

import numpy as np
import pytest

from headrace.features.disaggregation.peer_messages import Offer
from headrace.features.disaggregation.transport_events import ConnectionLost, PagesSent, Received
from tests.support.server import TIMEOUT


class Pair:
    def __init__(self, end):
        self.prefill, self.decode = end(port=0), end()
        self.prefill.pool.fill()
        self._here, self._there = self.decode.connect_to(self.prefill)

    def expect(self, *groups, transfer=7):
        return self.decode.transport.receive_pages(self._here, transfer, *groups)

    def send(self, first, pages, tokens=None, transfer=7, group=0):
        return self.prefill.transport.send_pages(self._there, transfer, first, pages, tokens or 16 * len(pages), group)

    def say(self, transfer=7):
        self.prefill.transport.send(self._there, Offer(transfer))

    def settle(self):
        self.say()
        assert self.decode.next(Received).message == Offer(7)

    def written(self):
        return np.flatnonzero(self.decode.pool.pages.any(axis=(1, 2))).tolist()

    def equal(self, sources, destinations):
        return np.array_equal(self.prefill.pool.pages[sources], self.decode.pool.pages[destinations])


@pytest.fixture
def pair(end):
    return Pair(end)


def test_pages_land_in_bounded_frames_before_the_message_that_follows_them(pair):
    sources, destinations = list(range(40, 29, -1)), list(range(1, 23, 2))
    receiver = pair.expect(destinations)
    pair.send(0, sources[:2])
    pair.send(2, sources[2:], tokens=8 * 16 + 5)
    pair.settle()
    assert receiver.received_pages == 11 and pair.written() == destinations and pair.equal(sources, destinations)
    assert [(len(pages), tokens) for pages, tokens in pair.prefill.pool.reads] == [(2, 32), (4, 64), (4, 64), (1, 5)]
    sent = [pair.prefill.next(PagesSent) for _ in range(2)]
    assert [(each.transfer, each.first, each.count) for each in sent] == [(7, 0, 2), (7, 2, 9)]


def test_window_pages_follow_the_others_and_land_only_in_their_own_pool(pair):
    pair.prefill.window_pool.fill()
    receiver, window = pair.expect([3, 4], [9, 8]), pair.decode.window_pool.pages
    pair.send(0, [0], group=1)
    pair.send(2, [0], group=1)
    pair.send(0, [0, 1, 2])
    pair.settle()
    assert (receiver.received_pages, pair.written(), window.any()) == (2, [3, 4], False)
    pair.send(2, [5, 6, 7], group=1)
    pair.settle()
    assert receiver.received_pages == 4 and np.flatnonzero(window.any(axis=(1, 2))).tolist() == [8, 9]
    assert np.array_equal(window[[9, 8]], pair.prefill.window_pool.pages[[5, 6]])


def test_a_sender_reaches_only_its_receiver_and_leaves_no_gap(pair):
    receiver = pair.expect([3, 4])
    pair.send(0, [0], transfer=8)
    pair.send(1, [0])
    pair.settle()
    assert (receiver.received_pages, pair.written()) == (0, [])
    pair.send(0, list(range(9)))
    pair.settle()
    assert (receiver.received_pages, pair.written()) == (2, [3, 4])


def test_starting_again_forgets_the_later_pages(pair):
    receiver = pair.expect([0, 1, 2])
    pair.send(0, [0, 1, 2])
    pair.send(0, [9])
    pair.settle()
    assert receiver.received_pages == 1 and pair.equal([9], [0])


def test_a_long_transfer_holds_up_no_other(pair):
    pair.prefill.pool.may_go_on.clear()
    for transfer, count in (1, 40), (2, 1):
        pair.send(0, list(range(count)), transfer=transfer)
        pair.say(transfer)
    pair.prefill.pool.may_go_on.set()
    assert [pair.decode.next(Received).message for _ in range(2)] == [Offer(2), Offer(1)]


def revoke_during_a_copy(pool, copy):
    assert pool.touched.wait(TIMEOUT)
    revoking = threading.Thread(target=copy.revoke)
    revoking.start()
    revoking.join(0.1)
    assert revoking.is_alive(), "the pages were given back in the middle of a copy"
    pool.may_go_on.set()
    revoking.join()


def test_nothing_is_written_once_a_receiver_is_revoked(pair):
    pair.decode.pool.may_go_on.clear()
    receiver = pair.expect(list(range(64)))
    pair.send(0, list(range(32)))
    revoke_during_a_copy(pair.decode.pool, receiver)
    pair.decode.pool.pages[:] = 0
    pair.send(32, list(range(32)))
    pair.send(0, list(range(8)))
    pair.settle()
    assert pair.written() == []


def test_nothing_is_read_once_a_sender_is_revoked(pair):
    pool = pair.prefill.pool
    pool.may_go_on.clear()
    first, second = pair.send(0, [0]), pair.send(1, [1])
    second.revoke()
    revoke_during_a_copy(pool, first)
    pair.settle()
    assert pool.reads == [([0], 16)]


def test_closing_delivers_what_is_queued(pair):
    receiver = pair.expect(list(range(16)))
    pair.send(0, list(range(16)))
    pair.say()
    pair.prefill.transport.close()
    assert "has closed the connection" in pair.decode.next(ConnectionLost).cause
    assert pair.decode.next(Received).message == Offer(7) and receiver.received_pages == 16


def test_a_failing_copy_ends_its_connection_alone(pair):
    pair.expect([1000])
    pair.send(0, [0])
    assert "IndexError" in pair.decode.next(ConnectionLost).cause
    pair.prefill.next(ConnectionLost)
    pair.decode.connect_to(pair.prefill)
