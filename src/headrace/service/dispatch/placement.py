"""Assigns each sample to a replica and, under prefill/decode disaggregation, to its peer request."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Final, TypeVar

from headrace.config.model_args import ModelArgs
from headrace.core.errors import Field, InvalidRequestError, RequestError
from headrace.core.messages import ABORTED_ON_REQUEST, Aborted, Bootstrap, ExpectReq, RefusedReq
from headrace.engine.replicas import MAX_REPLICAS
from headrace.service.dispatch.replicas import Replicas
from headrace.service.protocol import limits
from headrace.service.protocol.call import Call, RoutingFields
from headrace.service.protocol.sampling import Sampling
from headrace.service.resources.workers import InputSize, WorkerThreads

T = TypeVar("T")

# A sample's replica rank and bootstrap info. The rank is None if load decides it, or if there is only one replica.
Assignment = tuple[int | None, Bootstrap | None]

_DEFAULT_PORT: Final = 8998
_PROBE_HOST: Final = "2.2.2.2"  # the `bootstrap_host` by which SGLang marks a request that has no peer request
_MAX_HOST_CHARS: Final = 255
_MAX_PREFILL_WORKERS: Final = 64  # the prefill workers that one call may name; a gateway names only one
_ROOMS_PER_MESSAGE: Final = 1024  # The engine holds its lock while it handles a message.
_MAX_PEER_ABORTS: Final = 256
_PAIRING_FIELDS: Final = ("bootstrap_host", "bootstrap_port", "bootstrap_room")


class PlacementManager:
    """Reads a call's routing fields, and decides where each sample runs.

    With `--dp-size`, a sample goes to the replica that the call names, or else to the least loaded one.

    Under disaggregation, a gateway sends the same call to a prefill worker and a decode worker. The two copies of a
    sample are peer requests, and they find each other by their bootstrap room. Each waits for the other, so this class
    also tells the engine which rooms are still being prepared here, and which have failed.
    """

    def __init__(self, args: ModelArgs, replicas: Replicas) -> None:
        self._role = args.disaggregation_mode
        self._replicas = replicas
        self._announcement_numbers = itertools.count()

    @asynccontextmanager
    async def expect_peers(self, call: Call, workers: WorkerThreads) -> AsyncIterator[None]:
        """Tells the engines that the call's bootstrap rooms are being prepared, for as long as the `with` block runs.

        Without this announcement, the peer requests on the other worker could time out while a large call is still
        being tokenized here.
        """
        with ExitStack() as stack:
            if num_samples := self._count_paired_samples(call):
                peers = await workers.run(
                    lambda: self._peers(call), InputSize(items=num_samples), ahead_of_tokenizing=True
                )
                for rank, bootstraps in peers.items():
                    send = self._replicas[rank].engine.send
                    for start in range(0, len(bootstraps), _ROOMS_PER_MESSAGE):
                        if start:
                            await asyncio.sleep(0)
                        number = next(self._announcement_numbers)
                        send(ExpectReq(number, bootstraps[start : start + _ROOMS_PER_MESSAGE]))
                        # The same number with no rooms withdraws the announcement.
                        stack.callback(send, ExpectReq(number))
            yield

    def assign(self, call: Call, samplings: list[Sampling], is_deferred: bool) -> list[Assignment]:
        """Validates the call's routing fields, and returns each sample's assignment."""
        rank, num_replicas = _asked_rank(call.routing), len(self._replicas)
        if rank is not None and not 0 <= rank < num_replicas:
            raise InvalidRequestError((Field("routed_dp_rank"), f" must be from 0 to {num_replicas - 1}."))
        self._check_role(call, samplings, is_deferred)
        return self._assignments(call.routing, len(call.prompts), samplings[0].n)

    def choose_rank(self, assigned: int | None) -> int | None:
        """Returns the assigned rank, or else the least loaded one. With one replica, it returns None."""
        return self._replicas.least_loaded() if assigned is None and len(self._replicas) > 1 else assigned

    def abort_peers(self, call: Call, error: BaseException) -> None:
        """Aborts the peer requests of a call that failed before any of its samples was sent.

        The call may not have been validated, so any of its fields may be wrong. Each peer request takes one message to
        the engine, and thousands of messages would stall it. The peers of a large call are therefore left to time out.
        """
        if not 0 < self._count_paired_samples(call) <= _MAX_PEER_ABORTS:
            return
        reason = Aborted(error.message, error.status) if isinstance(error, RequestError) else ABORTED_ON_REQUEST
        for rank, bootstraps in self._peers(call).items():
            for bootstrap in bootstraps:
                self.abort_peer(rank, bootstrap, reason)

    def abort_peer(self, rank: int | None, bootstrap: Bootstrap | None, reason: Aborted) -> None:
        if bootstrap:
            self._replicas[(rank or 0) % len(self._replicas)].engine.send(RefusedReq(bootstrap, reason))

    def _count_paired_samples(self, call: Call) -> int:
        """Returns how many samples of an unvalidated call may have peer requests, or 0 if that cannot be told."""
        if self._role == "null" or not call.prompts or not call.routing.bootstrap_host:
            return 0
        n = call.prompts[0].sampling.get("n") or 1
        return n * len(call.prompts) if isinstance(n, int) and 0 < n * len(call.prompts) <= limits.MAX_SAMPLES else 0

    def _peers(self, call: Call) -> dict[int, list[Bootstrap]]:
        """Returns the bootstrap info of the call's peer requests by replica rank. Invalid pairing fields give none."""
        peers: defaultdict[int, list[Bootstrap]] = defaultdict(list)
        num_prompts = len(call.prompts)
        with suppress(InvalidRequestError):
            for rank, bootstrap in self._assignments(
                call.routing, num_prompts, self._count_paired_samples(call) // num_prompts
            ):
                if bootstrap:
                    peers[(rank or 0) % len(self._replicas)].append(bootstrap)
        return peers

    def _check_role(self, call: Call, samplings: list[Sampling], is_deferred: bool) -> None:
        given = [name for name in _PAIRING_FIELDS if _is_given(getattr(call.routing, name))]
        if self._role == "null":
            if given:
                raise InvalidRequestError((Field(given[0]), " needs a server with --disaggregation-mode."))
        elif call.session:
            raise InvalidRequestError(f"A {self._role} worker keeps no sessions.", "session_params")
        elif is_deferred:
            raise InvalidRequestError(f"A {self._role} worker defers no replies.")
        elif "bootstrap_host" not in given and (self._role == "decode" or _wants_decoding(samplings)):
            advice = "Send the request through a gateway in its prefill/decode mode"
            message = f"This is a {self._role} worker, and needs `bootstrap_host` and `bootstrap_room`. {advice}."
            raise InvalidRequestError(message, "bootstrap_host")

    def _assignments(self, routing: RoutingFields, num_prompts: int, n: int) -> list[Assignment]:
        num_replicas = len(self._replicas)
        rank = _asked_rank(routing) if num_replicas > 1 else None
        if not _is_given(routing.bootstrap_host):
            return [(rank, None)] * (num_prompts * n)
        # A decode worker finds the prefill replica of a request as the room modulo the number of replicas, so a prefill
        # worker must place the request by the same rule. The exception is a gateway that sets `routed_dp_rank`, because
        # that gateway also tells the decode worker the rank, in `disagg_prefill_dp_rank`.
        by_room = num_replicas > 1 and self._role == "prefill" and routing.routed_dp_rank is None
        return [
            (bootstrap.room % num_replicas if by_room else rank, None if bootstrap.host == _PROBE_HOST else bootstrap)
            for bootstrap in _bootstraps(routing, num_prompts, n)
        ]


def _asked_rank(routing: RoutingFields) -> int | None:
    return routing.data_parallel_rank if routing.routed_dp_rank is None else routing.routed_dp_rank


def _is_given(value: object) -> bool:
    return any(item not in (None, "") for item in (value if isinstance(value, list) else [value]))


def _wants_decoding(samplings: list[Sampling]) -> bool:
    return any(sampling.stop.max_new_tokens > 1 for sampling in samplings)


def _bootstraps(routing: RoutingFields, num_prompts: int, n: int) -> list[Bootstrap]:
    """Validates the bootstrap fields, and returns each sample's bootstrap info.

    If one room is given for several samples, they get consecutive rooms that start at the given one.
    """
    hosts = _per_sample("bootstrap_host", routing.bootstrap_host, num_prompts, n)
    ports = _per_sample("bootstrap_port", routing.bootstrap_port, num_prompts, n)
    rooms = _per_sample("bootstrap_room", routing.bootstrap_room, num_prompts, n)
    prefill_rank = routing.disagg_prefill_dp_rank
    if prefill_rank is not None and not 0 <= prefill_rank < MAX_REPLICAS:
        field = "disagg_prefill_dp_rank"
        raise InvalidRequestError((Field(field), f" must be from 0 to {MAX_REPLICAS - 1}."))
    bootstraps = []
    for (host, _), (port, _), (room, offset) in zip(hosts, ports, rooms, strict=True):
        if not host or len(host) > _MAX_HOST_CHARS or not host.isprintable():
            raise InvalidRequestError((Field("bootstrap_host"), " must be a host's name or address."))
        if port is not None and not 0 < port < 1 << 16:
            raise InvalidRequestError((Field("bootstrap_port"), " must be from 1 to 65535."))
        if room is None or not 0 <= room < 1 << 63:
            raise InvalidRequestError((Field("bootstrap_room"), " must be a number from 0 to 2^63 - 1."))
        address = host.removeprefix("[").removesuffix("]"), port or _DEFAULT_PORT
        bootstraps.append(Bootstrap(*address, room + offset, prefill_rank))
    prefill_workers = {(bootstrap.host, bootstrap.port) for bootstrap in bootstraps}
    limits.check_limit("bootstrap_host", len(prefill_workers), _MAX_PREFILL_WORKERS, "prefill workers")
    paired_rooms = [bootstrap.room for bootstrap in bootstraps if bootstrap.host != _PROBE_HOST]
    if len(set(paired_rooms)) < len(paired_rooms):
        raise InvalidRequestError((Field("bootstrap_room"), " gives two samples the same room."))
    return bootstraps


def _per_sample(field: str, value: list[T] | T, prompts: int, n: int) -> list[tuple[T, int]]:
    """Returns each sample's item of `value`, and the number of earlier samples that share that item.

    `value` is one item for all samples, or a list with one item for each prompt, or a list with one for each sample.
    """
    items = value if isinstance(value, list) else [value]
    if isinstance(value, list) and len(items) not in (prompts, prompts * n):
        raise InvalidRequestError((Field(field), f" has {len(items)} items for {prompts} prompts of {n} samples."))
    return [(item, offset) for item in items for offset in range(prompts * n // len(items))]
