"""Profiles: a trace of the engine's steps, saved as a file that Perfetto opens."""

import asyncio
import gzip
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated, Final, Literal
from uuid import uuid4

from msgspec import Meta, Struct

from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import ControlReply, StartProfileReq, StopProfileReq
from headrace.service.dispatch.control_calls import ControlCalls

logger = logging.getLogger(__name__)

PROFILER_DIR_VARIABLE: Final = "SGLANG_TORCH_PROFILER_DIR"

_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{0,64}\Z")]


class ProfileOptions(Struct, frozen=True, kw_only=True):
    output_dir: Annotated[str, Meta(max_length=1024)] = ""
    profile_prefix: _Name = ""
    profile_id: _Name = ""
    start_step: Annotated[int, Meta(ge=0, lt=2**31)] = 0  # the number of steps to skip, counted from now
    num_steps: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    activities: tuple[Literal["CPU", "GPU"], ...] = ()  # ignored: a step is timed as a whole on any device
    merge_profiles: bool = False  # ignored: there is only ever one file
    with_stack: bool = False
    record_shapes: bool = False
    profile_by_stage: bool = False
    profile_stages: tuple[str, ...] = ()


_UNSUPPORTED: Final = ("with_stack", "record_shapes", "profile_by_stage", "profile_stages")


class ProfileStateError(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(message, 409)


class _ActiveProfile(Struct, frozen=True):
    path: Path
    saving: asyncio.Task[str | None]  # the task that writes the file, and returns an error message or None


class Profiler:
    """Takes one profile at a time. The engine records it, and replies with the trace when the profile ends."""

    def __init__(self, controls: ControlCalls) -> None:
        self._controls = controls
        self._active: _ActiveProfile | None = None

    async def start(self, options: ProfileOptions) -> Path:
        """Returns the path that the trace will be written to, after `num_steps` steps or on `stop`."""
        for name in _UNSUPPORTED:
            if getattr(options, name):
                raise InvalidRequestError(f"`{name}` is not supported: a profile times whole steps.", name)
        path = await asyncio.to_thread(_choose_path, options)
        if self._active and not self._active.saving.done():
            raise ProfileStateError("A profile is already being taken.")
        trace = self._controls.ask(lambda call_id: StartProfileReq(call_id, options.start_step, options.num_steps))
        self._active = _ActiveProfile(path, asyncio.create_task(_save(trace, path)))
        return path

    async def stop(self) -> Path:
        """Returns the trace's path once the file is written. The profile may have reached `num_steps` already."""
        if self._active is None:
            raise ProfileStateError("No profile is being taken.")
        active = self._active
        self._controls.ask(StopProfileReq)
        error_message = await asyncio.shield(active.saving)
        if self._active is active:
            self._active = None
        if error_message:
            raise RequestError(error_message, 500)
        return active.path


def _choose_path(options: ProfileOptions) -> Path:
    directory = Path(options.output_dir or os.environ.get(PROFILER_DIR_VARIABLE) or tempfile.gettempdir()).absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"`output_dir` cannot be written to: {error}.", "output_dir") from None
    parts = (options.profile_prefix, options.profile_id or time.strftime("%Y%m%d-%H%M%S"), uuid4().hex[:8])
    return directory / f"{'-'.join(filter(None, parts))}.trace.json.gz"


async def _save(trace: asyncio.Future[ControlReply], path: Path) -> str | None:
    reply = await trace
    if not reply.success:
        return reply.message
    try:
        await asyncio.to_thread(_write, reply.document, path)
    except OSError as error:
        logger.warning("Cannot write the profile %r: %s", str(path), error.strerror)
        return f"Cannot write {path}: {error.strerror}."
    logger.info("Wrote the profile %r", str(path))
    return None


def _write(payload: bytes, path: Path) -> None:
    """Writes a temporary file and renames it to `path`, so that a client that polls never reads a partial trace."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(gzip.compress(payload))
    partial.replace(path)
