"""Tiny diffusion checkpoints, and an engine that is stepped by hand."""

from headrace.config.model_args import ModelArgs
from headrace.core.messages import GenerateReq, SubmitReq
from headrace.core.sampling import LogprobOptions, Sampler, StopRule
from headrace.engine.launch import make_loop
from tests.models.conftest import ODD_SHAPE
from tests.support.checkpoints import FAMILIES, TINY_LLAMA, random_weights, write_checkpoint

MASK = 11

# What to lay over TINY_LLAMA, in the spelling of the published checkpoints.
DIFFUSION = {
    "sdar": {"architectures": ["SDARForCausalLM"], "model_type": "sdar", "sliding_window": None},
    "sdar_moe": FAMILIES["qwen3_moe"] | {"architectures": ["SDARMoeForCausalLM"], "model_type": "sdar_moe"},
    "llada2_moe": {
        "architectures": ["LLaDA2MoeModelLM"], "model_type": "llada2_moe", "head_dim": 24, "partial_rotary_factor": 0.5,
        "use_qkv_bias": False, "use_bias": False, "use_qk_norm": True, "sliding_window": 21,
        "use_sliding_window": False,
        "first_k_dense_replace": 1, "moe_intermediate_size": 19, "num_experts": 12, "num_shared_experts": 2,
        "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
        "score_function": "sigmoid", "moe_router_enable_expert_bias": True, "router_dtype": "fp32",
    },
}  # fmt: skip


def config_of(family, **changes):
    return TINY_LLAMA | ODD_SHAPE | DIFFUSION[family] | {"mask_token_id": MASK} | changes


def write_diffusion(folder, family, seed=0, **changes):
    config = config_of(family, **changes)
    return write_checkpoint(folder, config, random_weights(config, seed))


def request(serial, prompt, new, **fields):
    fields = {"sampler": Sampler(), "stop": StopRule(new), "logprobs": LogprobOptions()} | fields
    return GenerateReq(serial, f"r{serial}", prompt, **fields)


def answers(model, requests, algorithm=None, **settings):
    """Returns the logprobs of each request's output tokens."""
    args = ModelArgs(model_path="", skip_tokenizer_init=True, dllm_algorithm=algorithm, dllm_algorithm_config=settings)
    outputs = []
    loop = make_loop(args, model, lambda update: outputs.extend(update.outputs))
    loop.handle(SubmitReq(requests))
    while loop.step():
        pass
    return [[each for out in outputs if out.serial == req.serial for each in out.logprobs] for req in requests]


def assert_alike(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert [each.token for each in ours] == [each.token for each in theirs]
        assert max(abs(one.logprob - other.logprob) for one, other in zip(ours, theirs, strict=True)) < tolerance
