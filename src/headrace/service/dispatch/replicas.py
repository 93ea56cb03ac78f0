"""The engines behind one service. There is one, unless `--dp-size` asks for more."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

from headrace.config.server_args import ServerArgs
from headrace.core.messages import EngineUpdate, Message
from headrace.core.snapshot import Snapshot
from headrace.engine.handle import Deliver, EngineHandle
from headrace.engine.replicas import launch_together, replica_args

Launch = Callable[[ServerArgs, Deliver], EngineHandle]


class Replica:
    engine: EngineHandle
    snapshot: Snapshot  # set by the engine's first update, during its launch
    updated_at: float  # `time.time()` at the latest

    def __init__(self, rank: int, on_news: Callable[["Replica", EngineUpdate], object]) -> None:
        self.rank = rank
        self.unanswered = 0  # requests; unlike the snapshot, it counts those that are still on their way
        self.last_chosen = -1
        self._on_news = on_news

    def deliver(self, update: EngineUpdate) -> None:
        """Runs on the engine's thread. Most steps of a request that is not streamed wake nobody."""
        self.snapshot, self.updated_at = update.snapshot, time.time()
        if update.outputs or update.accepted or update.replies or update.kv_events:
            self._on_news(self, update)


class Replicas:
    def __init__(self, args: ServerArgs, launch: Launch, on_news: Callable[[Replica, EngineUpdate], object]) -> None:
        self._all = [Replica(rank, on_news) for rank in range(args.dp_size)]
        self._choices = itertools.count()
        if args.dp_size == 1:
            engines = [launch(args, self[0].deliver)]
        else:
            shares = zip(replica_args(args), self, strict=True)
            engines = launch_together([partial(launch, share, replica.deliver) for share, replica in shares])
        for replica, engine in zip(self, engines, strict=True):
            replica.engine = engine
        # GPUs may differ in free memory, and a valid request must fit on any of them.
        self.info = min((engine.info for engine in engines), key=lambda info: info.limits.max_total_tokens)

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._all)

    def __getitem__(self, rank: int) -> Replica:
        return self._all[rank]

    @property
    def weight_version(self) -> str:
        return self[0].snapshot.weight_version

    @property
    def paused(self) -> bool:
        return any(replica.snapshot.paused for replica in self)

    @property
    def asleep(self) -> bool:
        return any(replica.snapshot.asleep for replica in self)

    @property
    def failure(self) -> str | None:
        failures = (self.blame(replica, cause) for replica in self if (cause := replica.engine.failure))
        return next(failures, None)

    def blame(self, replica: Replica, cause: str) -> str:
        return cause if len(self) == 1 else f"Replica {replica.rank}: {cause}"

    def least_loaded(self) -> int:
        """A rank. Equals take turns."""
        replica = min(self, key=lambda replica: (replica.unanswered, replica.last_chosen))
        replica.last_chosen = next(self._choices)
        return replica.rank

    def tell_all(self, message: Message) -> None:
        for replica in self:
            replica.engine.send(message)

    def close(self) -> None:
        for replica in self:
            replica.engine.close()
