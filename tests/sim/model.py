"""A fake model, grammar and stop matcher, and the answer that they give a request run alone."""

from headrace.core.errors import InvalidRequestError
from headrace.core.messages import Aborted, ReachedLength, Stopped
from headrace.core.sampling import StopMatch, TokenLogprob
from headrace.core.step import PAGE_TOKENS

VOCAB = 48
EOS = 0
POISON = VOCAB - 1  # a prompt that ends with it gives logits that cannot be sampled
EVERY_TOKEN = tuple(range(VOCAB))
GRAMMAR_GAVE_UP = "the grammar gave up"
BAD_LOGITS = "the logits are not finite"


def kv_value(token, position, digest, weights, adapter, salt):
    """Returns a fake KV value, which depends on everything before it and on the prefix cache namespace."""
    return hash((token, position, digest, weights, adapter, salt)) % 1_000_003


def salt_of(spec):
    return len("".join(spec.cache_namespace))


def page_weight(position):
    """Makes the digest of a context depend on the order of its pages."""
    return position // PAGE_TOKENS + 1


def score(digest, token):
    return TokenLogprob(token, -(hash((digest, token)) % 1000) / 100)


def sample_token(digest, sampler, history, banned, allowed):
    choices = EVERY_TOKEN
    if banned or allowed is not None:
        mask = -1 if allowed is None else int.from_bytes(allowed, "little")
        choices = [token for token in choices if mask >> token & 1 and token not in banned]
    return choices[hash((digest, sampler.seed, sampler.sample_index, sum(history))) % len(choices)]


def with_repeats(banned, ban, tokens, allowed):
    recent = tokens[-ban.window :]
    seen = {tuple(recent[at : at + ban.size]) for at in range(len(recent) - ban.size + 1)}
    lead = tokens[len(tokens) - ban.size + 1 :]
    wider = {*banned, *(token for token in EVERY_TOKEN if (*lead, token) in seen and token not in ban.exempt)}
    mask = -1 if allowed is None else int.from_bytes(allowed, "little")
    return wider if any(mask >> token & 1 for token in EVERY_TOKEN if token not in wider) else banned


class FakeConstraint:
    """Grammar `"5"` is five tokens that alternate in parity, then EOS. `"5!"` fails where it would end.

    With a `?`, every other token finishes a value that needs a check. In `"5!?"`, the last check fails.
    """

    def __init__(self, text):
        self._length, self._gives_up = int(text.rstrip("!?")), "!" in text
        self._has_checks = "?" in text
        self._taken = 0

    def mask(self):
        if self._taken == self._length and self._gives_up:
            raise InvalidRequestError(GRAMMAR_GAVE_UP)
        tokens = [EOS] if self._taken == self._length else range(1 + self._taken % 2, VOCAB, 2)
        return sum(1 << token for token in tokens).to_bytes(VOCAB // 8, "little")

    def advance(self, token):
        assert int.from_bytes(self.mask(), "little") >> token & 1, "a token broke its grammar"
        self._taken += 1
        return token == EOS

    def needs_check(self):
        return self._has_checks and self._taken % 2 == 1

    def roll_back(self, tokens):
        self._taken -= tokens


class FakeStopMatcher:
    """Matches where two tokens in a row add up to a multiple of 13."""

    def __init__(self):
        self._seen = []

    def feed(self, token):
        self._seen.append(token)
        count = len(self._seen)
        return StopMatch("stop", count - 2, count) if count > 1 and sum(self._seen[-2:]) % 13 == 0 else None


def stop_matcher_for(spec):
    return FakeStopMatcher() if spec.stop.strings else None


class ReferenceAnswer:
    """The expected answer, from a loop with no pages, batches, chunks or cache.

    `weights_before(position)` returns the weights that must have computed each token before that position.
    """

    def __init__(self, spec, weights_before, answer_window=0):
        self.tokens, self.logprobs, self.prompt_logprobs = [], [], []
        self._spec, self._weights_before, self._salt = spec, weights_before, salt_of(spec)
        self._digest, self._read_by, self._terms, self._answer_window = 0, [], {}, answer_window
        if spec.logprobs and spec.logprobs.prompt_start is not None:
            for position in range(spec.logprobs.prompt_start + 1, len(spec.prompt)):
                self.prompt_logprobs.append(score(self._digest_of(spec.prompt[:position]), spec.prompt[position]))
        try:
            self.reason = self._generate(spec)
        except InvalidRequestError as error:
            self.reason = Aborted(error.message, 400)

    def _digest_of(self, tokens):
        weights = self._weights_before(len(tokens))
        if weights[: len(self._read_by)] != self._read_by:
            self._digest, self._read_by = 0, []
        for position in range(len(self._read_by), len(tokens)):
            if self._answer_window and position - self._answer_window >= len(self._spec.prompt):
                self._digest -= self._terms[position - self._answer_window]
            value = kv_value(
                tokens[position], position, self._digest, weights[position], self._spec.adapter, self._salt
            )
            self._terms[position] = page_weight(position) * value
            self._digest += self._terms[position]
        self._read_by = weights
        return self._digest

    def _generate(self, spec):
        stop, matcher = spec.stop, stop_matcher_for(spec)
        constraint = FakeConstraint(spec.grammar.text) if spec.grammar else None
        allowed = constraint.mask() if constraint else None
        if stop.max_new_tokens and spec.prompt[-1] == POISON:
            return Aborted(BAD_LOGITS, 500)
        while len(self.tokens) < stop.max_new_tokens:
            must_end = allowed is not None and allowed[0] & 1
            banned = stop.token_ids if len(self.tokens) < stop.min_new_tokens and not must_end else ()
            if ban := spec.sampler.ngram_ban:
                banned = with_repeats(banned, ban, spec.prompt + self.tokens, allowed)
            digest = self._digest_of(spec.prompt + self.tokens)
            token = sample_token(digest, spec.sampler, self.tokens if spec.sampler.penalizes else [], banned, allowed)
            self.tokens.append(token)
            self.logprobs.append(score(digest, token))
            has_ended = constraint and constraint.advance(token)
            if constraint and not has_ended and constraint.needs_check():
                constraint.mask()
            if token in stop.token_ids:
                return Stopped(token)
            if matcher and (match := matcher.feed(token)) and len(self.tokens) >= stop.min_new_tokens:
                return Stopped(match)
            if has_ended:
                return Stopped(token)
            if constraint and len(self.tokens) < stop.max_new_tokens:
                allowed = constraint.mask()
        return ReachedLength(stop.max_new_tokens)
