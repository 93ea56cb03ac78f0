from headrace.core.messages import Aborted, EngineUpdate, RequestOutput, SubmitReq, WeightSpan
from headrace.engine.pending_replies import PendingReplies
from tests.support.rig import Rig, generate_req


def test_a_dead_engines_tokens_keep_their_versions():
    updates = []
    pending = PendingReplies(updates.append)
    pending.enter(SubmitReq([generate_req(0, [1], 9), generate_req(1, [1], 9)]))
    for tokens, version in [([1, 2], "a"), ([3], "a"), ([], "b"), ([4], "c")]:
        pending.deliver(EngineUpdate(Rig().snapshot, [], [RequestOutput(0, tokens, version, 0, 0)], []))
    pending.fail(Aborted("It died.", 500))
    assert [(output.weight_version, output.finish_info.weight_spans) for output in updates[-1].outputs] == [
        ("c", [WeightSpan("a", 0, 3), WeightSpan("c", 3, 4)]),
        ("default", [WeightSpan("default", 0, 0)]),
    ]
