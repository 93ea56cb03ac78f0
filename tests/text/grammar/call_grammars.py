"""Compiles tool-call grammars for a vocabulary of single bytes and a format's markers, and samples from them."""

import json
import random
import re
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from headrace.core.constraint import Thinking
from headrace.text.chat.formats.writer import write_calls
from headrace.text.chat.parsers.answer import create_parser
from headrace.text.chat.parsers.pieces import ToolCall, blocks
from headrace.text.grammar.budget import translating
from headrace.text.grammar.lark import to_lark
from headrace.text.grammar.tools import ToolRules, read_tools

EOS = 255  # No text has this byte.
# What a published tokenizer might hold as one token.
_MARKER = re.compile(r'\]<\]minimax\[>\[|<\|"\|>|(?<=[</])｜\w+｜|<[^<>\s="]{3,}>|\[[A-Z_]+\]')  # noqa: RUF001
_CLOSERS = b"\"'}]),<\n"


class _Vocabulary:
    eos_token_id, bos_token_id = EOS, None

    def __init__(self, markers):
        self.special = {marker: token for token, marker in enumerate(markers, EOS + 1)}
        self.tokens = [*(bytes([byte]) for byte in range(EOS)), b"<eos>", *(each.encode() for each in markers)]
        self.special_token_ids = [EOS, *self.special.values()]
        self._split = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self.index = LLTokenizer(TokenizerWrapper(self), slices=[])

    def __call__(self, text):
        pieces = self._split.split(text if isinstance(text, str) else text.decode())
        return [token for each in pieces for token in ([self.special[each]] if each in self.special else each.encode())]


_vocabulary = cache(_Vocabulary)


class CallGrammar:
    """With `special`, the format's markers are special tokens, and otherwise plain text."""

    def __init__(self, chat_format, functions, *, special=False, required=True, parallel=True, **options):
        markers = _MARKER.findall("\n".join(chat_format.answer_markers())) if special else ()
        self.format, self.vocabulary = chat_format, _vocabulary(tuple(dict.fromkeys(markers)))
        self._rules = ToolRules(chat_format, functions, required, parallel, **options)
        with translating():
            source = to_lark(read_tools(self._rules.grammar().text, self.vocabulary.special))
        self._matcher = LLMatcher(self.vocabulary.index, source, log_level=0)
        assert not self._matcher.is_error(), self._matcher.get_error()

    def accepts(self, text):
        matcher, tokens = self._matcher.deep_copy(), self.vocabulary(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def write(self, *calls):
        """Takes pairs of a name and arguments."""
        return write_calls(
            self.format.calls[0], [ToolCall(name, json.dumps(each, ensure_ascii=False)) for name, each in calls]
        )

    def read(self, text):
        """Returns the pair of each call, and any other block as it is."""
        functions = {each.name: each.parameters for each in self._rules.functions}
        thinking = self.format.reasoning and Thinking(*self.format.reasoning.markers, begun=False)
        parser = create_parser(self.format, thinking, functions, in_text=self._rules.in_text, constrained=True)
        found = blocks(parser.finish(text, False))
        return [(each.name, json.loads(each.arguments)) if isinstance(each, ToolCall) else each for each in found]

    def walks(self, count, seed=0):
        """Yields random texts, and fails at a dead end. Strings are made of markers' pieces, to provoke the parser."""
        rng = random.Random(seed)
        phrases = [piece for each in self.format.answer_markers() for piece in (each, *each.split())]
        for _ in range(count):
            matcher, tokens, planned = self._matcher.deep_copy(), [], []
            while True:
                allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                text = b"".join(self.vocabulary.tokens[each] for each in tokens) if matcher.is_stopped() else b""
                assert not matcher.is_error(), (matcher.get_error(), text)
                assert matcher.is_accepting() or not matcher.is_stopped(), text
                if allowed[EOS] and (allowed.sum() == 1 or rng.random() < 0.5):
                    break
                allowed[EOS] = 0
                if not (planned and allowed[planned[0]]):
                    planned = self._plan(rng, allowed, phrases)
                tokens.append(planned.pop(0))
                matcher.consume_token(tokens[-1])
                assert len(tokens) < 20_000
            yield b"".join(self.vocabulary.tokens[each] for each in tokens).decode()

    def _plan(self, rng, allowed, phrases):
        """Returns the next few tokens, of which the first is allowed."""
        options, roll = np.flatnonzero(allowed), rng.random()
        if roll < 0.6 and len(options) > 30:
            tokenized = (self.vocabulary(each + "}") for each in rng.sample(phrases, len(phrases)))
            if phrase := next((each[:-1] for each in tokenized if allowed[each[0]]), None):
                return phrase
        closers = [byte for byte in _CLOSERS if allowed[byte]]
        return [rng.choice(closers) if closers and roll > 0.8 else int(rng.choice(options))]
