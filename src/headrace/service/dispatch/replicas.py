"""The engines behind one service. There is one, unless `--dp-size` asks for more."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

from headrace.config.model_args import ModelArgs
from headrace.core.messages import EngineUpdate, Message
from headrace.core.snapshot import Snapshot
from headrace.engine.handle import Deliver, EngineHandle
from headrace.engine.replicas import launch_together, replica_args

Launch = Callable[[ModelArgs, Deliver], EngineHandle]


class Replica:
    """One engine, with the latest state that it reported."""

    engine: EngineHandle
    snapshot: Snapshot  # set by the engine's first update, during its launch
    updated_at: float  # `time.time()` of the latest update

    def __init__(self, rank: int, on_update: Callable[["Replica", EngineUpdate], object]) -> None:
        self.rank = rank
        self.num_unfinished = 0  # Unlike the snapshot's counts, this includes requests that are still in transit.
        # The sequence number of the last `least_loaded` call that chose this replica, which breaks ties.
        self.last_chosen = -1
        self._on_update = on_update

    def deliver(self, update: EngineUpdate) -> None:
        """Receives an update from the engine. This may run on any thread, under the engine's lock.

        An update that has only a snapshot is not passed on, so it does not wake the event loop.
        """
        self.snapshot, self.updated_at = update.snapshot, time.time()
        if update.outputs or update.accepted or update.replies or update.kv_events:
            self._on_update(self, update)


class Replicas:
    """Launches the engines, and holds them by data-parallel rank."""

    def __init__(self, args: ModelArgs, launch: Launch, on_update: Callable[[Replica, EngineUpdate], object]) -> None:
        self._all = [Replica(rank, on_update) for rank in range(args.dp_size)]
        self._pick_counter = itertools.count()
        if args.dp_size == 1:
            engines = [launch(args, self[0].deliver)]
        else:
            args_and_replicas = zip(replica_args(args), self, strict=True)
            engines = launch_together(
                [partial(launch, own_args, replica.deliver) for own_args, replica in args_and_replicas]
            )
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
        failures = (self.prefix_rank(replica, cause) for replica in self if (cause := replica.engine.failure))
        return next(failures, None)

    def prefix_rank(self, replica: Replica, cause: str) -> str:
        """Prefixes `cause` with the replica's rank, if there are several replicas."""
        return cause if len(self) == 1 else f"Replica {replica.rank}: {cause}"

    def least_loaded(self) -> int:
        """Returns the rank with the fewest unfinished requests. Ties go round-robin."""
        replica = min(self, key=lambda replica: (replica.num_unfinished, replica.last_chosen))
        replica.last_chosen = next(self._pick_counter)
        return replica.rank

    def broadcast(self, message: Message) -> None:
        for replica in self:
            replica.engine.send(message)

    def close(self) -> None:
        for replica in self:
            replica.engine.close()
