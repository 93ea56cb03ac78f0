import json
import random

import numpy as np
import pytest

from headrace.core.constraint import Grammar
from headrace.core.errors import InvalidRequestError
from headrace.text.grammar.compiler import GrammarCompiler
from headrace.text.tokenizer import load_tokenizer
from tests.support.markers import write_marker_model


class Grammars:
    """Drives constraints as the scheduler does, through their masks alone."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.eos = tokenizer.eos_token_id
        self.compiler = GrammarCompiler(tokenizer, tokenizer.vocab_size, [self.eos])
        self._closers = [tokenizer.encode(text, False)[-1] for text in ('"', "}", "]", ",", "<", ")", "@", ".")]

    def start(self, kind, source):
        return self.compiler.compile(Grammar(kind, source if isinstance(source, str) else json.dumps(source))).result()

    def refusal(self, kind, source):
        with pytest.raises(InvalidRequestError) as caught:
            self.start(kind, source)
        error = caught.value
        assert error.field == kind and f"`{kind}`" in error.message
        assert len(error.message) < 320 and "\n" not in error.message
        return error.message

    @staticmethod
    def allowed(constraint):
        return np.flatnonzero(np.unpackbits(np.frombuffer(constraint.mask(), np.uint8), bitorder="little"))

    def accepts(self, kind, source, text):
        constraint = self.start(kind, source)
        for token in [*(self.tokenizer.encode(text, False) if isinstance(text, str) else text), self.eos]:
            if not constraint.mask()[token // 8] >> token % 8 & 1:
                return False
            ended = constraint.advance(token)
        return ended

    def walks(self, kind, source, count=12):
        """Samples random texts under the masks, favouring tokens that close a construct."""
        rng = random.Random(0)
        for _ in range(count):
            constraint, tokens = self.start(kind, source), []
            while True:
                allowed, mask = self.allowed(constraint), constraint.mask()
                closers = [token for token in (self.eos, *self._closers) if mask[token // 8] >> token % 8 & 1]
                token = rng.choice(closers) if closers and rng.random() < 0.4 else int(rng.choice(allowed))
                if constraint.advance(token):
                    break
                tokens.append(token)
                assert len(tokens) < 3000
            yield b"".join(map(self.tokenizer.token_bytes, tokens)).decode()


@pytest.fixture(scope="session")
def grammars(smollm):
    return Grammars(load_tokenizer(smollm))


@pytest.fixture(scope="session")
def marker_grammars(tmp_path_factory):
    """Like `grammars`, with a tokenizer whose markers are special tokens."""
    return Grammars(load_tokenizer(write_marker_model(tmp_path_factory.mktemp("markers"))))
