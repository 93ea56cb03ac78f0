"""Carries messages and KV pages between workers, over TCP."""

import msgspec
from msgspec.structs import replace

from headrace.config.model_args import ModelArgs
from headrace.features.disaggregation.transport.addresses import PeerAllowlist
from headrace.features.disaggregation.transport.handshake import KvCompatibility
from headrace.features.disaggregation.transport.listener import listen
from headrace.features.disaggregation.transport.tcp import TcpTransport
from headrace.features.disaggregation.transport_events import Transport
from headrace.features.disaggregation.weights import ServedWeights
from headrace.runner.model import LoadedModel


def open_transport(args: ModelArgs, model: LoadedModel, weights: ServedWeights) -> Transport:
    """Creates the transport. On a prefill worker, the bootstrap port is bound when this returns."""
    peers, traits = PeerAllowlist(args.disaggregation_peers), traits_of(model)
    prefills = args.disaggregation_mode == "prefill"
    listener = listen(args.server.host, args.disaggregation_bootstrap_port) if prefills else None
    key = args.server.api_key or args.server.admin_api_key
    return TcpTransport(lambda: model.pools, lambda: KvCompatibility(traits, weights.id), key, peers, listener)


def traits_of(model: LoadedModel) -> dict[str, str]:
    """Returns everything but the weights that determines a prompt's KV, keyed by the names that errors show."""
    architecture = model.config.architecture
    fields = {"architecture": model.config.name, **msgspec.to_builtins(replace(architecture, served_context=None))}
    traits = {name: msgspec.json.encode(value, order="sorted").decode() for name, value in fields.items()}
    layout = ", then ".join(str(pool.layout) for pool in model.pools)
    return traits | {"weight precision": model.info.model.dtype, "KV layout": layout}
