import msgspec

from headrace.core.messages import WeightSpan
from headrace.core.sampling import TokenLogprob
from headrace.features.disaggregation.peer_messages import PeerMessage
from headrace.features.disaggregation.transport import handshake


def test_the_wire_names_change_only_with_the_protocol_version():
    """The handshake compares only the version, so a rename without a new one would break pairs that it accepted."""
    names = {kind.__struct_config__.tag: " ".join(kind.__struct_encode_fields__) for kind in PeerMessage.__args__}
    assert (handshake.VERSION, names) == (
        3,
        {
            "Notice": "number rooms replicas",
            "Withdraw": "number",
            "Ask": "transfer room request_hash after_prefill replicas",
            "WrongReplicaCount": "transfer replicas",
            "Offer": "transfer",
            "Pull": "transfer",
            "TransferDone": "transfer tokens logprobs version cached_tokens prefill_spans weights",
            "Cancel": "transfer cause",
            "Refuse": "room cause",
        },
    )
    assert msgspec.to_builtins(WeightSpan("v", 0, 1)) == {"version": "v", "start": 0, "end": 1}
    assert list(msgspec.to_builtins(TokenLogprob(7, -1.0)))[:2] == [7, -1.0]
