"""Sessions: token histories that a client extends turn by turn.

The engine knows nothing of sessions, and gets the full prompt for every turn. For a streaming session, which can only
be appended to, the engine is also told to pin the turn's KV cache, so that it is not evicted before the next turn.
"""

import asyncio
import itertools
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Final
from uuid import uuid4

from msgspec import Meta, Struct

from headrace.config.field_types import Seconds
from headrace.core.errors import Field, InvalidRequestError, RequestError
from headrace.core.messages import Aborted
from headrace.service.inputs.history import SessionHistory, SessionTurn
from headrace.service.outputs.sample import Sample
from headrace.service.protocol import limits
from headrace.service.protocol.call import SessionParams

logger = logging.getLogger(__name__)

_TURN_BYTES: Final = 400  # a turn's overhead, beyond its tokens and its id
IDLE_SECONDS: Final = 300.0  # a session that is idle this long may be closed to make room


class SessionOptions(Struct, frozen=True, kw_only=True):
    """The fields of `/open_session`."""

    capacity_of_str_len: int | None = None  # ignored; SGLang requires it and does not use it either
    session_id: Annotated[str, Meta(max_length=limits.MAX_ID_CHARS)] = ""
    streaming: bool = False
    timeout: Seconds | None = None


class _Session:
    def __init__(self, name: str, pin: str | None, timeout: float | None) -> None:
        self.name = name
        self.pin = pin  # the name under which the engine pins its KV; only for streaming sessions
        self.timeout = timeout
        self.rank: int | None = None  # the rank of the replica that has the session's KV
        self.timer: asyncio.TimerHandle | None = None
        self.turns: dict[str, SessionTurn] = {}
        self.last: SessionTurn | None = None
        self.bytes = 0
        self.num_users = 0  # the number of API calls that are using the session
        # Whether a running call is adding a turn to this streaming session.
        self.appending = False
        self.closed = False

    def history(self, params: SessionParams) -> SessionHistory:
        """Returns the part of the session's history that a call with these `params` continues from."""
        if params.replace:
            raise _refuse("`session_params.replace` is not supported: name the turn to go on from as `rid`")
        # Without a `rid`, a streaming session continues from its last turn, and any other starts afresh.
        default_parent = self.last if self.pin else None
        parent = self.turns.get(params.rid) if params.rid else default_parent
        if params.rid and parent is None:
            raise _refuse("`session_params.rid` names no finished turn of this session")
        if self.pin:
            self._check_streaming(params, parent)
        length = 0
        if parent is not None:
            length = parent.prompt_length if params.drop_previous_output else parent.length
        # `offset` works like the end of a slice, so a negative one counts back from the end.
        kept_length = len(range(length)[: params.offset or None])
        return SessionHistory(parent, length).truncate(kept_length)

    def _check_streaming(self, params: SessionParams, parent: SessionTurn | None) -> None:
        offset = params.offset or 0
        if params.drop_previous_output or offset > 0 or (not offset and parent is not self.last):
            raise _refuse("`session_params` asks to rewrite history, but a streaming session only appends")
        if offset and (parent is None or parent.length + offset < parent.prompt_length):
            raise _refuse("`session_params.offset` must fall inside the output of a finished turn")
        if not offset and self.appending:
            raise _refuse("`session_params` names a streaming session whose last turn has not ended")


class SessionUse(Struct):
    """One call's use of a session."""

    session: _Session
    history: SessionHistory
    is_fork: bool  # whether the call reads a streaming session without adding a turn
    samples_left: int
    prompts: dict[int, SessionTurn] = {}  # the turn that each prompt added, by prompt index

    @property
    def pin(self) -> str | None:
        return None if self.is_fork else self.session.pin


class SessionManager:
    """Holds the open sessions, within a limit on their number and on their total size.

    A session stores the tokens of each finished turn, and a new call may continue from any of them. A streaming session
    only appends, and the engine pins its KV between turns. When room runs out, sessions that have long been idle are
    closed.
    """

    def __init__(self, max_sessions: int, loop: asyncio.AbstractEventLoop, unpin: Callable[[str], None]) -> None:
        self._max_sessions = max_sessions
        self._loop = loop
        self._unpin = unpin
        self._open: dict[str, _Session] = {}
        self._idle_since: OrderedDict[str, float] = OrderedDict()  # idle sessions, longest idle first
        # A pin is named by a number and not by the session's id. A client can close a session and reopen its id while
        # the old session's last turn is still running, and the two sessions must not share a pin.
        self._pins = itertools.count()
        self._bytes = 0

    def open(self, options: SessionOptions) -> str:
        name = options.session_id or uuid4().hex
        if name in self._open:
            raise InvalidRequestError((Field("session_id"), f" {name!r} is already open."))
        if not self._make_room(lambda: len(self._open) < self._max_sessions):
            raise RequestError(f"{self._max_sessions} sessions are open, which is the limit. Close one first.", 503)
        pin = f"\0session {next(self._pins)}" if options.streaming else None
        self._open[name] = _Session(name, pin, options.timeout)
        self._update_idle_state(self._open[name])
        return name

    def close(self, name: str) -> None:
        """Closes a session. Its running turns are not aborted."""
        if session := self._open.pop(name, None):
            session.closed = True
            self._idle_since.pop(name, None)
            self._update_idle_state(session)

    def is_busy(self, params: SessionParams | None) -> bool:
        """Whether a new turn would append to a streaming session whose last turn is still running."""
        session = self._open.get(params.id) if params and not params.offset else None
        return session is not None and session.appending

    def enter(self, params: SessionParams, num_samples: int) -> SessionUse:
        """Starts a call's use of a session.

        The use ends once `record` has been called for each sample. If the call is never sent, call `leave` instead.
        """
        session = self._open.get(params.id)
        if session is None:
            raise _refuse("`session_params.id` names no open session: it may have been closed, or have timed out")
        use = SessionUse(session, session.history(params), bool(session.pin and params.offset), num_samples)
        if use.pin and num_samples > 1:
            raise _refuse("`session_params` names a streaming session, which takes one prompt and one sample a turn")
        if not use.is_fork and not self._make_room(lambda: self._bytes < limits.MAX_SESSION_BYTES, session):
            raise RequestError(f"Sessions hold their limit of {limits.MAX_SESSION_BYTES} bytes. Close some.", 503)
        session.num_users += 1
        session.appending |= bool(use.pin)
        self._update_idle_state(session)
        return use

    def record(self, use: SessionUse, sample: Sample) -> None:
        """Adds a finished sample to the session's history, unless it was aborted."""
        session = use.session
        if sample.finish_info and not isinstance(sample.finish_info.reason, Aborted) and not use.is_fork:
            size = len(sample.rid)
            if (prompt := use.prompts.get(sample.prompt_index)) is None:
                mm_items = sample.request.mm_items if sample.request else ()
                prompt = use.prompts[sample.prompt_index] = use.history.with_prompt(sample.prompt_ids, mm_items)
                size += _size(prompt)
            session.last = session.turns[sample.rid] = prompt.with_output(sample.output_ids)
            size += _size(session.last)
            session.bytes += size
            self._bytes += size
        use.samples_left -= 1
        if not use.samples_left:
            self.leave(use)

    def leave(self, use: SessionUse) -> None:
        use.session.num_users -= 1
        use.session.appending &= not use.pin
        self._update_idle_state(use.session)

    def _make_room(self, has_room: Callable[[], bool], asking: _Session | None = None) -> bool:
        """Closes long-idle sessions other than `asking` until `has_room()`. Returns False if too few are idle."""
        while not has_room():
            idle = ((name, since) for name, since in self._idle_since.items() if self._open[name] is not asking)
            name, since = next(idle, (None, 0.0))
            if name is None or self._loop.time() - since < IDLE_SECONDS:
                return False
            logger.warning("Closing the session %r, which has long been idle, to make room", name)
            self.close(name)
        return True

    def _update_idle_state(self, session: _Session) -> None:
        """Brings a session's idle state up to date. Call this after any change to a session.

        If no call is using the session, an open session starts its idle timeout, and a closed session gives up its
        bytes and its pinned KV.
        """
        if session.timer:
            session.timer.cancel()
        if not session.closed:
            self._idle_since.pop(session.name, None)
        if session.num_users:
            return
        if session.closed:
            self._bytes -= session.bytes
            if session.pin:
                self._unpin(session.pin)
            return
        self._idle_since[session.name] = self._loop.time()
        if session.timeout:
            session.timer = self._loop.call_later(session.timeout, self.close, session.name)


def _size(turn: SessionTurn) -> int:
    return _TURN_BYTES + len(turn.added) * turn.added.itemsize + sum(len(each.pixels) for each in turn.mm_items)


def _refuse(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{problem}.", "session_params")
