"""Builds the prefill or decode connector from the launch arguments."""

from headrace.config.model_args import ModelArgs
from headrace.features.disaggregation.base_connector import PdConnector
from headrace.features.disaggregation.decode import DecodeConnector
from headrace.features.disaggregation.prefill import PrefillConnector
from headrace.features.disaggregation.weights import HashedWeights
from headrace.runner.model import LoadedModel
from headrace.scheduler.scheduler import Scheduler


def build_pd_connector(args: ModelArgs, model: LoadedModel, scheduler: Scheduler) -> PdConnector | None:
    if args.disaggregation_mode == "null":
        return None
    from headrace.features.disaggregation.transport import open_transport

    weights = HashedWeights(args, model)
    transport = open_transport(args, model, weights)
    if args.disaggregation_mode == "prefill":
        return PrefillConnector(scheduler, transport, weights, args.optimistic_prefill_attempts, args.dp_size)
    after_prefill = args.disaggregation_decode_allocation_policy == "prefill_complete"
    return DecodeConnector(scheduler, transport, weights, model.info.model.vocab_size, after_prefill)
