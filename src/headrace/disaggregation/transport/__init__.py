"""Carries messages and KV pages between workers, over TCP."""

import msgspec
from msgspec.structs import replace

from headrace.core.config import ServerArgs
from headrace.disaggregation.links import Transport
from headrace.disaggregation.transport.addresses import Peers, listen
from headrace.disaggregation.transport.handshake import Identity
from headrace.disaggregation.transport.tcp import TcpTransport
from headrace.runner.model import LoadedModel


def open_transport(args: ServerArgs, model: LoadedModel) -> Transport:
    """A prefill worker's port is bound when this returns."""
    peers, identity = Peers(args.disaggregation_peers), identity_of(model)
    prefills = args.disaggregation_mode == "prefill"
    listener = listen(args.host, args.disaggregation_bootstrap_port) if prefills else None
    return TcpTransport(lambda: model.pools, identity, args.api_key or args.admin_api_key, peers, listener)


def identity_of(model: LoadedModel) -> Identity:
    """It follows the model's weight updates."""
    architecture = model.config.architecture
    fields = {"architecture": model.config.name, **msgspec.to_builtins(replace(architecture, served_context=None))}
    traits = {name: msgspec.json.encode(value, order="sorted").decode() for name, value in fields.items()}
    layout = ", then ".join(str(pool.layout) for pool in model.pools)
    traits |= {"weight precision": model.info.model.dtype, "KV layout": layout}
    launched = model.fingerprint()
    identity = Identity(traits, launched, launched)
    model.after_update.append(lambda: setattr(identity, "present_weights", model.fingerprint()))
    return identity
