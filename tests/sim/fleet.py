"""A run of prefill and decode workers behind a fake router, on a network that delays, cuts and restarts."""

import math

from msgspec import structs

from headrace.core.cache_group import PoolSpec
from headrace.core.info import Limits
from headrace.core.messages import Aborted, Bootstrap
from headrace.features.disaggregation.prefill import ARRIVED_LATE, NO_DECODE_REQUEST, NO_PREFILL_REQUEST
from headrace.features.disaggregation.rooms import PAIRING_TIMEOUT_SECONDS
from tests.sim.coverage import Event
from tests.sim.network import SILENT_TICKS, Network
from tests.sim.sides import HOST, DecodeSide, PrefillSide
from tests.sim.worker import Worker
from tests.sim.world import World

INVALID = Aborted("The request is invalid.", 400)
VANISHED = Aborted("Its worker was killed.", 502)
PROMPTLY = 20  # ticks, which come to about 10 s


class PeerRequests:
    """The prefill request and the decode request of one disaggregated request."""

    def __init__(self, spec, prefill, decode, now):
        self.spec, self.workers, self.routed_at = spec, (prefill, decode), now
        self.reasons = {}  # by worker
        self.alone_since = math.inf  # when one request began to wait for a peer that had been aborted
        self.ticks_overdue = 0

    @property
    def has_a_lone_request(self):
        """Whether one of the requests still waits for a peer that is gone."""
        if any(isinstance(reason, Aborted) for reason in self.reasons.values()):
            for worker in self.workers:
                reply = worker not in self.reasons and worker.live.get(self.spec.serial)
                if reply and not (reply.tokens or reply.withheld):
                    return True
        return False

    @property
    def are_waiting(self):
        replies = [worker.live.get(self.spec.serial) for worker in self.workers]
        return not self.reasons and all(reply and not reply.withheld for reply in replies)


class Fleet(World):
    def pass_time(self):
        rng = self.rng
        super().pass_time()
        if self._network.is_troubled:
            self._disturbed_at = self.now
        self._network.tick(lambda: rng.choice(self._speeds), lambda: rng.random() < 0.8)
        for role in [role for role in self._on_the_way if rng.random() < 0.6]:
            self._on_the_way.remove(role)
            self._receive(*role)
        for role in [role for role in self._in_preparation if role[0] <= self.now]:
            self._in_preparation.remove(role)
            self._hand_in(*role[1:])
        is_rare = self.fault_rate and any(worker.is_in_a_rare_state for worker in self.workers)
        if rng.random() < (0.2 if is_rare else self.fault_rate / 12):
            rng.choice([self._cut, self._restart])()
        self._check_peers()
        free = [worker for worker in self.workers if not worker.in_step]
        if free and len(free) == len(self.workers) - 1 and rng.random() < 0.5:
            rng.choice(free).step()  # in the middle of another's step

    def stall(self):
        super().stall()
        self._disturbed_at = self.now

    def ended(self, worker, reply):
        super().ended(worker, reply)
        if reply.role and worker in self.workers:
            peers, reason = self._peers[reply.spec.serial], reply.finish_info.reason
            message = reason.message if isinstance(reason, Aborted) else ""
            if message.endswith((ARRIVED_LATE.message, NO_DECODE_REQUEST.message, NO_PREFILL_REQUEST.message)):
                has_cause = peers.reasons or peers.routed_at <= self._disturbed_at
                assert has_cause, f"{peers.spec.rid} timed out, though its peer was only slow"
            elif "ended on its" in message:
                (cause,) = peers.reasons.values()
                assert (reason.message.split(" worker: ")[1], reason.status) == (cause.message, cause.status)
            peers.reasons[worker] = reason

    def _start_workers(self):
        rng = self.rng
        self._network, self._peers, self._on_the_way, self._in_preparation = Network(), {}, [], []
        self._disturbed_at = -1.0  # the last time at which a message may have been lost or long delayed
        self._speeds = rng.choice([[0, 0, 1, 4], [1, 8], [20]])  # frames in a tick
        self._ports = rng.choice([[9000], [9000], [9000, 9001]])
        self._replicas = rng.choice([1, len(self._ports)])  # of one server, or servers of their own
        self._sides = [PrefillSide(self._network, port, rng.choice([0, 1, 3]), self._replicas) for port in self._ports]
        self._sides += [DecodeSide(self._network, rng.random() < 0.4) for _ in range(rng.choice([1, 1, 2]))]
        spans = rng.random() < 0.5
        configs = [structs.replace(self._random_config(), prefill_spans=spans) for _ in self._sides]
        if rng.random() < 0.6:  # so that more requests get as far as decoding, and crowd each other there
            configs = [structs.replace(config, max_queued_requests=None, waiting_timeout=None) for config in configs]
            limits = Limits(64, (PoolSpec(480),), 12, 16) if self.is_crowded else Limits(64, (PoolSpec(80),), 8, 16)
            configs[-1] = structs.replace(configs[-1], limits=limits, preemption_threshold=0)
        configs = list(map(self._with_groups, configs))
        return [Worker(self, config, side) for config, side in zip(configs, self._sides, strict=True)]

    def _route(self, specs):
        rng, prefills = self.rng, len(self._ports)
        if rng.random() < 0.1:
            rng.choice(self.workers).submit(specs)
            return
        rank, decode = rng.randrange(prefills), rng.choice(self.workers[prefills:])
        port = self._ports[0 if self._replicas > 1 else rank]
        named = rank if self._replicas > 1 and rng.random() < 0.5 else None
        specs = [
            structs.replace(spec, bootstrap=Bootstrap(HOST, port, 2 * spec.serial + rank, named)) for spec in specs
        ]
        for spec in specs:
            self._peers[spec.serial] = PeerRequests(spec, self.workers[rank], decode, self.now)
        self._on_the_way += [(self.workers[rank], specs), (decode, specs)]

    def _receive(self, worker, specs):
        """Delivers a call to a worker's service, which may be slow, or fail to parse it and so tell no peer."""
        if worker not in self.workers:
            return
        if self.rng.random() < self.fault_rate / 10:
            for spec in specs:
                self._peers[spec.serial].reasons[worker] = INVALID
            return
        worker.expect(specs[0].serial, specs)
        if self.rng.random() < 0.05:
            self._in_preparation.append((self.now + self.rng.uniform(0, 3 * PAIRING_TIMEOUT_SECONDS), worker, specs))
        else:
            self._hand_in(worker, specs)

    def _hand_in(self, worker, specs):
        if worker not in self.workers:
            return
        if self.rng.random() >= self.fault_rate / 5:
            worker.submit(specs)
        else:
            for spec in specs:
                self._peers[spec.serial].reasons[worker] = INVALID
                worker.refuse(spec, INVALID)
        worker.expect(specs[0].serial)

    def _live(self):
        return max(len(self._peers), *(len(worker.live) for worker in self.workers))

    def _cut(self):
        if ends := self._network.ends:
            for worker in self.workers:
                worker.meet_every_list(Event.CUT)
            self._network.cut(self.rng.choice(ends), self.rng.choice([0, SILENT_TICKS]))

    def _restart(self):
        index = self.rng.randrange(len(self.workers))
        killed, side = self.workers[index], self._sides[index]
        self._network.leave(side.transport, self.rng.choice([0, SILENT_TICKS]))
        self.workers = [*self.workers[:index], Worker(self, killed.config, side), *self.workers[index + 1 :]]
        for worker in self.workers:
            worker.meet_every_list(Event.RESTART)
        for peers in self._peers.values():
            if killed in peers.workers:
                peers.reasons.setdefault(killed, VANISHED)

    def _check_peers(self):
        is_still = self._network.is_quiet and all(worker.is_settled and not worker.in_step for worker in self.workers)
        for serial, peers in list(self._peers.items()):
            assert not (is_still and peers.are_waiting), f"{peers.spec.rid} is in a deadlock"
            if len(peers.reasons) == 2:
                del self._peers[serial]
            elif peers.reasons and peers.has_a_lone_request:
                # The prefill worker runs the timeout, and cannot start it before the `Ask` has crossed the network.
                is_unheard = self._network.carries_ask(peers.spec.bootstrap.room)
                peers.alone_since = self.now if is_unheard else min(peers.alone_since, self.now)
                peers.ticks_overdue += self.now > max(peers.alone_since, self._disturbed_at) + PAIRING_TIMEOUT_SECONDS
                assert peers.ticks_overdue <= PROMPTLY, f"{peers.spec.rid} outlived its peer"
