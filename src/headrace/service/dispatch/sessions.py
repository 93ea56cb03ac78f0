"""Sessions: token histories that a caller extends turn by turn. The engine sees only whole prompts, and pins."""

import asyncio
import itertools
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Annotated, Final
from uuid import uuid4

from msgspec import Meta, Struct

from headrace.config.server_args import Seconds
from headrace.core.errors import InvalidRequestError, RequestError
from headrace.core.messages import Aborted
from headrace.service.inputs.history import SessionHistory, SessionTurn
from headrace.service.outputs.sample import Sample
from headrace.service.protocol import limits
from headrace.service.protocol.call import SessionParams

logger = logging.getLogger(__name__)

_TURN_BYTES: Final = 400  # what a turn's objects take, beside its tokens and its id
IDLE_SECONDS: Final = 300.0  # after this long without a turn, a session gives way to one that needs its room


class SessionOptions(Struct, frozen=True, kw_only=True):
    """The fields of `/open_session`."""

    capacity_of_str_len: int | None = None  # SGLang asks for it, and does not use it either
    session_id: Annotated[str, Meta(max_length=limits.MAX_ID_CHARS)] = ""
    streaming: bool = False
    timeout: Seconds | None = None


class _Session:
    def __init__(self, name: str, pin: str | None, timeout: float | None) -> None:
        self.name = name
        self.pin = pin  # only a streaming session has one
        self.timeout = timeout
        self.rank: int | None = None  # of the replica that has its KV
        self.timer: asyncio.TimerHandle | None = None
        self.turns: dict[str, SessionTurn] = {}
        self.last: SessionTurn | None = None
        self.bytes = 0
        self.visits = 0
        self.appending = False
        self.closed = False

    def history(self, params: SessionParams) -> SessionHistory:
        if params.replace:
            raise _refuse("`session_params.replace` is not supported: name the turn to go on from as `rid`")
        parent = self.turns.get(params.rid) if params.rid else self.last if self.pin else None
        if params.rid and parent is None:
            raise _refuse("`session_params.rid` names no finished turn of this session")
        if self.pin:
            self._check_streaming(params, parent)
        length = 0 if parent is None else parent.prompt_length if params.drop_previous_output else parent.length
        return SessionHistory(parent, length).cut(len(range(length)[: params.offset or None]))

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
    is_fork: bool  # it reads a streaming session, and leaves no turn
    samples_left: int
    prompts: dict[int, SessionTurn] = {}  # by their index in the call

    @property
    def pin(self) -> str | None:
        return None if self.is_fork else self.session.pin


class Sessions:
    def __init__(self, most: int, loop: asyncio.AbstractEventLoop, unpin: Callable[[str], None]) -> None:
        self._most = most
        self._loop = loop
        self._unpin = unpin
        self._open: dict[str, _Session] = {}
        self._idle_since: OrderedDict[str, float] = OrderedDict()  # of those with no turn running, longest first
        self._pins = itertools.count()  # an id can be opened again while its last turn still runs
        self._bytes = 0

    def open(self, options: SessionOptions) -> str:
        name = options.session_id or uuid4().hex
        if name in self._open:
            raise InvalidRequestError(f"`session_id` {name!r} is already open.", "session_id")
        if not self._make_room(lambda: len(self._open) < self._most):
            raise RequestError(f"{self._most} sessions are open, which is the limit. Close one first.", 503)
        pin = f"\0session {next(self._pins)}" if options.streaming else None
        self._open[name] = _Session(name, pin, options.timeout)
        self._rest(self._open[name])
        return name

    def close(self, name: str) -> None:
        """Turns that are running go on to their end."""
        if session := self._open.pop(name, None):
            session.closed = True
            self._idle_since.pop(name, None)
            self._rest(session)

    def is_busy(self, params: SessionParams | None) -> bool:
        """Whether a turn would have to follow one that has not ended."""
        session = self._open.get(params.id) if params and not params.offset else None
        return session is not None and session.appending

    def enter(self, params: SessionParams, samples: int) -> SessionUse:
        """Follow it with one `record` for each sample, or with `leave`."""
        session = self._open.get(params.id)
        if session is None:
            raise _refuse("`session_params.id` names no open session: it may have been closed, or have timed out")
        visit = SessionUse(session, session.history(params), bool(session.pin and params.offset), samples)
        if visit.pin and samples > 1:
            raise _refuse("`session_params` names a streaming session, which takes one prompt and one sample a turn")
        if not visit.is_fork and not self._make_room(lambda: self._bytes < limits.MAX_SESSION_BYTES, session):
            raise RequestError(f"Sessions hold their limit of {limits.MAX_SESSION_BYTES} bytes. Close some.", 503)
        session.visits += 1
        session.appending |= bool(visit.pin)
        self._rest(session)
        return visit

    def record(self, visit: SessionUse, choice: Sample) -> None:
        """Take a sample that has ended. An aborted one leaves the history as it was."""
        session = visit.session
        if choice.ending and not isinstance(choice.ending.reason, Aborted) and not visit.is_fork:
            size = len(choice.rid)
            if (prompt := visit.prompts.get(choice.prompt_index)) is None:
                mm_items = choice.request.mm_items if choice.request else ()
                prompt = visit.prompts[choice.prompt_index] = visit.history.with_prompt(choice.prompt_ids, mm_items)
                size += _size(prompt)
            session.last = session.turns[choice.rid] = prompt.with_output(choice.output_ids)
            size += _size(session.last)
            session.bytes += size
            self._bytes += size
        visit.samples_left -= 1
        if not visit.samples_left:
            self.leave(visit)

    def leave(self, visit: SessionUse) -> None:
        visit.session.visits -= 1
        visit.session.appending &= not visit.pin
        self._rest(visit.session)

    def _make_room(self, has_room: Callable[[], bool], asking: _Session | None = None) -> bool:
        """Closes sessions that seem abandoned, until there is room."""
        while not has_room():
            idle = ((name, since) for name, since in self._idle_since.items() if self._open[name] is not asking)
            name, since = next(idle, (None, 0.0))
            if name is None or self._loop.time() - since < IDLE_SECONDS:
                return False
            logger.warning("Closing the session %r, which has long been idle, to make room", name)
            self.close(name)
        return True

    def _rest(self, session: _Session) -> None:
        """After any change: a session that nobody reads is freed if it is closed, and else starts to time out."""
        if session.timer:
            session.timer.cancel()
        if not session.closed:
            self._idle_since.pop(session.name, None)
        if session.visits:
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
