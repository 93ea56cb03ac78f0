"""Prompts that cannot use chunked prefill, such as an encoder model's."""

from headrace.core.messages import Aborted, AbortReq, ReachedLength
from tests.support.rig import Rig, tokens


def test_a_prompt_that_does_not_fit_the_rest_of_a_step_opens_the_next(monkeypatch):
    rig, steps = Rig(chunk=64, whole_prompts=True, prefix_cache=False), []
    launch = rig.runner.launch

    def watched(plan):
        steps.append([(scheduled_req.start, len(scheduled_req.tokens)) for scheduled_req in plan.scheduled_reqs])
        return launch(plan)

    monkeypatch.setattr(rig.runner, "launch", watched)
    replies = [rig.submit(tokens(length), new=0) for length in (30, 30, 5, 64, 40, 24)]
    rig.finish()
    assert steps == [[(0, 30), (0, 30)], [(0, 5)], [(0, 64)], [(0, 40), (0, 24)]]
    assert all(isinstance(reply.finish_info.reason, ReachedLength) for reply in replies)


def test_a_prompt_that_waits_for_the_next_step_can_be_aborted():
    rig = Rig(chunk=64, whole_prompts=True, prefix_cache=False)
    _, second = (rig.submit(tokens(40), new=0) for _ in range(2))
    rig.step()
    rig.send(AbortReq("r1"))
    rig.finish()
    assert isinstance(second.finish_info.reason, Aborted)
