from tests.soak.kills import soak


def test_a_kill_of_each_kind_of_worker_loses_nothing(tiny_model):
    outcomes = soak(tiny_model, ["kill"], size=1, protocols=["http"])
    assert outcomes["called the lost worker"] and outcomes["a decode worker gave an error"]
