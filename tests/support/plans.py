"""Drives a runner with scripted plans, without a scheduler."""

from headrace.backends.cpu import CpuBackend, instruction_sets
from headrace.backends.reference import ReferenceBackend
from headrace.config.model_args import ModelArgs
from headrace.core.sampling import LogprobOptions, Sampler
from headrace.core.step import PromptLogprobsRequest, ScheduledRequest, StepPlan, pages_for
from headrace.runner.load import load_model

POOL_TOKENS = 2048
# The best instruction set that keeps activations in float32. Tight tolerances hold only on such a one.
FLOAT32_SET = next(name for name in instruction_sets() if not name.endswith("bf16"))
BEST_SETS = list(dict.fromkeys([FLOAT32_SET, instruction_sets()[0]]))


def load(model, backend="reference", **args):
    """`backend` is "reference", an instruction set, or "cpu" for the one that a server would choose."""
    args = ModelArgs(**{"model_path": str(model), "max_total_tokens": POOL_TOKENS} | args)
    if backend in instruction_sets():
        model = load_model(args, CpuBackend(2, backend))
    else:
        model = load_model(args, ReferenceBackend() if backend == "reference" else None)
    return model, model.info


def run(runner, *scheduled_reqs):
    return runner.launch(StepPlan(list(scheduled_reqs), "default")).result()


def page_tables(limits, tokens, chunk):
    """Sliding-window layers cycle through as few pages as possible, so pages before the window get overwritten."""
    scattered = [page * 37 % pages_for(POOL_TOKENS) for page in range(pages_for(tokens))]
    rings = [pages_for(pool.window + chunk) + 1 if pool.sliding_window else 0 for pool in limits.pools]
    return tuple([page % ring for page in range(len(scattered))] if ring else scattered for ring in rings)


def generate(runner, prompt, new_tokens, chunk=29, allocation=0):
    """Returns the logprobs of `prompt[1:]` and of a greedy continuation, with chunked prefill on scattered pages."""
    pages = page_tables(runner.info.limits, len(prompt) + new_tokens, chunk)
    options, prompt_logprobs = LogprobOptions(top=2), []
    for start in range(0, len(prompt), chunk):
        sampler = Sampler() if start + chunk >= len(prompt) else None
        scoring = PromptLogprobsRequest(0, prompt[start + 1 : start + chunk + 1])
        result = run(
            runner,
            ScheduledRequest(
                0, allocation, start, prompt[start : start + chunk], pages, sampler, options, None, scoring
            ),
        )
        prompt_logprobs += result.prompt_logprobs[0]
    sampled = result.logprobs[0]
    for position in range(len(prompt), len(prompt) + new_tokens - 1):
        sampled += run(
            runner, ScheduledRequest(0, allocation, position, [sampled[-1].token], pages, Sampler(), options)
        ).logprobs[0]
    return prompt_logprobs, sampled
