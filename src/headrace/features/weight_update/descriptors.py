"""Fetches a file descriptor that `multiprocessing` has pickled. The library's own way waits for ever."""

import os
import socket
import struct
from multiprocessing import AuthenticationError, connection, current_process, reduction
from typing import Final

from headrace.features.weight_update.incoming_tensors import UpdateError

PATIENCE: Final = 30.0  # seconds; a thread of the sender's answers at once, unless its process is frozen


def fetch_descriptor(address: str, key: int) -> int:
    """The sender hands it over a Unix socket, and only to a process that has its own `authkey`."""
    authkey = current_process().authkey
    try:
        with _connect(address) as sender:
            connection.answer_challenge(sender, authkey)
            connection.deliver_challenge(sender, authkey)
            sender.send((key, os.getpid()))
            return reduction.recv_handle(sender)
    except BlockingIOError:
        raise UpdateError(f"the sender of a tensor's shared memory was silent for {PATIENCE:g} seconds") from None
    except (AuthenticationError, OSError, EOFError) as error:
        raise UpdateError(
            f"the sender did not hand over a tensor's shared memory ({error}); send safetensors or a plain pickle, "
            'or call torch.multiprocessing.set_sharing_strategy("file_system") there'
        ) from error


def _connect(address: str) -> connection.Connection:
    """The kernel keeps the time, because a `Connection` needs a socket that blocks."""
    limit = struct.pack("ll", *divmod(round(PATIENCE * 1e6), 10**6))
    with socket.socket(socket.AF_UNIX) as stream:
        stream.setblocking(True)
        for direction in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            stream.setsockopt(socket.SOL_SOCKET, direction, limit)
        stream.connect(address)
        return connection.Connection(stream.detach())
