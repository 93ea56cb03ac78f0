"""Fetches the file descriptor of a tensor's shared memory from the process that pickled the tensor.

`multiprocessing` pickles a descriptor as a socket address and a key, with which the receiver asks the sender for it.
This module makes that request itself, because the library's own function has no timeout.
"""

import os
import socket
import struct
from multiprocessing import AuthenticationError, connection, current_process, reduction
from typing import Final

from headrace.features.weight_update.incoming_tensors import UpdateError

# A thread in the sender answers at once, unless the sender's process is frozen.
TIMEOUT_SECONDS: Final = 30.0


def fetch_descriptor(address: str, key: int) -> int:
    """Receives the descriptor over a Unix socket. The sender serves only processes that share its `authkey`."""
    authkey = current_process().authkey
    try:
        with _connect(address) as sender:
            connection.answer_challenge(sender, authkey)
            connection.deliver_challenge(sender, authkey)
            sender.send((key, os.getpid()))
            return reduction.recv_handle(sender)
    except BlockingIOError:
        raise UpdateError(
            f"the sender of a tensor's shared memory was silent for {TIMEOUT_SECONDS:g} seconds"
        ) from None
    except (AuthenticationError, OSError, EOFError) as error:
        raise UpdateError(
            f"the sender did not hand over a tensor's shared memory ({error}); send safetensors or a plain pickle, "
            'or call torch.multiprocessing.set_sharing_strategy("file_system") there'
        ) from error


def _connect(address: str) -> connection.Connection:
    """Connects with kernel-level timeouts, because a `Connection` needs a blocking socket."""
    limit = struct.pack("ll", *divmod(round(TIMEOUT_SECONDS * 1e6), 10**6))  # a `struct timeval`
    with socket.socket(socket.AF_UNIX) as stream:
        stream.setblocking(True)
        for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            stream.setsockopt(socket.SOL_SOCKET, direction, limit)
        stream.connect(address)
        return connection.Connection(stream.detach())
