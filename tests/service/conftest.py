import threading

import pytest

from headrace.text.tokenizer import Tokenizer
from tests.service.scripted import LONG_TEXT


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def slow_tokenizer(monkeypatch):
    """Holds a long text inside the tokenizer until the test ends or `release` is set."""
    entered, release, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def held(self, text, **options):
        if text == LONG_TEXT:
            entered.set()
            release.wait()
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", held)
    yield entered, release
    release.set()
