import pytest

from headrace.config.model_args import ModelArgs
from headrace.service.protocol.priorities import MAX_LABELS, Priorities, Priority

EXTREMES = [-(2**63), -1, 0, 2**63 - 1]


def priorities(**args):
    return Priorities(ModelArgs(model_path="m", enable_priority_scheduling=True, **args))


def test_a_priority_means_nothing_while_the_feature_is_off():
    assert Priorities(ModelArgs(model_path="m", default_priority_value=3)).resolve(5) == Priority(0, "")


@pytest.mark.parametrize("low_first", [False, True])
def test_ranks_keep_the_order_within_64_bits_and_a_missing_value_is_the_worst(low_first):
    resolve = priorities(schedule_low_priority_values_first=low_first).resolve
    ranks = [resolve(value).rank for value in EXTREMES]
    assert ranks == (EXTREMES[::-1] if low_first else EXTREMES)
    assert resolve(None).rank == min(ranks)


def test_labels_are_bounded_and_the_default_keeps_its_own():
    known = priorities(default_priority_value=-7)
    labels = {known.resolve(value).label for value in range(1000)}
    assert len(labels) == MAX_LABELS and {"0", "other"} <= labels
    assert (known.resolve(None), known.resolve(999)) == (Priority(-7, "-7", -7), Priority(999, "other", 999))
