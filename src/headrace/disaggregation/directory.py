"""A decode worker's links: one to each replica of each prefill server that its requests have named."""

from headrace.core.messages import Bootstrap
from headrace.disaggregation.links import Transport


class Directory:
    """Replica `r` listens on its server's bootstrap port plus `r`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._links: dict[tuple[str, int, int], int] = {}  # by host, port and replica
        self._replicas: dict[tuple[str, int], int] = {}  # of the servers that have said

    def replicas(self, bootstrap: Bootstrap) -> int | None:
        """How many the room chooses among. None if the request names one."""
        return self._replicas.get((bootstrap.host, bootstrap.port), 1) if bootstrap.prefill_rank is None else None

    def learn(self, bootstrap: Bootstrap, replicas: int) -> None:
        self._replicas[bootstrap.host, bootstrap.port] = replicas

    def link_for(self, bootstrap: Bootstrap) -> int:
        replicas = self.replicas(bootstrap)
        rank = bootstrap.room % replicas if replicas else bootstrap.prefill_rank or 0
        key = bootstrap.host, bootstrap.port, rank
        if key not in self._links:
            self._links[key] = self._transport.connect(bootstrap.host, bootstrap.port + rank)
        return self._links[key]

    def lost(self, link: int) -> None:
        """The next request connects anew, and finds the server as it is then."""
        for key in [key for key, each in self._links.items() if each == link]:
            del self._links[key]
            self._replicas.pop(key[:2], None)
