from hypothesis import given
from hypothesis import strategies as st

from headrace.service.inputs.history import NO_HISTORY, SessionHistory

TOKENS = st.lists(st.integers(0, 2**31), max_size=5)


@given(st.data())
def test_a_tree_of_turns_reads_like_plain_lists(data):
    known = [(NO_HISTORY, [])]
    for _ in range(8):
        history, plain = data.draw(st.sampled_from(known))
        keep, new, output = data.draw(st.integers(0, len(plain))), data.draw(TOKENS), data.draw(TOKENS)
        turn = history.truncate(keep).with_prompt(plain[:keep] + new).with_output(output)
        assert (list(turn.added), turn.prompt_length) == (output, keep + len(new))
        known.append((SessionHistory(turn, turn.length), plain[:keep] + new + output))
    assert all(history.tokens() == plain for history, plain in known)


def test_a_long_chain_is_read_and_freed_without_recursion():
    history, prompt = NO_HISTORY, []
    for token in range(200_000):
        history = SessionHistory(history.with_prompt(prompt).with_output([token]), token + 1)
        prompt.append(token)
    assert history.tokens() == prompt
    del history
