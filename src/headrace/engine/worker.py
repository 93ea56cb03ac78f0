"""The program that a `ProcessEngine` starts."""

import gc
import logging
import os
import signal
import sys
import threading
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec

from headrace.config.logging_setup import log_stray_output
from headrace.config.model_args import ModelArgs
from headrace.core.errors import LaunchError
from headrace.core.messages import Message
from headrace.engine.channel import Channel, Failed, FromEngine, Launched, LogLine
from headrace.engine.launch import launch_in_thread
from headrace.engine.shared_fields import CompactSubmit, with_repeats
from headrace.engine.thread import ThreadEngine
from headrace.runner.distributed.leader import load_on_ranks
from headrace.runner.load import load_model

logger = logging.getLogger("headrace.engine.worker")


class _LogForwarder(logging.Handler):
    def __init__(self, channel: Channel[FromEngine, Message | CompactSubmit]) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="backslashreplace").decode()
        self._channel.send(LogLine(record.name, record.levelno, text))


def main() -> NoReturn:
    # A supervisor may send SIGTERM to every process of the server. Only the front end, the process that serves the API,
    # acts on it, because the engine must keep running while the front end drains its requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    args = msgspec.msgpack.decode(connection.recv_bytes(), type=ModelArgs)
    channel: Channel[FromEngine, Message | CompactSubmit] = Channel(connection, Message | CompactSubmit)
    logging.getLogger().addHandler(_LogForwarder(channel))
    logging.getLogger("headrace").setLevel(args.server.log_level.upper())
    if args.server.log_format == "json":
        log_stray_output()
    engine: Future[ThreadEngine] = Future()
    threading.Thread(target=_forward_messages, args=[channel, engine], daemon=True).start()
    load = partial(load_on_ranks, partial(_exit_with, channel)) if args.tp_size > 1 else load_model
    try:
        engine.set_result(launch_in_thread(args, channel.send, load))
        # The objects that exist by now are permanent. Freezing them keeps the garbage collector from walking them,
        # which would leave the device idle.
        gc.freeze()
        channel.send(Launched(engine.result().info))
        cause = engine.result().wait()
    except LaunchError as error:
        cause = str(error)
    except Exception as error:
        logger.exception("The engine did not start")
        cause = f"The engine did not start: {error!r}"
    _exit_with(channel, cause)


def _exit_with(channel: Channel[FromEngine, Message | CompactSubmit], cause: str) -> NoReturn:
    channel.send(Failed(cause))
    channel.flush()
    os._exit(1)


def _forward_messages(channel: Channel[FromEngine, Message | CompactSubmit], engine: Future[ThreadEngine]) -> NoReturn:
    """Forwards messages to the engine. Exits when the front end does, even during a load or a stuck step."""
    try:
        for message in channel:
            engine.result().send(with_repeats(message))
    except Exception:
        logger.exception("The engine could not read a message")
        channel.flush()
    os._exit(1)


if __name__ == "__main__":
    main()
