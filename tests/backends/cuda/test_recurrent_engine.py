"""Checkpoints of recurrent state with two steps in flight, where a step's input token is not known to the scheduler."""

from headrace.backends.cuda import CudaBackend
from headrace.backends.reference import ReferenceBackend
from headrace.core.sampling import Sampler, StopRule
from tests.backends.cuda.rig import device
from tests.backends.cuda.test_engine import LOGPROBS, Engine, assert_same, prompt
from tests.support.hybrids import write_hybrid


def test_a_checkpoint_from_an_overlapped_decode_step_resumes_the_answer(tmp_path):
    folder, gpu = write_hybrid(tmp_path, "qwen3_5", num_hidden_layers=2), device()
    flags = {"skip_tokenizer_init": True, "chunked_prefill_size": 16}
    engine = Engine(folder, CudaBackend(gpu, deterministic=True, graph_limit=1), **flags)
    request = prompt(14, 0), Sampler(), StopRule(5), {"logprobs": LOGPROBS}
    (first,) = engine.answers([request])
    assert_same([first], Engine(folder, ReferenceBackend(), **flags).answers([request]))
    assert gpu.max_events_in_flight == 2

    (resumed,) = engine.answers([(prompt(14, 0) + first.tokens[:3], Sampler(), StopRule(2), {"logprobs": LOGPROBS})])
    assert (resumed.cached, resumed.logprobs) == (16, first.logprobs[3:])
