"""Chooses a server's role from its launch arguments."""

from functools import partial

from headrace.core.config import ServerArgs
from headrace.disaggregation.decode import Decode
from headrace.disaggregation.prefill import Prefill
from headrace.runner.model import LoadedModel
from headrace.scheduler.role import Role
from headrace.scheduler.scheduler import MakeRole, Scheduler


def role_of(args: ServerArgs, model: LoadedModel) -> MakeRole | None:
    return None if args.disaggregation_mode == "null" else partial(_side, args, model)


def _side(args: ServerArgs, model: LoadedModel, scheduler: Scheduler) -> Role:
    from headrace.disaggregation.transport import open_transport

    transport = open_transport(args, model)
    if args.disaggregation_mode == "prefill":
        return Prefill(scheduler, transport, args.optimistic_prefill_attempts, args.dp_size)
    after_prefill = args.disaggregation_decode_allocation_policy == "prefill_complete"
    return Decode(scheduler, transport, model.info.model.vocab_size, after_prefill)
