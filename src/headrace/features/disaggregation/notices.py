"""A decode worker's word to prefill workers that it has requests which its scheduler has not seen yet."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from headrace.core.messages import Bootstrap
from headrace.features.disaggregation.directory import Directory
from headrace.features.disaggregation.peer_messages import Misplaced, Notice, Withdraw
from headrace.features.disaggregation.transport_events import Transport


class _Sent(NamedTuple):
    group: int
    link: int
    bootstraps: list[Bootstrap]
    is_first_try: bool


class Notices:
    """A group has the requests of one `ExpectReq`. It takes a notice for each prefill replica that they name."""

    def __init__(self, transport: Transport, directory: Directory, numbers: Iterator[int]) -> None:
        self._transport = transport
        self._directory = directory
        self._numbers = numbers
        self._sent: dict[int, _Sent] = {}  # by the notice's number
        self._groups: defaultdict[int, list[int]] = defaultdict(list)

    def send(self, group: int, bootstraps: list[Bootstrap], is_first_try: bool = True) -> None:
        by_link: defaultdict[int, list[Bootstrap]] = defaultdict(list)
        for bootstrap in bootstraps:
            if (link := self._directory.link_for(bootstrap)) is not None:
                self._directory.hold(link)
                by_link[link].append(bootstrap)
        for link, share in by_link.items():
            number = next(self._numbers)
            self._sent[number] = _Sent(group, link, share, is_first_try)
            self._groups[group].append(number)
            rooms = [bootstrap.room for bootstrap in share]
            self._transport.send(link, Notice(number, rooms, self._directory.replicas(share[0])))

    def withdraw(self, group: int) -> None:
        for number in self._groups.pop(group, ()):
            if sent := self._sent.pop(number, None):
                self._transport.send(sent.link, Withdraw(number))
                self._directory.release(sent.link, len(sent.bootstraps))

    def redirect(self, link: int, misplaced: Misplaced) -> None:
        """Send a notice again, now that its server has said how many replicas it has."""
        sent = self._sent.get(misplaced.transfer)
        if sent and sent.link == link and sent.is_first_try:
            del self._sent[misplaced.transfer]
            self._directory.release(link, len(sent.bootstraps))
            self._directory.learn(sent.bootstraps[0], misplaced.replicas)
            self.send(sent.group, sent.bootstraps, is_first_try=False)
