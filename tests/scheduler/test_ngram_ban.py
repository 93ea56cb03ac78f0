"""The ban on repeated n-grams. The rig's checker compares every token with that of a model run alone."""

import itertools

import pytest

from headrace.core.multimodal import FIRST_PSEUDO_TOKEN
from headrace.core.sampling import NgramBan, Sampler
from headrace.scheduler.ngram_ban import banned_tokens
from tests.sim.model import VOCAB
from tests.support.rig import Rig, tokens


@pytest.mark.parametrize(
    ("size", "window", "text", "banned"),
    [
        (3, 9, [1, 2, 3, 1, 2, 4, 1, 2], {3, 4}),
        (3, 7, [1, 2, 3, 1, 2, 4, 1, 2], {4}),
        (3, 9, [5, 2, 3, 1, 2], set()),
        (3, 3, [7, 7, 7], {7}),
        (3, 9, [7, 7], set()),
        (1, 3, [1, 2, 3, 9], {2, 3}),
        (2, 9, [1, FIRST_PSEUDO_TOKEN, 1, 9, 1], set()),
    ],
)
def test_what_is_banned(size, window, text, banned):
    ban = NgramBan(size, window, frozenset({9}), VOCAB)
    for cut in range(1, len(text) + 1):
        assert banned_tokens(ban, text[:cut], text[cut:]) == banned


@pytest.mark.parametrize(("in_flight", "draft_tokens"), [(1, 0), (2, 0), (1, 20)])
def test_no_pair_comes_twice(in_flight, draft_tokens):
    rig = Rig(in_flight=in_flight, max_draft_tokens=draft_tokens)
    reply = rig.submit(tokens(20), 200, sampler=Sampler(ngram_ban=NgramBan(2, 300, frozenset(), VOCAB)))
    rig.submit(tokens(30), 100)
    rig.finish()
    text = tokens(20) + reply.tokens
    assert len(set(itertools.pairwise(text))) == 219


def test_the_ban_is_lifted_once_every_token_is_used():
    rig = Rig()
    reply = rig.submit([1], 60, sampler=Sampler(ngram_ban=NgramBan(1, 100, frozenset(), VOCAB)))
    rig.finish()
    assert (len(reply.tokens), len({1, *reply.tokens[: VOCAB - 1]})) == (60, VOCAB)
