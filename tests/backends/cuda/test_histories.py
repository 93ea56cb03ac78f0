from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.cuda.histories import Histories
from headrace.core.step import PENDING_TOKEN

tokens = st.lists(st.integers(0, 2), max_size=3)


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans(), tokens, st.booleans())))
def test_a_row_gives_its_history_as_it_grows_and_as_requests_replace_each_other(steps):
    histories, outputs = Histories(), [[], []]
    for row, replaced, added, pending in steps:
        outputs[row] = ([] if replaced else outputs[row]) + added
        history = outputs[row] + [PENDING_TOKEN] * pending
        assert histories.packed(row, history).tolist() == history
