from hypothesis import given
from hypothesis import strategies as st

from headrace.backends.cuda.penalty_history import PenaltyHistories
from headrace.core.step import PENDING_TOKEN

tokens = st.lists(st.integers(0, 2), max_size=3)


@given(st.lists(st.tuples(st.integers(0, 1), st.booleans(), tokens, st.booleans())))
def test_a_batch_slot_gives_its_history_as_it_grows_and_as_requests_replace_each_other(steps):
    histories, outputs = PenaltyHistories(), [[], []]
    for batch_slot, replaced, added, pending in steps:
        outputs[batch_slot] = ([] if replaced else outputs[batch_slot]) + added
        history = outputs[batch_slot] + [PENDING_TOKEN] * pending
        assert histories.as_array(batch_slot, history).tolist() == history
