"""A fake network behind the `Transport` interface. It moves frames only when told to, and copies fake KV pages."""

import math
from collections import deque
from itertools import count

import msgspec

from headrace.core.step import PAGE_TOKENS
from headrace.features.disaggregation.peer_messages import Ask, PeerMessage
from headrace.features.disaggregation.transport_events import ConnectionLost, PagesSent, Received

LINK_LOST = "The link to the peer was lost."
BACKLOG = 8  # messages, which on the slowest network take seconds
PAGE_BYTES = 100
SILENT_TICKS = 20  # until each end of a silent link gives up
MAX_FRAMES_IN_FLIGHT = 4  # frames that have left and not arrived

_DECODER = msgspec.msgpack.Decoder(PeerMessage)


class FakeCopy:
    """Like a real copy, this knows only page numbers, and goes on until it is revoked."""

    def __init__(self, transport, groups, first=0, tokens=0):
        self.pages = [(group, page) for group, pages in groups for page in pages]
        self.first, self.tokens = first, tokens
        self.taken = self.received_pages = 0
        self.revoked = False
        self._holders = transport.lists.holders

    def revoke(self):
        self.revoked = True

    def page(self, index):
        allocations = [req.allocation for req in self._holders() if self in req.allocation.copies]
        group, page = self.pages[index]
        held = allocations and allocations[0].groups[group].held
        assert page in held, "a copy touched a page that its request had given up"
        return self.pages[index]


class End:
    """One worker's end of a link. Each transfer stays in order, but may overtake another."""

    def __init__(self, transport):
        self.transport, self.number = transport, next(transport.numbers)
        self.other = None
        self.silent_for = None
        self.messages, self.turns, self.on_the_wire, self.landings = deque(), {}, deque(), {}
        transport.ends[self.number] = self

    @property
    def is_quiet(self):
        return self.silent_for is None and not (self.messages or self.turns or self.on_the_wire)

    def carries_ask(self, room):
        sent = [_DECODER.decode(data) for transfer, _, data in self.on_the_wire if transfer is None]
        return any(isinstance(each, Ask) and each.room == room for each in (*self.messages, *sent))

    def pump(self):
        """Delivers one frame, and sends more until `MAX_FRAMES_IN_FLIGHT` are on the wire."""
        if self.silent_for is None:
            if self.on_the_wire:
                self.other.receive(*self.on_the_wire.popleft())
            while len(self.on_the_wire) < MAX_FRAMES_IN_FLIGHT and (self.messages or self.turns):
                self._send()

    def receive(self, transfer, index, data):
        if transfer is None:
            self.transport.events.append(Received(self.number, _DECODER.decode(data)))
        elif (landing := self.landings.get(transfer)) and not landing.revoked and index <= landing.received_pages:
            self.transport.runner.write_page(*landing.page(index), data)
            landing.received_pages = index + 1

    def lose(self):
        del self.transport.ends[self.number]
        self.transport.events.append(ConnectionLost(self.number, LINK_LOST))

    def _send(self):
        if self.messages:
            self.on_the_wire.append((None, None, msgspec.msgpack.encode(self.messages.popleft())))
            return
        queue = self.turns.pop(transfer := next(iter(self.turns)))
        if not (copy := queue[0]).revoked:
            data = self.transport.runner.read_page(*copy.page(copy.taken), copy.tokens - copy.taken * PAGE_TOKENS)
            self.on_the_wire.append((transfer, copy.first + copy.taken, data))
            copy.taken += 1
            if copy.taken == len(copy.pages):
                self.transport.events.append(
                    PagesSent(self.number, transfer, copy.first, copy.taken, 0.5, copy.pages[0][0])
                )
        if copy.revoked or copy.taken == len(copy.pages):
            queue.popleft()
        while queue and not isinstance(queue[0], FakeCopy):
            self.messages.append(queue.popleft())
        if queue:
            self.turns[transfer] = queue


class FakeTransport:
    def __init__(self, network, runner, scheduler):
        self.runner, self.lists = runner, scheduler.lists
        self.page_bytes = [PAGE_BYTES] * len(scheduler.config.limits.pools)
        self.numbers = count()
        self.ends, self.events = {}, []
        self.wake = None
        self._network, self._clock = network, scheduler.clock
        self._alarm = math.inf

    def start(self, wake):
        self.wake = wake

    @property
    def has_news(self):
        return bool(self.events) or self._alarm <= self._clock()

    def wake_after(self, seconds):
        self._alarm = self._clock() + seconds

    def take_events(self):
        if self._alarm <= self._clock():
            self._alarm = math.inf
        events, self.events = self.events, []
        return events

    def connect(self, host, port):
        end = End(self)
        if self in self._network.transports and (listener := self._network.listeners.get((host, port))):
            end.other = End(listener)
            end.other.other = end
        else:
            end.silent_for = SILENT_TICKS - 2
        return end.number

    def disconnect(self, link):
        if end := self.ends.pop(link, None):
            self._network.cut(end)

    def send(self, link, message):
        if end := self.ends.get(link):
            end.turns.get(getattr(message, "transfer", None), end.messages).append(message)

    def send_pages(self, link, transfer, first, pages, tokens, group=0):
        copy = FakeCopy(self, [(group, pages)], first, tokens)
        if end := self.ends.get(link):
            end.turns.setdefault(transfer, deque()).append(copy)
        return copy

    def receive_pages(self, link, transfer, *groups):
        landing = FakeCopy(self, enumerate(groups))
        if end := self.ends.get(link):
            end.landings[transfer] = landing
        return landing


class Network:
    def __init__(self):
        self.transports, self.listeners = [], {}

    @property
    def ends(self):
        return [end for transport in self.transports for end in transport.ends.values()]

    @property
    def is_quiet(self):
        return all(end.is_quiet for end in self.ends) and not any(each.events for each in self.transports)

    @property
    def is_troubled(self):
        """Whether a message that is sent now may be lost, or take long."""
        unnoticed = any(isinstance(event, ConnectionLost) for each in self.transports for event in each.events)
        return unnoticed or any(end.silent_for is not None or len(end.messages) > BACKLOG for end in self.ends)

    def carries_ask(self, room):
        return any(end.carries_ask(room) for end in self.ends)

    def join(self, runner, scheduler, address=None):
        self.transports.append(transport := FakeTransport(self, runner, scheduler))
        if address:
            self.listeners[address] = transport
        return transport

    def leave(self, transport, noticed_after=0):
        """Removes a transport as if its process had been killed."""
        for end in transport.ends.values():
            self.cut(end, noticed_after)
        self.transports.remove(transport)
        self.listeners = {address: each for address, each in self.listeners.items() if each is not transport}

    def cut(self, end, noticed_after=0):
        """Stops all traffic on a link. Both ends notice `noticed_after` ticks later."""
        for each in filter(None, [end, end.other]):
            if each.silent_for is None:
                each.silent_for = SILENT_TICKS - noticed_after

    def tick(self, frames=lambda: 1, wakes=lambda: True):
        for end in self.ends:
            if end.silent_for is None:
                for _ in range(frames()):
                    end.pump()
            elif end.silent_for >= SILENT_TICKS:
                end.lose()
            else:
                end.silent_for += 1
        for transport in self.transports:
            if transport.has_news and wakes():
                transport.wake()
