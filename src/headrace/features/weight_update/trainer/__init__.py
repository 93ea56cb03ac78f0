"""The weight transports that need torch. Import these modules only on use, and after `require_torch`."""

from importlib.util import find_spec

from headrace.features.weight_update.incoming_tensors import UpdateError


def require_torch(purpose: str) -> None:
    if find_spec("torch") is None:
        raise UpdateError(f"{purpose} needs torch on the server: run pip install '.[distributed]' in Headrace's folder")
