"""Wraps llguidance's compiler and matcher. Importing this module loads llguidance."""

import re
import time
from collections.abc import Collection
from typing import Final

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from msgspec.structs import replace

from headrace.core.constraint import Grammar, Thinking, mask_allows
from headrace.core.errors import SchemaViolationError
from headrace.text.grammar.budget import ValueCheck, translating
from headrace.text.grammar.ebnf import read_ebnf
from headrace.text.grammar.lark import to_lark
from headrace.text.grammar.limits import TOO_DEEP, GrammarError, invalid_grammar, parse_grammar_json
from headrace.text.grammar.reasoning import ReasoningMasks
from headrace.text.grammar.regex import read_regex
from headrace.text.grammar.relaxing import compile_relaxed
from headrace.text.grammar.schema import read_schema
from headrace.text.grammar.tags import MarkerBuilder, read_structural_tag
from headrace.text.grammar.tools import read_tools
from headrace.text.grammar.tree import Node
from headrace.text.grammar.trial import try_compiling
from headrace.text.grammar.value_checks import ValueChecker, verify_checks
from headrace.text.grammar.wrappers import wrap_answer
from headrace.text.tokenizer import Tokenizer
from headrace.utils.cancellation import check_cancelled

# These limits count work, not time, so a grammar fails at the same token under any load.
_LIMITS: Final = {
    "initial_lexer_fuel": 10_000_000,
    "max_grammar_size": 500_000,
    "max_lexer_states": 250_000,
    "max_items_in_row": 20_000,
    "step_lexer_fuel": 500_000,
    "step_max_items": 200_000,
}

# The limits above miss most of the work in a very ambiguous grammar, so each request also has an allowance of CPU time,
# and fails when the allowance runs out. The allowance starts at `ALLOWANCE_SECONDS`. Computing a token mask adds
# `SECONDS_PER_MASK` to it, up to the starting value, and then subtracts the time that the mask took. A typical mask
# takes a hundredth of `SECONDS_PER_MASK`.
ALLOWANCE_SECONDS: Final = 0.25
SECONDS_PER_MASK: Final = 0.025

_DEAD_END: Final = "no token of this model can continue the text"
_TOO_COMPLEX: Final = "it is too ambiguous or too complex to follow"
_ERROR_REWRITES: Final = {
    "^NoExtension": _DEAD_END,
    "^(parser|lexer) error: [Tt]oo many": _TOO_COMPLEX,
}
_MAX_CAUSE_CHARS: Final = 240


class GrammarVocabulary:
    """llguidance's index of the model's vocabulary, against which grammars are compiled.

    `size` is the number of the model's logits, which may be larger or smaller than the tokenizer's vocabulary.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int]) -> None:
        self.eos_ids = frozenset(token for token in eos_token_ids if 0 <= token < size)
        if not self.eos_ids:
            raise GrammarError("the model has no end-of-sequence token")
        special = {token for token in tokenizer.special_ids if token < size}
        self._special_tokens = {tokenizer.token_text(token): token for token in special}
        adapter = _TokenizerAdapter(tokenizer, size, special | self.eos_ids, min(self.eos_ids))
        self._tokens = LLTokenizer(TokenizerWrapper(adapter), eos_token=sorted(self.eos_ids))
        self.mask_bytes = (size + 7) // 8
        self.tokenizer = tokenizer
        self._vocabulary_args = tokenizer, size, self.eos_ids
        self._marker_masks: dict[tuple[str, str], ReasoningMasks] = {}

    def marker_masks(self, thinking: Thinking) -> ReasoningMasks:
        key = thinking.start, thinking.end
        if key not in self._marker_masks:
            self._marker_masks[key] = ReasoningMasks(*self._vocabulary_args, thinking)
        return self._marker_masks[key]

    def compile(self, grammar: Grammar) -> "CompiledGrammar | None":
        """Compiles a grammar. Returns None if there is nothing to compile, as for a bare reasoning budget.

        If a grammar for tools fails, it is tried again without the keywords of non-strict tools that cannot be
        enforced.
        """
        try:
            return self._compile(grammar)
        except GrammarError as error:
            if grammar.kind != "tools":
                raise
            return compile_relaxed(grammar.text, lambda text: self._compile(replace(grammar, text=text)), error)

    def _compile(self, grammar: Grammar) -> "CompiledGrammar | None":
        source, checks = self._translate(grammar, simplify=False)
        if source is None:
            return None
        size = _try_compiling(source)
        try:
            return self._load(grammar, source, checks, size)
        except GrammarError:
            # llguidance gives up on some combinations of valid keywords, such as two intricate patterns for one string.
            simpler, checks = self._translate(grammar, simplify=True) if "%json" in source else (None, {})
            if simpler is None or simpler == source:
                raise
        return self._load(grammar, simpler, checks, _try_compiling(simpler))

    def _load(self, grammar: Grammar, source: str, checks: dict[str, ValueCheck], size: int) -> "CompiledGrammar":
        limits = LLParserLimits(**_LIMITS, precompute_large_lexemes=True, verbose_errors=False)
        matcher = LLMatcher(self._tokens, source, log_level=0, limits=limits)
        # Each warning names a part of the grammar that would not be enforced.
        if warnings := matcher.get_grammar_warnings():
            raise GrammarError(_cause(warnings[0]))
        verify_checks(checks)
        return CompiledGrammar(grammar.kind, self, matcher, size, checks)

    def _translate(self, grammar: Grammar, simplify: bool) -> tuple[str | None, dict[str, ValueCheck]]:
        """Returns the grammar in Lark, and the checks that its finished JSON values need."""
        try:
            with translating(simplify) as translation:
                tree = self._read(grammar)
                if tree and (grammar.leads or grammar.tails):
                    tree = wrap_answer(tree, grammar.leads, grammar.tails, MarkerBuilder(self._special_tokens))
                return None if tree is None else to_lark(tree), translation.checks
        except RecursionError:
            raise GrammarError(TOO_DEEP) from None

    def _read(self, grammar: Grammar) -> Node | None:
        match grammar.kind:
            case "json_schema":
                return read_schema(parse_grammar_json(grammar.text))
            case "regex":
                return read_regex(grammar.text)
            case "ebnf":
                return read_ebnf(grammar.text)
            case "structural_tag":
                return read_structural_tag(parse_grammar_json(grammar.text), self._special_tokens)
            case "tools":
                return read_tools(grammar.text, self._special_tokens)
            case "thinking_budget":
                return None


class _TokenizerAdapter:
    """Adapts a tokenizer to the interface that llguidance's `TokenizerWrapper` expects."""

    def __init__(self, tokenizer: Tokenizer, size: int, special: set[int], eos: int) -> None:
        # llguidance marks special tokens with the byte 0xFF. UTF-8 text never has that byte, so an ordinary token that
        # contains it is left out.
        self.tokens = [b"" if b"\xff" in piece else piece for piece in tokenizer.all_token_bytes(size)]
        self.special_token_ids = sorted(special)
        self.eos_token_id = eos
        self.bos_token_id = None
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class CompiledGrammar:
    """A matcher in its initial state. It is never advanced: each request works on its own copy."""

    def __init__(
        self, field: str, vocabulary: GrammarVocabulary, matcher: LLMatcher, size: int, checks: dict[str, ValueCheck]
    ) -> None:
        self.field = field
        self.vocabulary = vocabulary
        self.matcher = matcher
        self.first_mask = _mask(matcher, vocabulary)
        self.checks = checks
        # The grammar's memory use, in bytes.
        self.size = size + len(self.first_mask) + sum(len(check.schema) for check in checks.values())

    def start(self) -> "GrammarMatcher":
        return GrammarMatcher(self)


class GrammarMatcher:
    """One request's `Constraint`.

    All the costly work happens in `mask`, which may run on another thread. `advance` only checks and records the token,
    and the next `mask` passes it to llguidance. The first mask comes with the compiled grammar, so the llguidance
    matcher is not copied until the second is needed.

    If a token completes a JSON value that fails its check, the next `mask` raises. A number at the end of the output is
    complete only with the EOS token, so `mask` checks it in advance, and `advance` raises if that token comes.
    """

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._copy: LLMatcher | None = None
        self._mask: bytes | None = grammar.first_mask
        self._allowance = ALLOWANCE_SECONDS
        self._history: list[tuple[int, float]] = []  # each token, with the allowance before it
        self._pending_token: int | None = None  # the last token, if llguidance has not consumed it yet
        # Whether an EOS token has ended the text. llguidance is never given the EOS token, so rolling that token back
        # only clears this flag.
        self._ended = False
        self._checker = ValueChecker(grammar.field, grammar.checks) if grammar.checks else None
        self._violation_at_eos: SchemaViolationError | None = None

    def mask(self) -> bytes:
        if self._mask is None:
            try:
                self._mask = self._next_mask()
            except GrammarError as error:
                raise invalid_grammar(self._grammar.field, error) from None
        return self._mask

    def advance(self, token: int) -> bool:
        if self._ended or not mask_allows(self.mask(), token):
            raise invalid_grammar(self._grammar.field, f"it does not allow token {token} here")
        if token in self._grammar.vocabulary.eos_ids:
            if self._violation_at_eos:
                raise self._violation_at_eos
            self._ended = True
        else:
            self._mask = None
            self._history.append((token, self._allowance))
            self._pending_token = token
        return self._ended

    def needs_check(self) -> bool:
        if self._checker is None or self._mask is not None:
            return False
        self._consume_pending_token()
        return bool(self._checker.new_values(self._matcher())) or self._may_end_in_number(self._checker)

    def roll_back(self, tokens: int) -> None:
        """Undoes the last `tokens` tokens, and any failure that they caused."""
        if tokens and self._ended:
            self._ended = False
            tokens -= 1
        if not tokens:
            return
        self._mask = None
        _, self._allowance = self._history[-tokens]
        del self._history[-tokens:]
        if self._pending_token is not None:
            self._pending_token = None
            tokens -= 1
        # A matcher that has failed cannot roll back, so a fresh copy replays the other tokens.
        if self._matcher().is_error():
            self._copy = None
            self._matcher().consume_tokens([token for token, _ in self._history])
        elif tokens:
            self._matcher().rollback(tokens)
        if self._checker:
            self._checker.skip_new_values(self._matcher())

    def _consume_pending_token(self) -> None:
        if self._pending_token is not None:
            # If llguidance rejects the token, the matcher stays in its error state, and the next `_mask` raises.
            self._matcher().consume_token(self._pending_token)
            self._pending_token = None

    def _next_mask(self) -> bytes:
        self._consume_pending_token()
        started = time.thread_time()
        mask = _mask(self._matcher(), self._grammar.vocabulary)
        self._allowance = min(self._allowance + SECONDS_PER_MASK, ALLOWANCE_SECONDS) - (time.thread_time() - started)
        if self._checker:
            self._check_values(self._checker)
        if self._allowance < 0:
            raise GrammarError(_TOO_COMPLEX)
        return mask

    def _check_values(self, checker: ValueChecker) -> None:
        matcher = self._matcher()
        if violation := checker.violation(matcher):
            raise violation
        checker.skip_new_values(matcher)
        self._violation_at_eos = None
        if self._may_end_in_number(checker):
            ended = matcher.deep_copy()
            ended.consume_token(min(self._grammar.vocabulary.eos_ids))
            self._violation_at_eos = checker.violation(ended)

    def _may_end_in_number(self, checker: ValueChecker) -> bool:
        """Returns whether an EOS token here could finish a number that needs a check."""
        if not (checker.checks_numbers and self._history):
            return False
        last_token, _ = self._history[-1]
        last_byte = self._grammar.vocabulary.tokenizer.token_bytes(last_token)[-1:]
        return last_byte.isdigit() and self._matcher().is_accepting()

    def _matcher(self) -> LLMatcher:
        if self._copy is None:
            self._copy = self._grammar.matcher.deep_copy()
        return self._copy


def _try_compiling(source: str) -> int:
    """Returns the bytes that compiling takes. Raises if it is not safe to compile in this process."""
    size = try_compiling(source, _LIMITS, llguidance.__path__[0], check_cancelled)
    if size is None:
        raise GrammarError("compiling it takes too much time or memory")
    return size


def _mask(matcher: LLMatcher, vocabulary: GrammarVocabulary) -> bytes:
    """Returns the token bitmask. Raises on an error or a dead end, where llguidance's own mask would allow EOS."""
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise GrammarError(_cause(matcher.get_error()))
    if matcher.is_stopped() and not matcher.is_accepting():
        raise GrammarError(_DEAD_END)
    return mask[: vocabulary.mask_bytes]


def _cause(error: str) -> str:
    """Shortens llguidance's error, which quotes Lark source that the user never saw and may add a backtrace."""
    for pattern, cause in _ERROR_REWRITES.items():
        if re.search(pattern, error.partition("\n")[0]):
            return cause
    first, *rest = re.sub(r"at \d+\(\d+\): |failed to compile JSON schema: ", "", error).splitlines()
    details = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join([first, *details[:1]])[:_MAX_CAUSE_CHARS].rstrip(". ")
