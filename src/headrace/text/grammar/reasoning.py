"""Suspends a grammar while the model reasons, and forces the end marker when the reasoning budget is spent.

Reasoning is the text between a start marker and an end marker, such as `<think>` and `</think>`. The reasoning budget
is the number of tokens that a request allows for it. A mask has one bit for each token, set if the token is allowed.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct

from headrace.core.constraint import Constraint, Thinking, mask_allows
from headrace.text.chat.parsers.reasoning_tracker import ReasoningPhase, ReasoningState, ReasoningTracker
from headrace.text.tokenizer import Tokenizer


class ReasoningMasks:
    """Token masks for one pair of reasoning markers.

    `opening` allows the tokens that continue the start marker. `reasoning` allows the tokens that may appear during
    reasoning. `closing` allows only the token that continues the end marker, for when the budget is spent. Each is a
    list of masks, indexed by how many bytes of the marker the output already ends with.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: Collection[int], thinking: Thinking) -> None:
        self.tokenizer = tokenizer
        self._size = size
        start, end = thinking.start.encode(), thinking.end.encode()
        # Keep only the tokens that can be part of a marker, or can complete one.
        pieces = {
            token: piece
            for token, piece in enumerate(tokenizer.all_token_bytes(size))
            if piece and (start[-1] in piece or end[-1] in piece or piece in start or piece in end)
            if token not in tokenizer.special_ids or piece in start or piece in end
        }
        self.opening = [self._mask(_continuing_marker(start[at:], pieces)) for at in range(len(start))]
        self.closing = [self._mask(_longest_prefix_token(end[at:], pieces)) for at in range(len(end))]
        # While the model reasons, forbid EOS. Also forbid any token that completes the end marker and goes on with more
        # text, because that text would belong to the answer without having been checked by the grammar.
        self.reasoning = [
            self._mask([*eos_ids, *_overshooting(end[:at], end, pieces)], inverted=True) for at in range(len(end))
        ]

    def _mask(self, tokens: Iterable[int], inverted: bool = False) -> bytes:
        bits = sum(1 << token for token in set(tokens))
        return (bits ^ ((1 << self._size) - 1) if inverted else bits).to_bytes((self._size + 7) // 8, "little")


def _continuing_marker(rest_of_marker: bytes, pieces: dict[int, bytes]) -> list[int]:
    return [
        token
        for token, piece in pieces.items()
        if rest_of_marker.startswith(piece) or piece.rstrip(b"\n") == rest_of_marker
    ]


def _longest_prefix_token(rest: bytes, pieces: dict[int, bytes]) -> list[int]:
    """Returns a list with the longest token that is a prefix of `rest`, or an empty list if there is none.

    If two tokens have the same bytes, the higher id wins. That id is the added token, which is the form of the marker
    that the model was trained on.
    """
    fitting = [(len(piece), token) for token, piece in pieces.items() if rest.startswith(piece)]
    return [token for _, token in sorted(fitting)[-1:]]


def _overshooting(matched: bytes, end: bytes, pieces: dict[int, bytes]) -> list[int]:
    """Returns the tokens that add text after the end marker. Line breaks are allowed, since the parser drops them."""
    return [token for token, piece in pieces.items() if (matched + piece).partition(end)[2].strip(b"\n")]


class _HistoryEntry(Struct, frozen=True, gc=False):
    reasoning_state: ReasoningState
    token: int = -1  # the token that led to this state
    grammar_tokens: int = 0  # how many tokens the grammar has consumed
    # False if the output so far has already broken the grammar, so that it is valid only as part of the start marker.
    fits_grammar: bool = True


class ReasoningConstraint:
    """A `Constraint` that applies `grammar` only outside the reasoning. With no grammar, it only enforces the budget.

    The first tokens may begin either the start marker or the answer. While that is undecided, the mask allows both, and
    the grammar consumes the tokens that fit it. If they turn out to be the marker, the grammar is rolled back.
    `_states` has the initial state and one entry for each token, so that `roll_back` can return to any of them.
    """

    def __init__(self, masks: ReasoningMasks, thinking: Thinking, grammar: Constraint | None) -> None:
        self._masks = masks
        self._budget = thinking.budget
        self._grammar = grammar
        self._tracker = ReasoningTracker(masks.tokenizer, thinking)
        self._states = [_HistoryEntry(self._tracker.initial)]

    def mask(self) -> bytes | None:
        state = self._states[-1]
        reasoning_state, matched = state.reasoning_state, len(state.reasoning_state.matched)
        if (
            reasoning_state.phase is ReasoningPhase.THINKING
            and self._budget is not None
            and reasoning_state.tokens >= self._budget
        ):
            return self._masks.closing[matched]
        if self._grammar is None:
            return None
        if reasoning_state.phase is ReasoningPhase.THINKING:
            return self._masks.reasoning[matched]
        if reasoning_state.phase is ReasoningPhase.ANSWERING:
            return self._grammar.mask()
        opening = self._masks.opening[matched]
        return _union(opening, self._grammar.mask()) if state.fits_grammar else opening

    def advance(self, token: int) -> bool:
        state = self._states[-1]
        reasoning_state = self._tracker.step(state.reasoning_state, token)
        if self._grammar is None or ReasoningPhase.THINKING in (state.reasoning_state.phase, reasoning_state.phase):
            if self._grammar:
                # Any tokens that the grammar has consumed so far have turned out to be the start marker.
                self._grammar.roll_back(state.grammar_tokens)
            self._states.append(_HistoryEntry(reasoning_state, token))
            return False
        undecided = reasoning_state.phase is ReasoningPhase.UNDECIDED
        if undecided and not (state.fits_grammar and mask_allows(self._grammar.mask(), token)):
            self._states.append(_HistoryEntry(reasoning_state, token, state.grammar_tokens, fits_grammar=False))
            return False
        ended = self._grammar.advance(token)
        self._states.append(_HistoryEntry(reasoning_state, token, state.grammar_tokens + 1))
        return ended

    def needs_check(self) -> bool:
        return self._grammar is not None and self._grammar.needs_check()

    def roll_back(self, tokens: int) -> None:
        kept = len(self._states) - tokens
        # The state to return to may be UNDECIDED, in which the output could be either the start marker or the answer.
        # If the start marker followed, the grammar has since been rolled back past the tokens that it had consumed in
        # that state. So go back to the beginning of the output, and replay the tokens that are kept.
        restart = 1 if self._states[kept - 1].reasoning_state.phase is ReasoningPhase.UNDECIDED else kept
        replayed = [state.token for state in self._states[restart:kept]]
        if self._grammar:
            self._grammar.roll_back(self._states[-1].grammar_tokens - self._states[restart - 1].grammar_tokens)
        del self._states[restart:]
        for token in replayed:
            self.advance(token)


def _union(first: bytes, second: bytes | None) -> bytes | None:
    if second is None:
        return None
    return (int.from_bytes(first, "little") | int.from_bytes(second, "little")).to_bytes(len(first), "little")
