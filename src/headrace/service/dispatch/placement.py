"""Where a call's samples run: on which replica, and paired with which requests of another worker."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Final, TypeVar

from headrace.config.server_args import ServerArgs
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import ABORTED_ON_REQUEST, Aborted, Bootstrap, ExpectReq, RefusedReq
from headrace.engine.replicas import MOST_REPLICAS
from headrace.service.dispatch.replicas import Replica, Replicas
from headrace.service.outputs.sample import Sample
from headrace.service.protocol import limits
from headrace.service.protocol.call import Call, Placement
from headrace.service.resources.workers import Workers

T = TypeVar("T")

_DEFAULT_PORT: Final = 8998
_PROBE_HOST: Final = "2.2.2.2"  # SGLang's mark for a request that has no twin
_MAX_HOST_CHARS: Final = 255
_MAX_PREFILL_WORKERS: Final = 64  # that one call names; a gateway names one
_ROOMS_PER_MESSAGE: Final = 1024  # the engine is locked while it takes a message
_MOST_REFUSALS: Final = 256
_PAIRING_FIELDS: Final = ("bootstrap_host", "bootstrap_port", "bootstrap_room")


class Placer:
    def __init__(self, args: ServerArgs, replicas: Replicas) -> None:
        self._role = args.disaggregation_mode
        self._replicas = replicas
        self._numbers = itertools.count()

    @asynccontextmanager
    async def expecting(self, call: Call, workers: Workers) -> AsyncIterator[None]:
        """Keep the call's twins waiting for as long as this is open, however slowly the call reaches the engine."""
        with ExitStack() as stack:
            if samples := self._paired_samples(call):
                for rank, bootstraps in (await workers.run(lambda: self._twins(call), 2 * samples)).items():
                    send = self._replicas[rank].engine.send
                    for start in range(0, len(bootstraps), _ROOMS_PER_MESSAGE):
                        if start:
                            await asyncio.sleep(0)
                        number = next(self._numbers)
                        send(ExpectReq(number, bootstraps[start : start + _ROOMS_PER_MESSAGE]))
                        stack.callback(send, ExpectReq(number))
            yield

    def place(self, call: Call, choices: list[Sample], deferred: bool) -> None:
        """Fix what the caller has asked for. Any other rank is chosen as the sample is sent."""
        rank, count = _asked_rank(call.placement), len(self._replicas)
        if rank is not None and not 0 <= rank < count:
            raise InvalidRequestError(f"`routed_dp_rank` must be from 0 to {count - 1}.", "routed_dp_rank")
        self._check_role(call, choices, deferred)
        places = self._places(call.placement, len(call.prompts), choices[0].sampling.n)
        for choice, (rank, bootstrap) in zip(choices, places, strict=True):
            choice.dp_rank, choice.bootstrap = rank if count > 1 else None, bootstrap

    def gather(self, choices: list[Sample], rank: int | None) -> int | None:
        """Move a session's turn to its `rank`. The first turn decides that, and it is returned."""
        if rank is None:
            self.replica_for(choices[0], choices)
            rank = choices[0].dp_rank
        for choice in choices:
            choice.dp_rank = rank
        return rank

    def replica_for(self, choice: Sample, choices: list[Sample]) -> Replica:
        """A prompt's samples stay together, where they share its KV."""
        if choice.dp_rank is None and len(self._replicas) > 1:
            first = choices[choice.index - choice.sample_index].dp_rank
            choice.dp_rank = self._replicas.least_loaded() if first is None else first
        return self._replicas[choice.dp_rank or 0]

    def turn_down(self, call: Call, error: BaseException) -> None:
        """End the twins of a call that failed before any of it was sent. It may be invalid in any way.

        To tell of a large call would hold up the engine, so its twins end as any do that are left alone.
        """
        if not 0 < self._paired_samples(call) <= _MOST_REFUSALS:
            return
        reason = Aborted(error.message, error.status) if isinstance(error, RequestError) else ABORTED_ON_REQUEST
        for rank, bootstraps in self._twins(call).items():
            for bootstrap in bootstraps:
                self.end_twin(rank, bootstrap, reason)

    def end_twin(self, rank: int | None, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        if bootstrap:
            self._replicas[(rank or 0) % len(self._replicas)].engine.send(RefusedReq(bootstrap, reason))

    def _paired_samples(self, call: Call) -> int:
        """How many samples of a call that has not been checked may have twins. It is 0 if there is no telling."""
        if self._role == "null" or not call.prompts or not call.placement.bootstrap_host:
            return 0
        n = call.prompts[0].sampling.get("n") or 1
        return n * len(call.prompts) if isinstance(n, int) and 0 < n * len(call.prompts) <= limits.MAX_SAMPLES else 0

    def _twins(self, call: Call) -> dict[int, list[Bootstrap]]:
        """By the replica that deals with them. A call whose pairing fields are invalid has none."""
        twins: defaultdict[int, list[Bootstrap]] = defaultdict(list)
        prompts = len(call.prompts)
        with suppress(InvalidRequestError):
            for rank, bootstrap in self._places(call.placement, prompts, self._paired_samples(call) // prompts):
                if bootstrap:
                    twins[(rank or 0) % len(self._replicas)].append(bootstrap)
        return twins

    def _check_role(self, call: Call, choices: list[Sample], deferred: bool) -> None:
        given = [name for name in _PAIRING_FIELDS if _is_given(getattr(call.placement, name))]
        if self._role == "null":
            if given:
                raise InvalidRequestError(f"`{given[0]}` needs a server with --disaggregation-mode.", given[0])
        elif call.session:
            raise InvalidRequestError(f"A {self._role} worker keeps no sessions.", "session_params")
        elif deferred:
            raise InvalidRequestError(f"A {self._role} worker defers no replies.")
        elif "bootstrap_host" not in given and (self._role == "decode" or _wants_decoding(choices)):
            advice = "Send the request through a gateway in its prefill/decode mode"
            message = f"This is a {self._role} worker, and needs `bootstrap_host` and `bootstrap_room`. {advice}."
            raise InvalidRequestError(message, "bootstrap_host")

    def _places(self, placement: Placement, prompts: int, n: int) -> list[tuple[int | None, Bootstrap | None]]:
        """Each sample's rank, unless the load decides it, and its twin."""
        rank = _asked_rank(placement)
        if not _is_given(placement.bootstrap_host):
            return [(rank, None)] * (prompts * n)
        # That is where the decode worker looks. Only `routed_dp_rank` comes with a field that tells it otherwise.
        by_room = self._role == "prefill" and placement.routed_dp_rank is None
        return [
            (each.room % len(self._replicas) if by_room else rank, None if each.host == _PROBE_HOST else each)
            for each in _bootstraps(placement, prompts, n)
        ]


def _asked_rank(placement: Placement) -> int | None:
    return placement.data_parallel_rank if placement.routed_dp_rank is None else placement.routed_dp_rank


def _is_given(value: object) -> bool:
    return any(item not in (None, "") for item in (value if isinstance(value, list) else [value]))


def _wants_decoding(choices: list[Sample]) -> bool:
    return any(choice.sampling.stop.max_new_tokens > 1 for choice in choices)


def _bootstraps(placement: Placement, prompts: int, n: int) -> list[Bootstrap]:
    """For each sample. Those that share a room take it and the ones after it."""
    hosts = _spread("bootstrap_host", placement.bootstrap_host, prompts, n)
    ports = _spread("bootstrap_port", placement.bootstrap_port, prompts, n)
    rooms = _spread("bootstrap_room", placement.bootstrap_room, prompts, n)
    prefill_rank = placement.disagg_prefill_dp_rank
    if prefill_rank is not None and not 0 <= prefill_rank < MOST_REPLICAS:
        field = "disagg_prefill_dp_rank"
        raise InvalidRequestError(f"`{field}` must be from 0 to {MOST_REPLICAS - 1}.", field)
    bootstraps = []
    for (host, _), (port, _), (room, offset) in zip(hosts, ports, rooms, strict=True):
        if not host or len(host) > _MAX_HOST_CHARS or not host.isprintable():
            raise InvalidRequestError("`bootstrap_host` must be a host's name or address.", "bootstrap_host")
        if port is not None and not 0 < port < 1 << 16:
            raise InvalidRequestError("`bootstrap_port` must be from 1 to 65535.", "bootstrap_port")
        if room is None or not 0 <= room < 1 << 63:
            raise InvalidRequestError("`bootstrap_room` must be a number from 0 to 2^63 - 1.", "bootstrap_room")
        address = host.removeprefix("[").removesuffix("]"), port or _DEFAULT_PORT
        bootstraps.append(Bootstrap(*address, room + offset, prefill_rank))
    named = {(bootstrap.host, bootstrap.port) for bootstrap in bootstraps}
    limits.check_limit("bootstrap_host", len(named), _MAX_PREFILL_WORKERS, "prefill workers")
    paired = [bootstrap.room for bootstrap in bootstraps if bootstrap.host != _PROBE_HOST]
    if len(set(paired)) < len(paired):
        raise InvalidRequestError("`bootstrap_room` gives two samples the same room.", "bootstrap_room")
    return bootstraps


def _spread(field: str, value: list[T] | T, prompts: int, n: int) -> list[tuple[T, int]]:
    """Each sample's item, and how many samples before it have that item too."""
    items = value if isinstance(value, list) else [value]
    if isinstance(value, list) and len(items) not in (prompts, prompts * n):
        raise InvalidRequestError(f"`{field}` has {len(items)} items for {prompts} prompts of {n} samples.", field)
    return [(item, offset) for item in items for offset in range(prompts * n // len(items))]
