"""Tells prefill workers about requests that a decode worker is still preparing.

A prefill worker aborts a request whose peer request does not show up in time. A `Notice` names the bootstrap rooms
whose requests have not yet reached this worker's scheduler, and keeps the prefill worker waiting for them.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from headrace.core.messages import Bootstrap
from headrace.features.disaggregation.connection_pool import ConnectionPool
from headrace.features.disaggregation.peer_messages import Notice, Withdraw, WrongReplicaCount
from headrace.features.disaggregation.transport_events import Transport


class _Sent(NamedTuple):
    group: int
    connection: int
    bootstraps: list[Bootstrap]
    is_first_try: bool


class Notices:
    """Sends and withdraws notices.

    A *group* here is the requests that the service announced in one `ExpectReq`, and is identified by that message's
    number. Each prefill replica that serves some of the group's requests gets one `Notice`.
    """

    def __init__(self, transport: Transport, connections: ConnectionPool, numbers: Iterator[int]) -> None:
        self._transport = transport
        self._connections = connections
        self._numbers = numbers
        self._sent: dict[int, _Sent] = {}  # the notices that are in force, by number
        self._groups: defaultdict[int, list[int]] = defaultdict(list)  # the numbers of each group's notices

    def send(self, group: int, bootstraps: list[Bootstrap], is_first_try: bool = True) -> None:
        by_connection: defaultdict[int, list[Bootstrap]] = defaultdict(list)
        for bootstrap in bootstraps:
            if (connection := self._connections.connection_for(bootstrap)) is not None:
                self._connections.hold(connection)
                by_connection[connection].append(bootstrap)
        for connection, connection_bootstraps in by_connection.items():
            number = next(self._numbers)
            self._sent[number] = _Sent(group, connection, connection_bootstraps, is_first_try)
            self._groups[group].append(number)
            rooms = [bootstrap.room for bootstrap in connection_bootstraps]
            self._transport.send(
                connection, Notice(number, rooms, self._connections.replicas(connection_bootstraps[0]))
            )

    def withdraw(self, group: int) -> None:
        for number in self._groups.pop(group, ()):
            if sent := self._sent.pop(number, None):
                self._transport.send(sent.connection, Withdraw(number))
                self._connections.release(sent.connection, len(sent.bootstraps))

    def redirect(self, connection: int, correction: WrongReplicaCount) -> None:
        """Resends a notice, once, after the prefill server has reported its true replica count."""
        sent = self._sent.get(correction.transfer)
        if sent and sent.connection == connection and sent.is_first_try:
            del self._sent[correction.transfer]
            self._connections.release(connection, len(sent.bootstraps))
            self._connections.learn(sent.bootstraps[0], correction.replicas)
            self.send(sent.group, sent.bootstraps, is_first_try=False)
